// A network's first edge: its inputs, and their gradient. A `Inputs` has get_pair(row, column).
#pragma once
#include "fields/mlp/scales.cuh"

// Rows past the end repeat the last one. Their deltas are zero, and nothing of them is written out.
DEVICE int64 clamped_row(int64 tile, int quarter, int64 rows) {
    return smaller(tile * BLOCK + row_in_block(quarter), rows - 1);
}

template <class Inputs>
DEVICE NumberPair input_pair(const Inputs& inputs, int64 rows, int64 tile, int column, int quarter) {
    return inputs.get_pair(clamped_row(tile, quarter, rows), column * BLOCK + column_in_block(quarter));
}

// Of the hidden layers, whose values are no smaller than their biases. A whole warp calls it.
DEVICE float largest_hidden_bias(const Real* parameters, const Layer* layers, int depth) {
    float largest = 0;
    for (int l = 0; SCALES_BIASES && l < depth; ++l) {
        for (int i = lane_id(); i < layers[l].n_out; i += WARP_SIZE) {
            largest = fmaxf(largest, fabs(parameters[layers[l].bias + i]));
        }
    }
    return SCALES_BIASES ? max_across(largest) : 0;
}

// `width` is in blocks.
template <class Inputs>
DEVICE Scales input_scales(const Inputs& inputs, int64 rows, int64 tile, int width, float largest_bias) {
    Scales scales{};
    if constexpr (SCALED && (PARTS > 1 || SCALES_VALUES)) {
        #pragma unroll 4
        for (int column = 0; column < width; ++column) {
            #pragma unroll
            for (int q = 0; q < QUARTERS; ++q) scales.observe(input_pair(inputs, rows, tile, column, q), q);
        }
    }
    scales.choose_for_features(largest_bias);
    return scales;
}

template <class Inputs>
DEVICE Parts<Fragment> input_block(const Inputs& inputs, int64 rows, int64 tile, int column, const Scales& scales) {
    Parts<Fragment> fragments;
    #pragma unroll
    for (int q = 0; q < QUARTERS; ++q) {
        put_numbers(fragments, q, scales.stored_values(input_pair(inputs, rows, tile, column, q), q));
    }
    return fragments;
}

// The planes have whole tiles of rows. With `add`, the sums join those of another connection to the inputs.
DEVICE void put_feature_gradients(const FeatureGradients& gradients, int64 tile, int column, const Parts<Sums>& sums,
                                  bool add) {
    #pragma unroll
    for (int i = 0; i < PARTS * QUARTERS; ++i) {
        const int part = i / QUARTERS, q = i % QUARTERS;
        Pair<Operand>& pair =
            gradients.parts[part].pair(tile * BLOCK + row_in_block(q), column * BLOCK + column_in_block(q));
        Real first = sums[part].at(q, 0), second = sums[part].at(q, 1);
        if (add) first += unpack(pair)[0], second += unpack(pair)[1];
        pair = to_pair<Operand>(first, second);
    }
}

// The kernels of the layered path cut the rows up differently. Under a count they all stop at the same multiple of
// this many tiles, so that none reads a tile that another has not written.
constexpr int LAYERED_TILES = 16;
DEVICE bool is_idle_tile(const ChunkRows& rows, int64 tile) {
    return rows.end_before(tile / LAYERED_TILES * LAYERED_TILES * BLOCK);
}
