// An encoding's backward pass. LANES threads own a row. The gradient in x sums over all levels in registers, and the one
// in the parameters goes a few levels at a time, so they are separate launches.
//
// Generated: Encoding, HAS_NETWORK, Output, G_PARTS, WANTED_DX.
#include "generated.cuh"
#include "fields/encodings/sample.cuh"

struct Arguments {
    EncodingArguments encoding;
    Choose<HAS_NETWORK, FeatureGradients, InputMatrix<Output, G_PARTS>> g;
    Choose<WANTED_DX != 0, OutputMatrix<Real, WANTED_DX, N_INPUTS>, Parts<Real*>> gradient;
};

template <class Cotangent>
DEVICE void pull(const EncodingArguments& encoding, const Cotangent& g, const OutputMatrix<Real, WANTED_DX, N_INPUTS>& gradient) {
    const Sample sample(encoding);
    InputGradient dx = {};
    Encoding::pull_input<0>(sample, [&](int column) { return g.get(sample.row, column); }, dx);
    #pragma unroll (unroll_up_to(64, N_INPUTS))
    for (int i = 0; i < N_INPUTS; ++i) {
        if (sample.writes()) gradient.put(sample.row, i, dx[i]);
    }
}

template <class Cotangent>
DEVICE void pull(const EncodingArguments& encoding, const Cotangent& g, const Parts<Real*>& gradient) {
    const Sample sample(encoding, gradient.at);
    Encoding::pull_parameters<0>(sample, [&](int column) { return g.get(sample.row, column); });
}

KERNEL(pull_encoding, Arguments, 1) { pull(args.encoding, args.g, args.gradient); }
