// A field at one point, for a user's own kernel. A thread owns the point, and never waits for another thread or
// exchanges anything with one, so the caller may diverge in any way.
//
// Generated: Encoding, N_OUTPUTS, SLICES, and an include of network.cuh or no_network.cuh.
#pragma once
#include "generated.cuh"
#include "fields/device_function/values.cuh"

// The encodings' sink, and the sum of their gradients in x.
template <int N>
struct Collector {
    Values<N>& values;

    DEVICE void put(int column, const Number& value) const { values[column] = value[0]; }
    DEVICE void put_pair(int column, const NumberPair& pair) const { put(column, pair[0]), put(column + 1, pair[1]); }
    DEVICE void add(int input, const Number& value) const {
        values[input] += Domain::gradient_to_given(input, value[0]);
    }
};

// A batch of one row, as the encodings read it.
struct LonePoint {
    EncodingArguments arguments{};

    DEVICE LonePoint(const Real* params, const Real* max_level, const Real* x) {
        arguments.max_level = max_level;
        arguments.x.parts[0] = {x, 0, 1};
        arguments.parameters.parts[0] = params;
    }

    // With a slice for each level, every column is a constant, and the features stay in registers.
    DEVICE Values<Encoding::WIDTH> encode() const {
        Values<Encoding::WIDTH> features;
        #pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            Encoding::encode<0>(Sample(arguments, 0, slice, SLICES), Collector<Encoding::WIDTH>{features});
        }
        return features;
    }

    // The gradient in x, from that in the features.
    DEVICE Values<N_INPUTS> pull(const Values<Encoding::WIDTH>& d_features) const {
        Values<N_INPUTS> dx{};
        Collector<N_INPUTS> sums{dx};
        const auto g = [&](int column) { return Number::constant(d_features[column]); };
        Encoding::pull_input<0>(Sample(arguments, 0, 0, 1), g, sums);
        return dx;
    }
};

struct ValuesAndGradient {
    Values<N_OUTPUTS> values;
    Values<N_INPUTS> gradient;
};

// These two are calls. Inline, each use would be compiled again, and the compiler would lift loads of weights out of
// the caller's loop until the registers spill. Their arguments and results go by value, and so in registers.

static DEVICE_CALL Values<N_OUTPUTS> evaluate(const Real* params, Real max_level, Values<N_INPUTS> x) {
    return Network::values(params, LonePoint(params, &max_level, x.at).encode());
}

static DEVICE_CALL ValuesAndGradient differentiate(const Real* params, Real max_level, Values<N_INPUTS> x, int output) {
    const LonePoint point(params, &max_level, x.at);
    Values<Encoding::WIDTH> d_features{};
    const auto values = Network::values_and_pull(params, point.encode(), output, d_features);
    return {values, point.pull(d_features)};
}

template <int N>
DEVICE void copy_values(const Real* from, Real* to) {
    #pragma unroll (unroll_over(N))
    for (int i = 0; i < N; ++i) to[i] = from[i];
}

DEVICE Values<N_INPUTS> read_point(const Real* x) {
    Values<N_INPUTS> point;
    copy_values<N_INPUTS>(x, point.at);
    return point;
}

DEVICE void value(const Real* params, Real max_level, const Real* x, Real* y) {
    copy_values<N_OUTPUTS>(evaluate(params, max_level, read_point(x)).at, y);
}

// An `output` that the field does not have reads nothing out of bounds, and gives a gradient of NaNs.
DEVICE void value_and_grad(const Real* params, Real max_level, const Real* x, Real* y, Real* gradient, int output) {
    const bool exists = 0 <= output && output < N_OUTPUTS;
    const ValuesAndGradient found = differentiate(params, max_level, read_point(x), exists ? output : 0);
    copy_values<N_OUTPUTS>(found.values.at, y);
    #pragma unroll (unroll_over(N_INPUTS))
    for (int i = 0; i < N_INPUTS; ++i) gradient[i] = exists ? found.gradient[i] : bit_cast<float>(0x7fffffff);
}
