// SGD and the wrappers. Threads stride over the parameters, none of which depends on another.
#include "training/clock.cuh"

struct Sgd {
    Span span;
    double l2_reg;
};

KERNEL(sgd, Sgd, 4) {
    const Real rate = Real(args.span.state->rate), l2_reg = Real(args.l2_reg);
    consume_gradient(args.span, 0, args.span.size, [&](int64 i, Real gradient) {
        Real& weight = args.span.weights[i];
        weight -= rate * (gradient + l2_reg * weight);
    });
}

// For parameters that no optimizer owns.
struct Discard { Span span; };

KERNEL(discard, Discard, 4) {
    consume_gradient(args.span, 0, args.span.size, [](int64, Real) {});
}

struct Batched {
    Span span;
    Real* sum;
    double share;
};

KERNEL(batched, Batched, 4) {
    const Real share = Real(args.share);
    consume_gradient(args.span, 0, args.span.size, [&](int64 i, Real gradient) {
        if (gradient != 0) args.sum[i] += share * gradient;
    });
}

struct Ema {
    Span span;
    const Real* source;  // The nested optimizer's inference weights, which are empty before step `after`.
    int64 after;
    Real* average;
    double log_decay;
};

KERNEL(ema, Ema, 4) {
    if (begin_update(args.span) != Action::Apply) return;
    const int64 count = args.span.state->count;
    const Real share = expm1(Real(args.log_decay)) / expm1(Real(args.log_decay) * Real(count));
    const Real* source = count >= args.after ? args.source : args.span.weights;
    for_each(0, args.span.size, [&](int64 i) {
        const Real weight = source[i], old = args.average[i];
        args.average[i] = count == 1 ? weight : old + share * (weight - old);
    });
}

struct Average {
    Span span;
    Real* average;
    Real* samples;
    int64 n_samples;
};

KERNEL(average, Average, 4) {
    if (begin_update(args.span) != Action::Apply) return;
    const int64 count = args.span.state->count;
    Real* oldest = args.samples + count % args.n_samples * args.span.size;
    const Real share = 1 / Real(smaller(count, args.n_samples));
    for_each(0, args.span.size, [&](int64 i) {
        const Real weight = args.span.weights[i], old = args.average[i];
        const Real replaced = count > args.n_samples ? oldest[i] : old;
        args.average[i] = count == 1 ? weight : old + share * (weight - replaced);
        oldest[i] = weight;
    });
}

struct Lookahead {
    Span span;
    Real* slow;
    double alpha;
    int64 n_steps;
};

KERNEL(lookahead, Lookahead, 4) {
    const int64 done = args.span.state->count - 1;
    if (begin_update(args.span) != Action::Apply || done % args.n_steps) return;
    const Real alpha = Real(args.alpha);
    for_each(0, args.span.size, [&](int64 i) {
        const Real weight = args.span.weights[i], slow = args.slow[i];
        args.span.weights[i] = args.slow[i] = done == 0 ? weight : slow + alpha * (weight - slow);
    });
}
