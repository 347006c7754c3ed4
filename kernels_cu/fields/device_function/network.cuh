// A network that one thread computes alone, without tensor cores, which need a whole warp.
//
// Unrolled, even a small network would outgrow the instruction cache, so each layer is a loop over its neurons. A loop
// cannot write to registers by index. Layers therefore go in pairs where they can: a few neurons of the first are
// computed, and at once added to all the sums of the second, so that nothing passes through local memory.
//
// Generated: LAYERS, N_LAYERS, Activation, OutputActivation.
#pragma once
#include "fields/activations.cuh"
#include "fields/device_function/values.cuh"

constexpr int N_FEATURES = LAYERS[0].n_in;
using FeatureValues = Values<N_FEATURES>;

constexpr int N_NEURONS = (N_LAYERS - 1) * LAYERS[0].n_out + N_OUTPUTS;

// Each neuron's derivative in its weighted sum. The backward pass turns these into deltas, in place.
using Slopes = Values<N_NEURONS>;

// Stands in for those where only values are wanted.
struct NoSlopes {
    Real unused;
    constexpr Real& operator[](int) { return unused; }
};

template <int L>
struct Dense {
    static constexpr int N_IN = LAYERS[L].n_in, N_OUT = LAYERS[L].n_out, FIRST_NEURON = L * LAYERS[0].n_out;
    static constexpr int64 BIAS = LAYERS[L].bias, GAIN = LAYERS[L].gain;
    static constexpr bool IS_LAST = L == N_LAYERS - 1, HAS_SKIP = LAYERS[L].skip >= 0;
    // The neurons that a loop computes side by side. Their sums are independent, which hides each one's latency.
    static constexpr int GROUP = N_OUT <= 4 ? N_OUT : N_OUT % 4 == 0 ? 4 : N_OUT % 2 == 0 ? 2 : 1;

    using Matrix = Weights<LAYERS[L].weights, N_IN>;
    using Skip = Weights<LAYERS[L].skip, N_FEATURES>;
    using Function = Choose<IS_LAST, OutputActivation, Activation>;

    // Calls take(the first neuron, the values) on each group of neurons.
    template <class Kept, class Take>
    static DEVICE void for_each_group(const Real* params, const Values<N_IN>& inputs, const FeatureValues& features,
                                      Kept& slopes, const Take& take) {
        Held<N_IN> held = inputs;
        #pragma unroll 1
        for (int first = 0; first < N_OUT; first += GROUP) {
            Values<GROUP> values;
            #pragma unroll
            for (int k = 0; k < GROUP; ++k) {
                NeuronSum total{};
                total.add_row<Matrix>(params, first + k, held);
                values[k] = activate(params, first + k, total, features, slopes);
            }
            take(first, values);
        }
    }

    // The value of a neuron, given the sum over the layer's inputs.
    template <class Kept>
    static DEVICE Real activate(const Real* params, int neuron, NeuronSum total, const FeatureValues& features,
                                Kept& slopes) {
        if constexpr (HAS_SKIP) total.add_row<Skip>(params, neuron, features);
        const Real scale = GAIN < 0 ? 1 : params[GAIN + neuron] * ExactMath::inverse_root(total.squares);
        const Real z = BIAS < 0 ? scale * total.sum : fma(scale, total.sum, params[BIAS + neuron]);
        Real d[2];
        Function::template derivatives<ExactMath>(z, d);
        slopes[FIRST_NEURON + neuron] = scale * d[1];
        return d[0];
    }

    // Adds one neuron's share to the gradients in the layer's inputs and, through its skip, in the features.
    static DEVICE void pull(const Real* params, int neuron, const Slopes& deltas, Values<N_IN>& d_inputs,
                            FeatureValues& d_features) {
        const Real delta = deltas[FIRST_NEURON + neuron];
        add_scaled_row<Matrix>(params, neuron, delta, d_inputs);
        if constexpr (HAS_SKIP) add_scaled_row<Skip>(params, neuron, delta, d_features);
    }
};

// For a pair's inputs and sums. Its many loads in flight need more, and with 128 the whole would spill.
constexpr int PAIR_REGISTERS = 96;

// Whether layers L and L + 1 go as a pair. The second one's neurons are unrolled, so each must be a few instructions:
// no skip, and no curved activation unless they are few. Weight normalisation would double the registers of its sums.
template <int L>
constexpr bool starts_pair() {
    using Next = Dense<smaller(L + 1, N_LAYERS - 1)>;
    constexpr bool IS_SHORT = !Next::HAS_SKIP && (Next::Function::CURVATURE == 0 || Next::N_OUT <= 4);
    constexpr bool FITS = (Dense<L>::N_IN + Next::N_OUT) * sizeof(Real) <= PAIR_REGISTERS * sizeof(float);
    return !Dense<L>::IS_LAST && IS_SHORT && FITS && Next::GAIN < 0;
}

// The values of layer L + 1, from the inputs of layer L.
template <int L, class Kept>
DEVICE auto run_pair(const Real* params, const Values<Dense<L>::N_IN>& inputs, const FeatureValues& features,
                     Kept& slopes) {
    using Second = Dense<L + 1>;
    Values<Second::N_OUT> sums{};
    Dense<L>::for_each_group(params, inputs, features, slopes, [&](int first, const auto& values) {
        #pragma unroll
        for (int neuron = 0; neuron < Second::N_OUT; ++neuron) {
            const auto add = [&](int k, Real weight) { sums[neuron] = fma(weight, values[k], sums[neuron]); };
            Second::Matrix::template for_each<Dense<L>::GROUP>(params, neuron, first, add);
        }
    });
    #pragma unroll
    for (int neuron = 0; neuron < Second::N_OUT; ++neuron) {
        sums[neuron] = Second::activate(params, neuron, {sums[neuron]}, features, slopes);
    }
    return sums;
}

template <int L, class Kept>
DEVICE auto run_layer(const Real* params, const Values<Dense<L>::N_IN>& inputs, const FeatureValues& features,
                      Kept& slopes) {
    Values<Dense<L>::N_OUT> results;
    Dense<L>::for_each_group(params, inputs, features, slopes, [&](int first, const auto& values) {
        #pragma unroll
        for (int k = 0; k < Dense<L>::GROUP; ++k) results[first + k] = values[k];
    });
    return results;
}

// The network's outputs, from the inputs of layer L.
template <int L = 0, int N, class Kept>
DEVICE Values<N_OUTPUTS> run_network(const Real* params, const Values<N>& inputs, const FeatureValues& features,
                                     Kept& slopes) {
    if constexpr (L == N_LAYERS) {
        return inputs;
    } else if constexpr (starts_pair<L>()) {
        return run_network<L + 2>(params, run_pair<L>(params, inputs, features, slopes), features, slopes);
    } else {
        return run_network<L + 1>(params, run_layer<L>(params, inputs, features, slopes), features, slopes);
    }
}

// Carries the deltas of layer L back to the features. Of the last layer, only the neuron `output` has one.
template <int L = N_LAYERS - 1>
DEVICE void pull_network(const Real* params, int output, Slopes& slopes, FeatureValues& d_features) {
    using Own = Dense<L>;
    Values<Own::N_IN> d_inputs{};
    if constexpr (Own::IS_LAST) {
        Own::pull(params, output, slopes, d_inputs, d_features);
    } else {
        #pragma unroll 1
        for (int neuron = 0; neuron < Own::N_OUT; ++neuron) Own::pull(params, neuron, slopes, d_inputs, d_features);
    }
    #pragma unroll (unroll_over(Own::N_IN))
    for (int i = 0; i < Own::N_IN; ++i) {
        if (L == 0) d_features[i] += d_inputs[i];
        else slopes[Own::FIRST_NEURON - Own::N_IN + i] *= d_inputs[i];
    }
    if constexpr (L > 0) pull_network<L - 1>(params, output, slopes, d_features);
}

struct Network {
    static DEVICE Values<N_OUTPUTS> values(const Real* params, const FeatureValues& features) {
        NoSlopes slopes;
        return run_network(params, features, features, slopes);
    }

    // It also adds the gradient of one output to `d_features`.
    static DEVICE Values<N_OUTPUTS> values_and_pull(const Real* params, const FeatureValues& features, int output,
                                                    FeatureValues& d_features) {
        Slopes slopes;
        const auto values = run_network(params, features, features, slopes);
        pull_network(params, output, slopes, d_features);
        return values;
    }
};
