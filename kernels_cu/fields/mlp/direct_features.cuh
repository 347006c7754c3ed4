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
            const Number value = basis_function<Basis>(function_of(column, i), inputs[i]);
            values[i] = select((column | i) < WIDTH, value, Number::constant(Padding::VALUE));
        }
        return values;
    }

    DEVICE NumberPair inputs_of(int64 row, uint32 column) const {
        const auto input_of = [&](uint32 c) { return x.get(row, smaller(c / COUNT, N_INPUTS - 1u)); };
        if constexpr (COUNT == 1) return x.get_pair<N_INPUTS>(row, column);
        else return {input_of(column), input_of(COUNT % 2 ? column | 1 : column)};
    }

    // A column depends on the lane. Only in this form does the compiler see that a pair is a sine and its cosine, and
    // work out their angle once.
    static DEVICE uint32 function_of(uint32 column, int i) {
        if constexpr (COUNT % 2) return (column | i) % COUNT;
        else return column / 2 % (COUNT / 2) * 2 | i;
    }
};
