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

// A row's gradient, summed in registers.
struct FewInputs {
    const Arguments& args;
    const Sample& sample;
    Number sums[N_INPUTS] = {};

    DEVICE void start() {}
    DEVICE void add(int input, const Number& value) { sums[input] += value; }

    DEVICE void finish() const {
        #pragma unroll (unroll_up_to(64, N_INPUTS))
        for (int i = 0; i < N_INPUTS; ++i) {
            if (sample.writes()) args.dx.put(sample.row, i, Domain::gradient_to_given(i, sums[i]));
        }
    }
};

// Summed where it belongs. On the stack, a long row would reserve its size for every thread that the device can hold.
struct ManyInputs {
    const Arguments& args;
    const Sample& sample;

    DEVICE void start() const {
        for (int i = 0; sample.writes() && i < N_INPUTS; ++i) args.dx.put(sample.row, i, Number{});
    }

    DEVICE void add(int input, const Number& in_unit_cube) const {
        const Number value = Domain::gradient_to_given(input, in_unit_cube);
        #pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            if (has_part(WANTED_DX, i) && sample.writes()) args.dx.parts[i][sample.row * N_INPUTS + input] += value[i];
        }
    }

    DEVICE void finish() const {}
};

KERNEL(pull_input, Arguments, 1) {
    if (args.encoding.is_idle_block()) return;
    const Sample sample(args.encoding);
    Choose<N_INPUTS * PARTS <= 64, FewInputs, ManyInputs> dx{args, sample};
    dx.start();
    Encoding::pull_input<0>(sample, [&](int column) { return args.g.get(sample.row, column); }, dx);
    dx.finish();
}
