// The types of the fused kernel. Widths are in blocks. Layer 0 reads the inputs, and layer DEPTH gives the outputs.
//
// Generated: INPUT_BLOCKS, HIDDEN_BLOCKS, DEPTH, ROW_TILES, GROUP, LAYERS.
#pragma once
#include "fields/mlp/layer_shape.cuh"
#include "fields/mlp/neurons.cuh"
#include "fields/mlp/outputs.cuh"
#include "fields/mlp/products.cuh"

constexpr int MIDDLE_LAYERS = DEPTH - 1;

// A slab is one part of one tile. Each weight fragment that a warp loads serves all of its slabs.
constexpr int SLABS = ROW_TILES * PARTS;
constexpr int BLOCK_TILES = WARPS * ROW_TILES;

using PrivateMatrix = BlockMatrixOf<Operand, Access::Private>;

// A warp's rows of one layer, in registers.
template <int WIDTH>
struct Rows {
    Parts<Fragment> at[ROW_TILES][WIDTH];

    // As columns from `first` on of a matrix that is `width` blocks wide.
    template <Access ACCESS>
    DEVICE void write_to(Block* blocks, int first = 0, int width = WIDTH) const {
        #pragma unroll
        for (int i = 0; i < ROW_TILES * WIDTH; ++i) {
            BlockMatrixOf<Operand, ACCESS>{blocks, width}.put(i / WIDTH, first + i % WIDTH, at[i / WIDTH][i % WIDTH]);
        }
    }

    DEVICE void read_from(Block* blocks) {
        #pragma unroll
        for (int i = 0; i < ROW_TILES * WIDTH; ++i) {
            at[i / WIDTH][i % WIDTH] = PrivateMatrix{blocks, WIDTH}.get(i / WIDTH, i % WIDTH);
        }
    }
};

// One of a warp's rows for each lane.
DEVICE int64 own_row(int64 rows, int64 tile) {
    return smaller(tile * BLOCK + lane_id() % (ROW_TILES * BLOCK), rows - 1);
}

using RowScales = Scales[ROW_TILES];

// A hidden layer is computed GROUP blocks of columns at a time: one, which keeps few accumulators alive, or the four of
// a warpgroup product.
static_assert(GROUP == 1 || (GROUP == 4 && HIDDEN_BLOCKS % GROUP == 0 && WARPS % 4 == 0));

// The weights behind some columns of a layer's results, in a grid of quarters.
template <bool TRANSPOSED>
struct WeightColumns {
    SharedOperand<Operand> start;

    // From a matrix that is `pitch` blocks wide, starting `k` blocks deep.
    DEVICE WeightColumns(const Block* matrix, int pitch, int column, int k) {
        const int down = 2 * pitch * QUARTER_VALUES, across = QUARTER_VALUES;
        start = {reinterpret_cast<const Operand*>(matrix), TRANSPOSED ? across : down, TRANSPOSED ? down : across};
        start.first += 2 * (column * start.n_stride + k * start.k_stride);
    }

    DEVICE SharedOperand<Operand> at(int k) const {
        return {start.first, start.n_stride, start.k_stride, 2 * k * start.k_stride};
    }

    DEVICE Fragment fragment(int column, int k) const {
        return load_quarters<TRANSPOSED>([&](int i) {
            return start.first + (2 * column + i / 2) * start.n_stride + (2 * k + i % 2) * start.k_stride;
        });
    }
};

template <int COLUMNS>
struct ColumnSums {
    Parts<Sums> at[COLUMNS][ROW_TILES] = {};

    DEVICE void start_from(const Real* bias, const RowScales& scales) {
        #pragma unroll
        for (int i = 0; HAS_BIAS && i < COLUMNS * ROW_TILES * QUARTERS; ++i) {
            const int column = i / (ROW_TILES * QUARTERS), r = i / QUARTERS % ROW_TILES, q = i % QUARTERS;
            const auto pair = load<Vector<Real, 2>>(bias + column * BLOCK + column_in_block(q));
            at[column][r][0].at(q, 0) = pair[0] * scales[r].inverse_of_real(q % 2);
            at[column][r][0].at(q, 1) = pair[1] * scales[r].inverse_of_real(q % 2);
        }
    }

    // Takes DEEP blocks of the rows, from `first`.
    // ALL_VARY promises that none of the rows' registers is a compile-time constant, as padding may be. ptxas 13.0 can
    // set such a register only after a warpgroup product has read it, so those rows go through mma.
    template <bool ALL_VARY, int DEEP, int WIDTH, bool TRANSPOSED>
    DEVICE void add_product(const Rows<WIDTH>& rows, int first, const WeightColumns<TRANSPOSED>& weights) {
        if constexpr (COLUMNS == 1 || !ALL_VARY) {
            #pragma unroll
            for (int step = 0; step < COLUMNS * DEEP; ++step) {
                const int column = step / DEEP, k = step % DEEP;
                const Fragment right = weights.fragment(column, k);
                #pragma unroll
                for (int i = 0; i < SLABS; ++i) {
                    multiply(at[column][i / PARTS][i % PARTS], rows.at[i / PARTS][first + k][i % PARTS], right);
                }
            }
        } else {
            float sums[SLABS][32];
            #pragma unroll
            for (int i = 0; i < SLABS * 32; ++i) sums[i / 32][i % 32] = in_warpgroup_order(i / 32, i % 32);
            run_warpgroup_products(sums, [&] {
                #pragma unroll
                for (int i = 0; i < DEEP * SLABS; ++i) {
                    const int k = i / SLABS, slab = i % SLABS;
                    warpgroup_mma<TRANSPOSED>(sums[slab], rows.at[slab / PARTS][first + k][slab % PARTS].quarters,
                                              weights.at(k));
                }
            });
            #pragma unroll
            for (int i = 0; i < SLABS * 32; ++i) in_warpgroup_order(i / 32, i % 32) = sums[i / 32][i % 32];
        }
    }

private:
    DEVICE Real& in_warpgroup_order(int slab, int i) {
        return at[i / 8][slab / PARTS][slab % PARTS].halves[i / 4 % 2][i % 4];
    }
};
