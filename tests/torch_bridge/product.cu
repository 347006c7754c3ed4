// The kernel of test_primitive.py, for one block.
#include "common.cuh"
#include "generated.cuh"

struct Arguments {
    const double* inputs[INPUTS];
    int64 strides[INPUTS];
    double* outputs[OUTPUTS];
    int64 rows;
};

KERNEL(product, Arguments, 1) {
    for (int64 row = threadIdx.x; row < args.rows; row += THREADS) {
        const auto x = [&](int i) { return args.inputs[i][row * args.strides[i]]; };
        const double sums[] = {SUMS};
        for (int k = 0; k < OUTPUTS; ++k) args.outputs[k][row] = sums[k];
    }
}
