// One layer's weight gradient, Σ deltasᵀ · inputs, which a block sums in its registers from terms in shared memory.
// It is M x N blocks. The warps of a block call add_terms together, and `wait` before they touch the sums or the terms.
#pragma once
#include "fields/mlp/fused/shape.cuh"
#include "fields/mlp/weights/gradient_slice.cuh"

// The rows that a block has of one layer.
struct StagedTerms {
    const Block *deltas, *inputs;
    const Operand* ones;  // Each row's input to the bias.
};

// How a block's warps share a gradient of M x N blocks: in slices as square as can be, since a slice loads a fragment
// for each of its rows and columns. Warps that are left over each take a share of the rows.
struct Split {
    int down = 1, across = 1, shares = WARPS;

    constexpr Split(int m, int n) {
        for (; shares > 1 && ceil_div(m, down) * ceil_div(n, across) > 1; shares /= 2) {
            (ceil_div(m, down) >= ceil_div(n, across) ? down : across) *= 2;
        }
    }
};

// Each warp sums a slice with mma.
template <int M, int N>
struct WarpSums {
    static constexpr int DOWN = Split(M, N).down, ACROSS = Split(M, N).across, SHARES = Split(M, N).shares;
    static constexpr int HEIGHT = ceil_div(M, DOWN), WIDTH = ceil_div(N, ACROSS), TILES = BLOCK_TILES / SHARES;
    GradientSlice<HEIGHT, WIDTH> slice = {};

    // Adds COUNT parts of the deltas, from `first_part`.
    template <int COUNT>
    DEVICE void add_terms(const StagedTerms& terms, int first_part) {
        constexpr int AT_ONCE = smaller(TILES, PARTS > 2 ? larger(2 / COUNT, 1) : 4 / COUNT);
        #pragma unroll 1
        for (int first = 0; first < TILES; first += AT_ONCE) {
            const int tile = share() * TILES + first;
            const Block* deltas = as_base(terms.deltas + tile * PARTS * M + first_m());
            const Block* inputs = as_base(terms.inputs + tile * PARTS * N + first_n());
            #pragma unroll
            for (int i = 0; i < AT_ONCE * COUNT; ++i) {
                const int later = i / COUNT, part = first_part + i % COUNT;
                const Block* left = deltas + (later * PARTS + part) * M;
                const Block* right = inputs + (later * PARTS + quotient(TOP, part)) * N;
                const Operand* ones = terms.ones + (tile + later) * BLOCK;
                slice.template add<1>(
                    [&](int, int m) { return load_left<true>(left[within<M, DOWN>(first_m(), m)]); },
                    [&](int, int n) -> const Block& { return right[within<N, ACROSS>(first_n(), n)]; },
                    [&](int, int column) { return load<Pair<Operand>>(ones + column); }, HAS_BIAS && part == TOP);
            }
        }
    }

    DEVICE void wait() {}
    DEVICE void change_scale(float from, float to) { slice.change_scale(from, to); }

    DEVICE void add_to(const GradientCopies& gradient, const GradientTarget& target, float scale) const {
        slice.add_to(gradient.copy(share() * gridDim.x + blockIdx.x), target, first_m(), first_n(), scale);
    }

private:
    static DEVICE int first_m() { return warp_id() % DOWN * HEIGHT; }
    static DEVICE int first_n() { return warp_id() / DOWN % ACROSS * WIDTH; }
    static DEVICE int share() { return warp_id() / (DOWN * ACROSS); }

    // Of a slice that starts at `first`. Blocks past the matrix's edge repeat the last, and are dropped in the end.
    template <int SIZE, int SLICES>
    static DEVICE int within(int first, int block) {
        return SIZE % SLICES ? smaller(block, SIZE - 1 - first) : block;
    }
};

// Each warpgroup sums a slice, and the tensor cores read both operands from shared memory. That takes the warps a few
// instructions, and they do other work meanwhile. A product has 64 rows, so the last layer's sums are TRANSPOSED.
template <int M, int N, bool TRANSPOSED>
struct WarpgroupSums {
    static constexpr int TALL = TRANSPOSED ? N : M, WIDE = TRANSPOSED ? M : N;
    static constexpr int DOWN = TALL % WARPS ? 1 : WARPS / 4, ACROSS = WARPS / 4 / DOWN;
    static constexpr int HEIGHT = TALL / 4 / DOWN, COLUMNS = WIDE * BLOCK / ACROSS;  // The height is in products.
    static constexpr int COUNT = COLUMNS / 2;  // Of a lane's sums, in each product.

    float weights[HEIGHT][COUNT] = {};
    float bias[TRANSPOSED ? 1 : HEIGHT][TRANSPOSED ? COUNT : 4] = {};  // Only its first row or column is of use.

    template <int PART_COUNT>
    DEVICE void add_terms(const StagedTerms& terms, int first_part) {
        pin();
        start_warpgroup_products([&] {
            #pragma unroll
            for (int i = 0; i < BLOCK_TILES * PART_COUNT; ++i) {
                add_term(terms, i / PART_COUNT, first_part + i % PART_COUNT);
            }
        });
    }

    DEVICE void wait() {
        wait_for_warpgroup_products();
        pin();
    }

    DEVICE void change_scale(float from, float to) {
        multiply_all(weights, from * inverse_of_scale(to));
        if (HAS_BIAS) multiply_all(bias, from * inverse_of_scale(to));
    }

    DEVICE void add_to(const GradientCopies& copies, const GradientTarget& target, float scale) const {
        Real* gradient = copies.copy(blockIdx.x);
        #pragma unroll
        for (int i = 0; i < HEIGHT * COUNT; i += 2) {
            const int m = i / COUNT, own = i % COUNT;
            const int row = first_row() + m * 64 + warp_id() % 4 * BLOCK + row_in_block(own / 2);
            const int column = first_column() + own / 4 * 8 + column_in_block(0);
            if constexpr (TRANSPOSED) {
                #pragma unroll
                for (int j = 0; j < 2; ++j) {
                    target.add_weight(gradient, column + j, row, weights[m][own + j] * scale);
                    if (m == 0 && row == 0) target.add_bias(gradient, column + j, bias[0][own + j] * scale);
                }
            } else {
                target.add_weights(gradient, row, column, {{weights[m][own] * scale, weights[m][own + 1] * scale}});
                if (own < 4 && column == 0) target.add_bias(gradient, row, bias[m][own] * scale);
            }
        }
    }

private:
    using Matrices = SharedOperand<Operand>;

    static DEVICE int first_row() { return warpgroup_id() % DOWN * HEIGHT * 64; }
    static DEVICE int first_column() { return warpgroup_id() / DOWN * COLUMNS; }

    // The columns from `first` + `later` on, of one term of blocks that are WIDTH to a term.
    template <int WIDTH>
    static DEVICE Matrices columns_of(const Block* blocks, int term, int first, int later = 0) {
        const int skipped = (term * WIDTH * BLOCK + later) * BLOCK;
        return {blocks->values[0] + first * BLOCK, 2 * QUARTER_VALUES, QUARTER_VALUES, skipped};
    }

    DEVICE void add_term(const StagedTerms& terms, int tile, int part) {
        const int of_deltas = tile * PARTS + part, of_inputs = tile * PARTS + quotient(TOP, part);
        const Block *tall = TRANSPOSED ? terms.inputs : terms.deltas, *wide = TRANSPOSED ? terms.deltas : terms.inputs;
        const Matrices right = columns_of<WIDE>(wide, TRANSPOSED ? of_deltas : of_inputs, first_column());
        // Read as 8x8 matrices, the first row of these is the tile's. The others belong to later tiles.
        const Matrices ones = {terms.ones, 0, 8, tile * BLOCK};
        const bool to_bias = HAS_BIAS && part == TOP;
        #pragma unroll
        for (int m = 0; m < HEIGHT; ++m) {
            const Matrices left = columns_of<TALL>(tall, TRANSPOSED ? of_inputs : of_deltas, first_row(), m * 64);
            add_product<COUNT, true>(weights[m], left, right);
            if constexpr (!TRANSPOSED) {
                if (to_bias) warpgroup_mma<4, true, false>(bias[m], left, ones);
            }
        }
        if constexpr (TRANSPOSED) {
            if (to_bias) add_product<COUNT, false>(bias[0], ones, right);
        }
    }

    // In as few instructions as there are for so many sums.
    template <int SUMS, bool LEFT_TRANSPOSED>
    static DEVICE void add_product(float* sums, const Matrices& left, Matrices right) {
        constexpr int NOW = SUMS >= 32 ? 32 : SUMS & -SUMS;
        warpgroup_mma<NOW, LEFT_TRANSPOSED, true>(sums, left, right);
        right.skipped += NOW / 4 * right.n_stride;
        if constexpr (NOW < SUMS) add_product<SUMS - NOW, LEFT_TRANSPOSED>(sums + NOW, left, right);
    }

    DEVICE void pin() {
        pin_in_registers(weights);
        if (HAS_BIAS) pin_in_registers(bias);
    }

    template <int ROWS, int EACH>
    static DEVICE void multiply_all(float (&sums)[ROWS][EACH], float factor) {
        #pragma unroll
        for (int i = 0; i < ROWS * EACH; ++i) sums[i / EACH][i % EACH] *= factor;
    }
};
