// What an encoding sees. An encoding is a struct with a WIDTH and three functions, where COLUMN is its first column:
//
//   encode<COLUMN>(sample, sink)            gives each of its values to sink.put or sink.put_pair;
//   pull_input<COLUMN>(sample, g, dx)       gives Jᵀg to dx.add(input, value), where g(column) is the cotangent;
//   pull_parameters<COLUMN>(sample, g, to)  adds Jᵀg to a target of table_gradients.cuh.
//
// A row belongs to LANES adjacent lanes. They hold the same values throughout; only a grid divides work among them.
//
// Generated: LANES, N_INPUTS, X_PARTS, PARAMETER_PARTS, WANTED_DPARAMS.
#pragma once
#include "fields/buffers.cuh"

struct EncodingArguments {
    InputMatrix<Real, X_PARTS> x;
    Parameters<PARAMETER_PARTS> parameters;
    const int* max_level;  // May be null.
    ChunkRows rows;
    int64 whole_batch;
    int64 first_level;  // shared_tables.cu has the levels before the first.

    DEVICE int active_levels() const { return max_level ? *max_level : 0x7fffffff; }
    DEVICE bool is_idle_block() const { return rows.end_before(int64(blockIdx.x) * THREADS / LANES); }
};

// A launch is cut into slices along blockIdx.y, so that the tables of one fit in L2. The first also has everything that
// has no levels. Levels are dealt out in turn: coarse ones are bound by arithmetic and fine ones by L2, so a mix
// overlaps the two.
struct Sample {
    const EncodingArguments& arguments;
    int64 row;  // Lanes past the end repeat the last row, so that they can take part in shuffles.
    bool in_batch;
    int first_level, level_step, active_levels;

    DEVICE explicit Sample(const EncodingArguments& arguments) : arguments(arguments) {
        const int64 rows = arguments.rows.get();
        in_batch = global_thread_id() / LANES < rows;
        row = in_batch ? global_thread_id() / LANES : rows - 1;
        first_level = arguments.first_level + blockIdx.y;
        level_step = gridDim.y;
        active_levels = arguments.active_levels();
    }

    // One slice of a batch of one row, for a thread that works alone, whatever its launch looks like.
    DEVICE Sample(const EncodingArguments& arguments, int slice, int slices, int active_levels)
        : arguments(arguments), row(0), in_batch(true), first_level(slice), level_step(slices),
          active_levels(active_levels) {}

    DEVICE Number input(int index) const { return arguments.x.get(row, index); }
    DEVICE bool in_first_slice() const { return first_level == int(arguments.first_level); }
    DEVICE bool writes() const { return in_batch && threadIdx.x % LANES == 0; }

    DEVICE Sample with_all_levels() const {
        Sample whole = *this;
        whole.level_step = 1;
        return whole;
    }
};

// Unrolling keeps indices constant and arrays in registers, but the work of compiling grows with the number type.
constexpr int unroll_up_to(int budget, int count) {
    return PARTS <= 6 && count * PARTS <= budget ? larger(count, 1) : 1;
}

// How many values one access can move, in a table at `offset` whose entries have `features` values.
constexpr int table_alignment(int features, int64 offset) {
    int values = 16 / sizeof(Real);
    while (features % values || offset % values) values /= 2;
    return values;
}

// The sink for one row of a buffer.
template <class Buffer>
struct RowOf {
    const Buffer& buffer;
    int64 row;
    bool writes;

    DEVICE void put(int column, const Number& value) const {
        if (writes) buffer.put(row, column, value);
    }

    DEVICE void put_pair(int column, const NumberPair& values) const {
        if (writes) buffer.put_pair(row, column, values);
    }
};

// Gives consecutive values to the sink, in pairs where the first column is even.
template <bool EVEN, int N, class Sink>
DEVICE void put_all(const Sink& sink, int column, const Number (&values)[N]) {
    #pragma unroll (unroll_up_to(40, N))
    for (int i = 0; i < N; ++i) {
        if (!EVEN || (i == N - 1 && N % 2)) sink.put(column + i, values[i]);
        else if (i % 2) sink.put_pair(column + i - 1, {values[i - 1], values[i]});
    }
}

struct WithoutParameters {
    template <int COLUMN, class Cotangent, class Target>
    static DEVICE void pull_parameters(const Sample&, const Cotangent&, Target&) {}
};
