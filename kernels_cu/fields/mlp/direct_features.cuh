// Features straight from x, for an encoding that is one basis on every input, and padding.
//
// Generated: N_INPUTS, X_PARTS, X_PAIRED.
#pragma once
#include "fields/buffers.cuh"
#include "fields/encodings/bases.cuh"

template <class Functions, class Padding>
struct DirectFeatures {
    using Basis = Functions;
    static constexpr uint32 COUNT = Basis::COUNT, WIDTH = N_INPUTS * COUNT;

    InputMatrix<Real, X_PARTS, X_PAIRED> x;

    DEVICE NumberPair get_pair(int64 row, uint32 column) const {
        const NumberPair inputs = inputs_of(row, column);
        NumberPair values;
        #pragma unroll
        for (int i = 0; i < 2; ++i) {
            const Number value = basis_function<Basis>((column | i) % COUNT, inputs[i]);
            values[i] = select((column | i) < WIDTH, value, Number::constant(Padding::VALUE));
        }
        return values;
    }

    DEVICE NumberPair inputs_of(int64 row, uint32 column) const {
        const auto input_of = [&](uint32 c) { return x.get(row, smaller(c / COUNT, N_INPUTS - 1u)); };
        if constexpr (COUNT == 1) return x.get_pair<N_INPUTS>(row, column);
        else return {input_of(column), input_of(column | 1)};
    }
};
