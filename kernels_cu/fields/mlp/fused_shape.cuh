// The types of the fused kernel. Widths are in blocks. Layer 0 reads the inputs, and layer DEPTH gives the outputs.
//
// Generated: INPUT_BLOCKS, HIDDEN_BLOCKS, DEPTH, ROW_TILES, HAS_BIAS, LAYERS.
#pragma once
#include "fields/mlp/layer_shape.cuh"
#include "fields/mlp/neurons.cuh"
#include "fields/mlp/outputs.cuh"

constexpr int MIDDLE_LAYERS = DEPTH - 1;

// A slab is one part of one tile. Each weight fragment that a warp loads serves all of its slabs.
constexpr int SLABS = ROW_TILES * PARTS;

// A warp's rows of one layer, in registers.
template <int WIDTH>
struct Rows {
    Parts<Fragment> at[ROW_TILES][WIDTH];

    DEVICE void write_to(Block* blocks) const {
        #pragma unroll
        for (int i = 0; i < ROW_TILES * WIDTH; ++i) BlockMatrix{blocks, WIDTH}.put(i / WIDTH, i % WIDTH, at[i / WIDTH][i % WIDTH]);
    }

    DEVICE void read_from(Block* blocks) {
        #pragma unroll
        for (int i = 0; i < ROW_TILES * WIDTH; ++i) at[i / WIDTH][i % WIDTH] = BlockMatrix{blocks, WIDTH}.get(i / WIDTH, i % WIDTH);
    }
};

// One of a warp's rows for each lane.
DEVICE int64 own_row(int64 rows, int64 tile) { return smaller(tile * BLOCK + lane_id() % (ROW_TILES * BLOCK), rows - 1); }

using RowScales = Scales[ROW_TILES];

// The weights behind one block of a layer's results: blocks in shared memory, `step` apart.
template <bool TRANSPOSED>
struct WeightColumn {
    const Block* blocks;
    int step;
};

// One block of columns of a layer's sums. Going a block at a time keeps few accumulators alive.
struct ColumnSums {
    Parts<Sums> at[ROW_TILES] = {};

    DEVICE void start_from(const float* bias) {
        #pragma unroll
        for (int i = 0; HAS_BIAS && i < ROW_TILES * QUARTERS; ++i) {
            const auto pair = load<Vector<float, 2>>(bias + column_in_block(i % QUARTERS));
            at[i / QUARTERS][0].at(i % QUARTERS, 0) = pair[0];
            at[i / QUARTERS][0].at(i % QUARTERS, 1) = pair[1];
        }
    }

    template <int WIDTH, bool TRANSPOSED>
    DEVICE void add_product(const Rows<WIDTH>& rows, const WeightColumn<TRANSPOSED>& weights) {
        #pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            const Fragment right = load_right<TRANSPOSED>(weights.blocks[k * weights.step]);
            #pragma unroll
            for (int i = 0; i < SLABS; ++i) multiply(at[i / PARTS][i % PARTS], rows.at[i / PARTS][k][i % PARTS], right);
        }
    }
};
