// Where the fused kernel's inputs come from, and where their gradient goes.
//
// Generated: N_INPUTS, X_PARTS, WANTED_DX.
#pragma once
#include "fields/mlp/inputs.cuh"

// From an encoding's own kernels.
struct EncodedInputs {
    Features features;
    FeatureGradients gradients;

    DEVICE NumberPair get_pair(int64 row, int column) const { return features.get_pair(row, column); }

    DEVICE void put_gradient(int64, int64 tile, int column, const Parts<Sums>& sums, const Scales& scales) const {
        if (column == 0) scales.save(gradients.scales, tile);
        put_feature_gradients(gradients, tile, column, sums, false);
    }
};

// Straight from x: an Identity encoding, and its padding.
template <class Scale, class Offset, class Padding>
struct DirectInputs {
    InputMatrix<Real, X_PARTS> x;
    OutputMatrix<Real, WANTED_DX, N_INPUTS> dx;

    DEVICE NumberPair get_pair(int64 row, int column) const { return {get(row, column), get(row, column + 1)}; }

    DEVICE void put_gradient(int64 rows, int64 tile, int column, const Parts<Sums>& sums, const Scales& scales) const {
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) {
            const NumberPair pair = scales.true_values(get_numbers(sums, q), q);
            const int64 row = tile * BLOCK + row_in_block(q);
            if (row < rows) dx.put_pair(row, column * BLOCK + column_in_block(q), {pair[0] * SCALE, pair[1] * SCALE});
        }
    }

private:
    static constexpr Real SCALE = Scale::VALUE, OFFSET = Offset::VALUE;

    DEVICE Number get(int64 row, int column) const {
        if (column >= N_INPUTS) return Number::constant(Padding::VALUE);
        return OFFSET ? x.get(row, column) * SCALE + OFFSET : x.get(row, column) * SCALE;
    }
};
