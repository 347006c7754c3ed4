// Raw coordinates need more digits than 16 bits have: between 0.5 and 1, float16 has only 1,024 values. So a layer that
// reads them adds what rounding took from its product. With x = x_high + x_low, and w likewise, the ordinary product is
// x_high·w_high. One more block, of eight coordinates twice, gives x_low·w_high + x_high·w_low.
//
// Generated: Domain, N_COORDINATES, COORDINATES.
#pragma once
#include "fields/mlp/inputs.cuh"
#include "fields/mlp/products.cuh"

constexpr int COORDINATES_IN_A_BLOCK = BLOCK / 2;
constexpr int COORDINATE_BLOCKS = ceil_div(N_COORDINATES, COORDINATES_IN_A_BLOCK);

struct HighAndLow { Pair<Operand> high, low; };

// Splits a lane's two coordinates of a block, or their two weights. Those past the last coordinate are zero.
template <class ValueOf>
DEVICE HighAndLow split_pair(int block, const ValueOf& value_of) {
    Real values[2];
    #pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int index = block * COORDINATES_IN_A_BLOCK + column_in_block(0) + i;
        const Real value = value_of(COORDINATES[smaller(index, N_COORDINATES - 1)]);
        values[i] = index < N_COORDINATES ? value : 0;
    }
    const Pair<Operand> high = to_pair<Operand>(values[0], values[1]);
    return {high, to_pair<Operand>(values[0] - unpack(high)[0], values[1] - unpack(high)[1])};
}

// The left operand: [x_low, x_high] for a tile of rows. The arithmetic is the Identity encoding's, to the last bit.
DEVICE Fragment split_coordinates(const Matrix<Real>& x, int64 rows, int64 tile, int block, const Scales& scales) {
    Fragment fragment;
    #pragma unroll
    for (int half = 0; half < 2; ++half) {
        const HighAndLow parts = split_pair(block, [&](const Coordinate& coordinate) {
            const Real given = x.get(clamped_row(tile, half, rows), coordinate.input);
            const Real input = Domain::to_unit(coordinate.input, given);
            return fma(input, Real(coordinate.scale), Real(coordinate.offset)) * scales.inverse_of_real(half);
        });
        fragment.quarters[half] = parts.low;
        fragment.quarters[2 + half] = parts.high;
    }
    return fragment;
}

// The right operand: [w_high, w_low] for the 16 neurons of a column of blocks, from a matrix of `neurons` x `features`.
DEVICE Fragment split_weights(const Real* matrix, int neurons, int features, int column, int block) {
    Fragment fragment;
    #pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int neuron = column * BLOCK + row_in_block(half);
        const HighAndLow parts = split_pair(block, [&](const Coordinate& coordinate) {
            return neuron < neurons ? matrix[int64(neuron) * features + coordinate.column] : Real(0);
        });
        fragment.quarters[2 * half] = parts.high;
        fragment.quarters[2 * half + 1] = parts.low;
    }
    return fragment;
}
