// A curved activation on stored values, for the two number types that training mostly uses: a real, any slopes, and a
// top part. A term that is linear in one part keeps that part's scale, so it needs no factor at all. Each other term
// needs one, which depends only on the row. Going through true values takes twice the multiplications.
#pragma once
#include "fields/activations.cuh"
#include "fields/mlp/scales.cuh"

constexpr bool STAYS_STORED = SCALED && CURVED && PARTS == SLOPES + 2;

class StoredNeuron {
public:
    // `scales` are the row's forward ones.
    DEVICE StoredNeuron(const Number& z, const Number& scales) : z(z), scales(scales) {
        Activation::derivatives<FastMath>(z[0] * scales[0], d);
        #pragma unroll
        for (int i = 1; i <= SLOPES; ++i) {
            const Real weighted = z[i] * (Real(0.5) * scales[i] * scales[i] * inverse_of_scale(scales[TOP]));
            half_squares = i > 1 ? fma(weighted, z[i], half_squares) : weighted * z[i];
        }
    }

    DEVICE Number value() const {
        Number value = z * d[1];
        value[0] = d[0] * inverse_of_scale(scales[0]);
        value[TOP] = top_of(d + 1);
        return value;
    }

    // The gradient at z, given the one at the value. Both have the row's `backward` scales.
    DEVICE Number pull(const Number& g, const Number& backward) const {
        const auto factor = [&](int of_g, int of_z, int of_result) {
            return backward[of_g] * scales[of_z] * inverse_of_scale(backward[of_result]);
        };
        Number deltas = g * d[1];
        deltas[TOP] += g[0] * factor(0, TOP, TOP) * top_of(d + 2);
        #pragma unroll
        for (int i = 1; i <= SLOPES; ++i) {
            const Real bend = d[2] * z[i];
            deltas[i] += g[0] * factor(0, i, i) * bend;
            deltas[TOP] += g[i] * factor(i, i, TOP) * bend;
        }
        return deltas;
    }

private:
    const Number z, scales;
    Real d[ORDER + 2];
    Real half_squares;  // Of the slopes, at the top part's scale.

    // The top part of a function of z, from its first and second derivatives.
    DEVICE Real top_of(const Real* slope) const {
        if constexpr (SLOPES > 0) return slope[0] * z[TOP] + slope[1] * half_squares;
        else return slope[0] * z[TOP];
    }
};
