// From a vertex of a grid to an entry of its table. All arithmetic wraps at 32 bits.
#pragma once
#include "common.cuh"

// Output number `position` of the PCG32 stream with seed 1337.
DEVICE uint32 pcg32_at(uint64 position) {
    uint64 multiplier = 6364136223846793005ull, increment = 3, state = (1337 + increment) * multiplier + increment;
    for (; position; position /= 2) {
        if (position % 2) state = state * multiplier + increment;
        increment *= multiplier + 1;
        multiplier *= multiplier;
    }
    const uint32 mixed = (state ^ state >> 18) >> 27, rotation = state >> 59;
    return mixed >> rotation | mixed << (32 - rotation) % 32;
}

enum class Hash { Prime, CoherentPrime, ReversedPrime, BaseConvert, Rng };

template <Hash HASH, int DIMS>
DEVICE uint32 hash(const uint32 (&vertex)[DIMS]) {
    constexpr uint32 PRIMES[7] = {1958374283, 2654435761, 805459861, 3674653429, 2097192037, 1434869437, 2165219737};
    uint32 result = 0;
    uint64 position = 0;
    #pragma unroll
    for (int d = 0; d < DIMS; ++d) {
        if (HASH == Hash::Rng) position ^= uint64(vertex[d]) << d * (64 / DIMS);
        else if (HASH == Hash::BaseConvert) result = (result + vertex[d]) * 2531011;
        else if (HASH == Hash::CoherentPrime && d == 0) result = vertex[d];
        else result ^= vertex[d] * PRIMES[HASH == Hash::ReversedPrime ? 6 - d : d];
    }
    return HASH == Hash::Rng ? pcg32_at(position) : result;
}

struct Level {
    int64 offset;
    float scale;
    uint32 resolution, size;
    uint32 reciprocal;  // (2^32 - 1) / size.
    bool hashed;

    // The size of a hashed level is a power of two. That holds too where a level is hashed only because its size was
    // rounded from a resolution one smaller, since that happens only at a power of two.
    template <Hash HASH, int DIMS>
    DEVICE uint32 hashed_entry(const uint32 (&vertex)[DIMS]) const { return hash<HASH>(vertex) & size - 1; }

    template <int DIMS>
    DEVICE uint32 dense_entry(const uint32 (&vertex)[DIMS]) const {
        uint32 index = 0;
        #pragma unroll
        for (int d = DIMS - 1; d >= 0; --d) index = index * resolution + vertex[d];
        const uint32 remainder = index - multiply_high(index, reciprocal) * size;  // Too large by at most one size.
        return smaller(remainder, remainder - size);
    }
};
