// An encoding's gradient in x. LANES threads own a row, and sum over all levels in registers.
//
// Generated: Encoding, Cotangent, WANTED_DX.
#include "generated.cuh"
#include "fields/encodings/sample.cuh"

struct Arguments {
    EncodingArguments encoding;
    Cotangent g;
    OutputMatrix<Real, WANTED_DX, N_INPUTS> dx;
};

KERNEL(pull_input, Arguments, 1) {
    const Sample sample(args.encoding);
    InputGradient dx = {};
    Encoding::pull_input<0>(sample, [&](int column) { return args.g.get(sample.row, column); }, dx);
    #pragma unroll (unroll_up_to(64, N_INPUTS))
    for (int i = 0; i < N_INPUTS; ++i) {
        if (sample.writes()) args.dx.put(sample.row, i, dx[i]);
    }
}
