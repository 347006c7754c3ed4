// Random arrays from Philox4x32-10 (Salmon et al., 2011). A thread turns one counter at a time into two or four values.
// The last block to finish moves the stream's position on, so a replayed launch draws fresh numbers.
#include "arrays/functions.cuh"

using Words = Vector<uint32, 4>;

DEVICE Words philox(uint64 seed, uint64 counter) {
    Words words{{uint32(counter), uint32(counter >> 32), 0, 0}};
    #pragma unroll
    for (uint32 round = 0; round < 10; ++round) {
        const uint32 low_key = uint32(seed) + round * 0x9e3779b9, high_key = uint32(seed >> 32) + round * 0xbb67ae85;
        const uint64 left = uint64(words[0]) * 0xd2511f53, right = uint64(words[2]) * 0xcd9e8d57;
        words = {{uint32(right >> 32) ^ words[1] ^ low_key, uint32(right),
                  uint32(left >> 32) ^ words[3] ^ high_key, uint32(left)}};
    }
    return words;
}

DEVICE uint64 pair(const Words& words, int i) { return words[2 * i] | uint64(words[2 * i + 1]) << 32; }

// In [0, 1).
template <class T>
DEVICE T fraction(const Words& words, int i) {
    if constexpr (is_same<T, double>) return double(pair(words, i) >> 11) * 0x1p-53;
    else return float(words[i] >> 8) * 0x1p-24f;
}

template <class Output>
struct Uniform {
    using T = Value<Output>;
    double low, width, top;

    DEVICE T value(const Words& words, int i) const {
        return fmin(fma(fraction<T>(words, i), T(width), T(low)), T(top));
    }
};

// Box and Muller's transform.
template <class Output>
struct Normal {
    using T = Value<Output>;
    double mean, deviation;

    DEVICE T value(const Words& words, int i) const {
        const T radius = sqrt(-2 * log(1 - fraction<T>(words, i & ~1))), half_turns = 2 * fraction<T>(words, i | 1);
        return radius * (i % 2 ? sinpi(half_turns) : cospi(half_turns)) * T(deviation) + T(mean);
    }
};

template <class Output>
struct Integers {
    uint64 low, width;  // A width of 0 is the whole range.

    DEVICE uint64 value(const Words& words, int i) const {
        return low + (width ? pair(words, i) % width : pair(words, i));
    }
};

#include "generated.cuh"

constexpr int VALUES_PER_COUNTER = is_same<Value<Output>, float> ? 4 : 2;

struct State {
    uint64 seed, position;
    int64 finished_blocks;
};

struct Arguments {
    Output* output;
    int64 count;
    State* state;
    Distribution distribution;
};

KERNEL(draw, Arguments, 1) {
    const uint64 seed = args.state->seed, position = args.state->position;
    const int64 counters = ceil_div<int64>(args.count, VALUES_PER_COUNTER);
    for (int64 counter = global_thread_id(); counter < counters; counter += global_thread_count()) {
        const Words words = philox(seed, position + counter);
        #pragma unroll
        for (int i = 0; i < VALUES_PER_COUNTER; ++i) {
            const int64 element = counter * VALUES_PER_COUNTER + i;
            if (element < args.count) args.output[element] = convert<Output>(args.distribution.value(words, i));
        }
    }
    sync_block();
    if (threadIdx.x != 0) return;
    fence();
    if (atomic_add(&args.state->finished_blocks, int64(1)) >= gridDim.x - 1) {
        args.state->position = position + counters;
        args.state->finished_blocks = 0;
    }
}
