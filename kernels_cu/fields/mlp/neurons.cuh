// A hidden layer's activation, forward and backward, on one block of numbers. Everything here is local to a lane.
#pragma once
#include "fields/mlp/stored_neuron.cuh"

using Hidden = Activated<Activation, Choose<SCALED, FastMath, ExactMath>>;

// The backward pass needs something kept from the forward one: the activation's input, or, for ReLU, just its output.
constexpr bool KEEPS_OUTPUT = is_same<Activation, activations::ReLU>;

struct Forward { Parts<Fragment> values, kept; };
struct Backward { Parts<Fragment> deltas, values; };

// ReLU never mixes parts, so it needs no scales, and on 16-bit operands does two values in an instruction.
template <class T>
DEVICE Vector<T, 2> where_nonzero(const Vector<T, 2>& gate, const Vector<T, 2>& values) {
    return {{gate[0] != 0 ? values[0] : 0, gate[1] != 0 ? values[1] : 0}};
}

template <class T>
DEVICE Pair<T> rectified(Real first, Real second) {
    if constexpr (is_half<T>) return pack_positive<T>(first, second);
    else return {{first < 0 ? 0 : first, second < 0 ? 0 : second}};
}

DEVICE Fragment gated(const Fragment& gate, const Sums& sums) {
    Fragment fragment = sums.rounded();
    #pragma unroll
    for (int q = 0; q < QUARTERS; ++q) fragment.quarters[q] = where_nonzero(gate.quarters[q], fragment.quarters[q]);
    return fragment;
}

// A sine's argument can be thousands of turns, and rounding that to 16 bits would lose its phase.
DEVICE Number to_keep(Number z) {
    constexpr Real TURN = PERIOD<Activation>;
    if constexpr (SCALED && !SCALES_VALUES && TURN != 0) z[0] = fma(-rint(z[0] * (1 / TURN)), TURN, z[0]);
    return z;
}

DEVICE NumberPair activated(const NumberPair& stored, const Scales& scales, int quarter) {
    if constexpr (STAYS_STORED) {
        const Number& row = scales.rows[quarter % 2];
        return {StoredNeuron(stored[0], row).value(), StoredNeuron(stored[1], row).value()};
    } else {
        const NumberPair z = scales.true_values(stored, quarter);
        return scales.stored_values({Hidden(z[0]).value, Hidden(z[1]).value}, quarter);
    }
}

DEVICE Forward activate(const Parts<Sums>& sums, const Scales& scales) {
    Forward result;
    if constexpr (KEEPS_OUTPUT) {
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) {
            result.values[0].quarters[q] = rectified<Operand>(sums[0].at(q, 0), sums[0].at(q, 1));
        }
        #pragma unroll
        for (int part = 1; part < PARTS; ++part) result.values[part] = gated(result.values[0], sums[part]);
        result.kept = result.values;
    } else {
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) {
            const NumberPair stored = get_numbers(sums, q);
            put_numbers(result.kept, q, {to_keep(stored[0]), to_keep(stored[1])});
            put_numbers(result.values, q, activated(stored, scales, q));
        }
    }
    return result;
}

// From the gradient at a layer's values to that at its sums. It gives the values again too, for the weight gradient.
DEVICE Backward pull_activation(const Parts<Sums>& sums, const Parts<Fragment>& kept, const Scales& forward,
                                const Scales& backward) {
    Backward result;
    if constexpr (KEEPS_OUTPUT) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) result.deltas[part] = gated(kept[0], sums[part]);
        result.values = kept;
    } else if constexpr (STAYS_STORED) {
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) {
            const NumberPair z = get_numbers(kept, q), g = get_numbers(sums, q);
            const StoredNeuron first(z[0], forward.rows[q % 2]), second(z[1], forward.rows[q % 2]);
            const Number& row = backward.rows[q % 2];
            put_numbers(result.deltas, q, {first.pull(g[0], row), second.pull(g[1], row)});
            put_numbers(result.values, q, {first.value(), second.value()});
        }
    } else {
        constexpr bool MIXES_PARTS = PARTS > 1 && CURVED;
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) {
            const NumberPair z = forward.true_values(get_numbers(kept, q), q);
            const Hidden first(z[0]), second(z[1]);
            const NumberPair gradient =
                MIXES_PARTS ? backward.true_values(get_numbers(sums, q), q) : get_numbers(sums, q);
            const NumberPair deltas = {first.pull(gradient[0]), second.pull(gradient[1])};
            put_numbers(result.deltas, q, MIXES_PARTS ? backward.stored_values(deltas, q) : deltas);
            put_numbers(result.values, q, forward.stored_values({first.value, second.value}, q));
        }
    }
    return result;
}
