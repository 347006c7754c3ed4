// A network's last edge: the output activation, y, and the deltas that start the backward pass.
//
// Generated: OutputActivation, N_OUTPUTS, and those of fields/cotangents.cuh.
#pragma once
#include "fields/activations.cuh"
#include "fields/cotangents.cuh"
#include "fields/mlp/inputs.cuh"

constexpr int OUTPUT_BLOCKS = ceil_div(N_OUTPUTS, BLOCK);

struct Outputs {
    OutputMatrix<Output, WANTED_Y, N_OUTPUTS> y;
    Cotangents cotangents;
};

// Takes a tile's blocks of outputs in order.
struct TileFinisher {
    const Outputs& outputs;
    int64 rows, tile;
    const Scales& forward;
    Scales backward{};
    Scales last{};  // For the last layer's gradient. `backward` leaves room for hidden layers, which can swamp a part.
    Real luminance[2] = {}, loss = 0;

    // Writes y, and returns the deltas in true values.
    DEVICE Parts<FragmentOf<Real>> finish(int column, const Parts<FragmentOf<Real>>& sums) {
        Parts<FragmentOf<Real>> deltas;
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) {
            const bool all_padding = column * BLOCK + q / 2 * 8 >= N_OUTPUTS;
            const NumberPair pair =
                all_padding ? NumberPair{} : finish_pair(column, q, forward.true_values(get_numbers(sums, q), q));
            backward.observe(pair, q);
            put_numbers(deltas, q, pair);
        }
        return deltas;
    }

    // After every block is finished.
    DEVICE void choose_scales() {
        last = backward;
        last.choose_without_room();
        backward.choose_for_deltas(forward);
    }

    static DEVICE Parts<Fragment> stored(const Parts<FragmentOf<Real>>& deltas, const Scales& scales) {
        Parts<Fragment> fragments;
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) put_numbers(fragments, q, scales.stored_values(get_numbers(deltas, q), q));
        return fragments;
    }

    // An overflow in any layer makes the outputs' sums infinite or NaN. Slopes such as ReLU's would stay finite past
    // it, and wrong, so it is passed on to every part of y and of the deltas.
    static DEVICE Number spoiled_by(const Number& z, const Number& value) {
        return SCALED ? Number::from_parts([&](int part) { return fma(z[0], Real(0), value[part]); }) : value;
    }

    DEVICE NumberPair finish_pair(int block, int quarter, const NumberPair& z) {
        using Neuron = Activated<OutputActivation, ExactMath>;
        const Neuron neurons[2] = {Neuron(z[0]), Neuron(z[1])};
        const NumberPair y = {spoiled_by(z[0], neurons[0].value), spoiled_by(z[1], neurons[1].value)};
        const int64 row = tile * BLOCK + row_in_block(quarter);
        const int column = block * BLOCK + column_in_block(quarter);
        if (WANTED_Y && row < rows) outputs.y.put_pair(row, column, y);
        if (!HAS_COTANGENT) return {};
        if (USES_LUMINANCE && block == 0 && quarter < 2) {
            luminance[quarter] =
                sum_across<4>(share_of_luminance(column, y[0][0]) + share_of_luminance(column + 1, y[1][0]));
        }
        const Seeds seeds = outputs.cotangents.get(clamped_row(tile, quarter, rows), column, y, luminance[quarter % 2]);
        NumberPair deltas;
        #pragma unroll
        for (int i = 0; i < 2; ++i) {
            const bool counts = row < rows && column + i < N_OUTPUTS;
            deltas[i] = select(counts, spoiled_by(z[i], neurons[i].pull(seeds.g[i])), Number{});
            loss += counts ? seeds.losses[i] : 0;
        }
        return deltas;
    }
};
