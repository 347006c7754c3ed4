// An activation whose forward pass keeps its slope, over the reals or dual numbers. Going backward is then a
// product, where the activation would otherwise be worked out again from its input.
#pragma once
#include "fields/mlp/neurons.cuh"

// A slope's ε part is stored at the scale of the input's, times this. It then overflows no sooner than the value's.
constexpr float BEND_SCALE = larger(Activation::CURVATURE, 1.0f);

struct SlopedNeuron {
    Number value, slope;

    // `z` is stored, at the row's forward `scales`.
    DEVICE SlopedNeuron(const Number& z, const Number& scales) {
        Real d[ORDER + 2];
        Activation::derivatives<Choose<SCALED, FastMath, ExactMath>>(z[0] * scales[0], d);
        value = z * d[1];
        value[0] = d[0] * inverse_of_scale(scales[0]);
        slope = z * (d[ORDER + 1] * (1 / BEND_SCALE));
        slope[0] = d[1];
    }

    static DEVICE Number pull(const Number& g, const Number& slope, const Number& forward, const Number& backward) {
        Number deltas = g * slope[0];
        if constexpr (PARTS > 1 && CURVED) {
            const Real factor = backward[0] * forward[TOP] * inverse_of_scale(backward[TOP]) * BEND_SCALE;
            deltas[TOP] += g[0] * factor * slope[TOP];
        }
        return deltas;
    }
};

DEVICE Forward activate_with_slopes(const Parts<Sums>& sums, const Scales& scales) {
    Forward result;
    #pragma unroll
    for (int q = 0; q < QUARTERS; ++q) {
        const NumberPair z = get_numbers(sums, q);
        const SlopedNeuron first(z[0], scales.rows[q % 2]), second(z[1], scales.rows[q % 2]);
        put_numbers(result.values, q, {first.value, second.value});
        put_numbers(result.kept, q, {first.slope, second.slope});
    }
    return result;
}

// It gives no values.
DEVICE Backward pull_by_slopes(const Parts<Sums>& sums, const Parts<Fragment>& slopes, const Scales& forward,
                               const Scales& backward) {
    Backward result = {};
    #pragma unroll
    for (int q = 0; q < QUARTERS; ++q) {
        const NumberPair g = get_numbers(sums, q), slope = get_numbers(slopes, q);
        const auto pull = [&](int i) {
            return SlopedNeuron::pull(g[i], slope[i], forward.rows[q % 2], backward.rows[q % 2]);
        };
        put_numbers(result.deltas, q, {pull(0), pull(1)});
    }
    return result;
}
