// The types of the fused kernel. Widths are in blocks. Layer 0 reads the inputs, and layer DEPTH gives the outputs.
//
// Generated: INPUT_BLOCKS, HIDDEN_BLOCKS, DEPTH, ROW_TILES, HAS_BIAS, LAYERS.
#pragma once
#include "fields/mlp/layer_shape.cuh"
#include "fields/mlp/neurons.cuh"
#include "fields/mlp/outputs.cuh"

constexpr int MIDDLE_LAYERS = DEPTH - 1;

// A warp's rows of one layer, in registers. Each weight fragment that it loads serves ROW_TILES * PARTS products.
template <int WIDTH>
struct Rows { Parts<Fragment> at[ROW_TILES][WIDTH]; };

using RowScales = Scales[ROW_TILES];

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

    // `weights` is a row of blocks going forward, and a column of them, `step` apart, going backward.
    template <bool BACKWARD, int WIDTH>
    DEVICE void add_product(const Rows<WIDTH>& rows, const Block* weights, int step) {
        #pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            const Fragment right = load_right<BACKWARD>(weights[k * step]);
            #pragma unroll
            for (int i = 0; i < ROW_TILES * PARTS; ++i) multiply(at[i / PARTS][i % PARTS], rows.at[i / PARTS][k][i % PARTS], right);
        }
    }
};

// The whole network, in shared memory.
struct Weights {
    Block blocks[HIDDEN_BLOCKS * (INPUT_BLOCKS + MIDDLE_LAYERS * HIDDEN_BLOCKS + OUTPUT_BLOCKS)];
    float biases[(DEPTH * HIDDEN_BLOCKS + OUTPUT_BLOCKS) * BLOCK];

    DEVICE Block* matrix(int layer) { return blocks + (layer ? HIDDEN_BLOCKS * (INPUT_BLOCKS + (layer - 1) * HIDDEN_BLOCKS) : 0); }
    DEVICE float* bias(int layer) { return biases + layer * HIDDEN_BLOCKS * BLOCK; }

    // Every launch rounds the float32 parameters anew, so there is no 16-bit copy that could be stale.
    DEVICE void fill(const float* parameters) {
        #pragma unroll 1
        for (int l = 0; l <= DEPTH; ++l) {
            const Layer layer = LAYERS[l];
            pack_matrix(matrix(l), parameters + layer.weights, layer.n_out, layer.n_in, warp_id(), WARPS);
            for (int i = threadIdx.x; HAS_BIAS && i < round_up(layer.n_out, BLOCK); i += THREADS) {
                bias(l)[i] = i < layer.n_out && layer.bias >= 0 ? parameters[layer.bias + i] : 0;
            }
        }
        sync_block();
    }
};
