// Novograd, in three launches: partial sums of squares, each group's second moment, and the step.
// A row of blocks owns a group. Sums are added in a fixed order, and in double, which no float's square overflows.
#include "training/clock.cuh"

struct Arguments {
    Span span;
    const Group* groups;
    double* partial_sums;  // (groups, n_partial_sums)
    int64 n_partial_sums;
    double* second_moments;
    Real* first_moments;
};

KERNEL(sum_squares, Arguments, 4) {
    if (begin_update(args.span) != Action::Apply) return;
    const Group group = args.groups[blockIdx.y];
    double sum = 0;
    for_each(group.begin, group.end, [&](int64 i) { sum += double(args.span.gradient[i]) * args.span.gradient[i]; });
    sum = sum_over_block(sum);
    if (threadIdx.x == 0) args.partial_sums[blockIdx.y * args.n_partial_sums + blockIdx.x] = sum;
}

KERNEL(second_moment, Arguments, 4) {
    if (begin_update(args.span) != Action::Apply) return;
    double sum = 0;
    for_each(0, args.n_partial_sums, [&](int64 i) { sum += args.partial_sums[blockIdx.y * args.n_partial_sums + i]; });
    sum = sum_over_block(sum);
    double& v = args.second_moments[blockIdx.y];
    if (threadIdx.x == 0) v = v == 0 ? sum : BETA2 * v + (1 - BETA2) * sum;
}

KERNEL(step, Arguments, 4) {
    const Group group = args.groups[blockIdx.y];
    const Real rate = Real(args.span.state->rate), beta1 = args.span.state->count == 1 ? 0 : Real(BETA1);
    const Real scale = Real(1 / (sqrt(args.second_moments[blockIdx.y]) + EPSILON));
    consume_gradient(args.span, group.begin, group.end, [&](int64 i, Real gradient) {
        const Real weight = args.span.weights[i], m = beta1 * args.first_moments[i] + (1 - beta1) * gradient * scale;
        args.first_moments[i] = m;
        args.span.weights[i] = decayed(weight, rate, RELATIVE_DECAY, ABSOLUTE_DECAY) - rate * m;
    });
}
