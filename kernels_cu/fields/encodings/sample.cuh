// What an encoding sees. An encoding is a struct with a WIDTH and three functions, where COLUMN is its first column:
//
//   encode<COLUMN>(sample, sink)            gives each of its values to sink.put or sink.put_pair;
//   pull_input<COLUMN>(sample, g, dx)       gives Jᵀg to dx.add(input, value), where g(column) is the cotangent;
//   pull_parameters<COLUMN>(sample, g, to)  adds Jᵀg to a target of table_gradients.cuh.
//
// Inputs, and the gradients that go to dx, are those of the unit cube.
//
// A row belongs to LANES adjacent lanes. They hold the same values throughout; only a grid divides work among them.
//
// Generated: Domain, JACOBIAN, LANES, LEVELS_BY_ROW, N_INPUTS, X_PARTS, PARAMETER_PARTS, WANTED_DPARAMS.
#pragma once
#include "fields/buffers.cuh"

struct EncodingArguments {
    InputMatrix<Real, X_PARTS> x;
    Parameters<PARAMETER_PARTS> parameters;
    const Real* max_level;  // One for each row with LEVELS_BY_ROW. Otherwise one for all, or null.
    ChunkRows rows;
    int64 whole_batch;
    int64 first_level;  // shared_tables.cu has the levels before the first.
    ColumnPairs<Half> jacobian;  // Only of that size: grid/jacobian.cuh has its own format.

    DEVICE Number input(int64 row, int index) const { return Domain::to_unit(index, x.get(row, index)); }

    DEVICE bool is_idle_block() const { return rows.end_before(int64(blockIdx.x) * THREADS / LANES); }

    // How many levels have the weight 1, unless that depends on the row.
    DEVICE int whole_levels() const { return max_level ? floor_to_int(*max_level) : 0x7fffffff; }

    // It needs a max_level. A NaN stays one, so that it shows in the results.
    DEVICE Real level_weight(int64 row, int l) const {
        const Real rest = max_level[LEVELS_BY_ROW ? row : 0] - l;
        return rest < 0 ? 0 : rest > 1 ? 1 : rest;
    }
};

// A level's weight multiplies its features and their cotangents. This one is 1, and takes no instruction.
struct Whole {};
DEVICE Number operator*(const Number& value, Whole) { return value; }

struct Nothing {
    DEVICE void operator()(int) const {}
};

// A launch is cut into slices along blockIdx.y, so that the tables of one fit in L2. The first also has everything that
// has no levels. Levels are dealt out in turn: coarse ones are bound by arithmetic and fine ones by L2, so a mix
// overlaps the two.
struct Sample {
    const EncodingArguments& arguments;
    int64 row;  // Lanes past the end repeat the last row, so that they can take part in shuffles.
    bool in_batch;
    bool is_first;  // Of the slices.
    int first_level, level_step, whole_levels;

    DEVICE explicit Sample(const EncodingArguments& arguments) : arguments(arguments) {
        const int64 rows = arguments.rows.get();
        in_batch = global_thread_id() / LANES < rows;
        row = in_batch ? global_thread_id() / LANES : rows - 1;
        is_first = blockIdx.y == 0;
        first_level = arguments.first_level + blockIdx.y;
        level_step = gridDim.y;
        whole_levels = arguments.whole_levels();
    }

    // One slice of one row, inside a kernel that is not an encoding's own, whatever its launch looks like.
    DEVICE Sample(const EncodingArguments& arguments, int64 row, int slice, int slices)
        : arguments(arguments), row(row), in_batch(true), is_first(slice == 0), first_level(slice), level_step(slices),
          whole_levels(arguments.whole_levels()) {}

    DEVICE Number input(int index) const { return arguments.input(row, index); }
    DEVICE Number given_input(int index) const { return arguments.x.get(row, index); }  // In the user's units.
    DEVICE bool in_first_slice() const { return is_first; }
    DEVICE bool writes() const { return in_batch && threadIdx.x % LANES == 0; }

    // Of the levels from `l` on, `step` apart, calls skip(l) where the weight is zero, and else visit(l, weight). With
    // TOGETHER, a warp skips a level only as a whole, so that `visit` may shuffle.
    template <int LEVELS, bool TOGETHER, class Visit, class Skip = Nothing>
    DEVICE void for_levels(int l, int step, const Visit& visit, const Skip& skip = {}) const {
        if constexpr (LEVELS_BY_ROW) {
            for (; l < LEVELS; l += step) {
                const Real weight = arguments.level_weight(row, l);
                if (TOGETHER && LANES > 1 ? ballot(weight != 0) : weight != 0) visit(l, weight);
                else skip(l);
            }
        } else {
            // The whole levels have a loop of their own, since a weight would add a tenth to its instructions.
            for (; l < smaller(whole_levels, LEVELS); l += step) visit(l, Whole{});
            if (l >= LEVELS) return;
            if (const Real weight = arguments.level_weight(row, l); weight != 0) visit(l, weight), l += step;
            for (; l < LEVELS; l += step) skip(l);
        }
    }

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

// The sink for one row of a buffer. Of LANES lanes that give it the same values, the first writes them.
template <class Buffer>
struct RowOf {
    const Buffer& buffer;
    int64 row;
    bool exists;

    DEVICE void put(int column, const Number& value) const {
        if (exists && threadIdx.x % LANES == 0) buffer.put(row, column, value);
    }

    DEVICE void put_pair(int column, const NumberPair& values) const {
        if (threadIdx.x % LANES == 0) put_own_pair(column, values);
    }

    // For values that only this lane has.
    DEVICE void put_own_pair(int column, const NumberPair& values) const {
        if (exists) buffer.put_pair(row, column, values);
    }
};

template <class Sink> constexpr bool takes_own_pairs = false;
template <class Buffer> constexpr bool takes_own_pairs<RowOf<Buffer>> = true;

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
