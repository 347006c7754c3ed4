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
    Real luminance[2] = {}, loss = 0;

    // Writes y, and returns the deltas in true values.
    DEVICE Parts<FragmentOf<Real>> finish(int column, const Parts<FragmentOf<Real>>& sums) {
        Parts<FragmentOf<Real>> deltas;
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) {
            const int first_column = column * BLOCK + column_in_block(q);
            const NumberPair z = forward.true_values(get_numbers(sums, q), q);
            const Activated<OutputActivation, ExactMath> y[2] = {Activated<OutputActivation, ExactMath>(z[0]), Activated<OutputActivation, ExactMath>(z[1])};
            const int64 row = tile * BLOCK + row_in_block(q);
            if (WANTED_Y && row < rows) outputs.y.put_pair(row, first_column, {y[0].value, y[1].value});
            if (USES_LUMINANCE && column == 0 && q < 2) {
                luminance[q] = sum_across<4>(share_of_luminance(first_column, y[0].value[0]) + share_of_luminance(first_column + 1, y[1].value[0]));
            }
            NumberPair pair{};
            #pragma unroll
            for (int i = 0; i < 2; ++i) {
                // The first test is known at compile time, and spares the quarters that are all padding.
                if (column * BLOCK + q / 2 * 8 >= N_OUTPUTS || !HAS_COTANGENT) continue;
                const int output = smaller(first_column + i, N_OUTPUTS - 1);
                const Seed seed = outputs.cotangents.get(clamped_row(tile, q, rows), output, y[i].value, luminance[q % 2]);
                const bool real = row < rows && first_column + i < N_OUTPUTS;
                pair[i] = select(real, y[i].pull(seed.g), Number{});
                loss += real ? seed.loss : 0;
            }
            backward.observe(pair, q);
            put_numbers(deltas, q, pair);
        }
        return deltas;
    }

    // After every block is finished, and `backward.choose_for_deltas`.
    DEVICE Parts<Fragment> stored(const Parts<FragmentOf<Real>>& deltas) const {
        Parts<Fragment> fragments;
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) put_numbers(fragments, q, backward.stored_values(get_numbers(deltas, q), q));
        return fragments;
    }
};
