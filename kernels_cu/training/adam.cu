// Adam, bound by memory bandwidth. A thread owns LOADS vectors of WIDTH parameters. It reads their gradients, and then
// touches the rest only where there is something to do: most of a large table gets no gradient in a step.
// Blocks go from the end to the start, since `inspect` has just left the end of the gradient in L2.
#include "training/clock.cuh"

struct Arguments {
    Span span;
    Real* first_moments;
    Real* second_moments;
    Counter* counters;
    int64 non_matrix_begin, non_matrix_end;
};

DEVICE float reciprocal(float x) { return approximate_reciprocal(x); }
DEVICE double reciprocal(double x) { return 1 / x; }
DEVICE float root(float x) { return x * approximate_rsqrt(fmaxf(x, 1.2e-38f)); }
DEVICE double root(double x) { return sqrt(x); }

// 1 - e^x for x <= 0. Near zero, where the difference would cancel, a series takes over.
DEVICE float one_minus_exp(float x) {
    const float series = -x * fma(x, fma(x, fma(x, 1.0f / 24, 1.0f / 6), 0.5f), 1.0f);
    return x > -0.1f ? series : 1 - approximate_exp2(x * 1.442695041f);
}
DEVICE double one_minus_exp(double x) { return -expm1(x); }

DEVICE Real clamp(Real value, Real low, Real high) { return fmin(fmax(value, low), high); }

// What is the same for every parameter in this step.
struct Rule {
    Real rate, least_gain, most_gain;

    DEVICE explicit Rule(const StepState& state) : rate(Real(state.rate)) {
        const Real progress = Real(1 - BETA2) * Real(state.count);
        least_gain = Real(0.1) - Real(0.1) / (progress + 1);
        most_gain = Real(0.1) + Real(0.1) / progress;
    }

    DEVICE void apply(bool matrix, Real g, Real& weight, Real& m, Real& v, Counter& counter) const {
        if (L2_REG != 0 || NON_MATRIX_L2_REG != 0) g = fma(matrix ? Real(L2_REG) : Real(NON_MATRIX_L2_REG), weight, g);
        if (GRADIENT_CLIP > 0) g = clamp(g, -Real(GRADIENT_CLIP), Real(GRADIENT_CLIP));
        m = fma(Real(BETA1), m, Real(1 - BETA1) * g);
        v = fma(Real(BETA2), v, Real(1 - BETA2) * g * g);
        counter += counter != Counter(-1);

        const Real count = Real(counter);
        const Real bias1 = one_minus_exp(count * Real(LOG_BETA1)), bias2 = one_minus_exp(count * Real(LOG_BETA2));
        const Real own_rate = (matrix ? rate : rate * Real(NON_MATRIX_FACTOR)) * root(bias2) * reciprocal(bias1);
        Real gain = own_rate * reciprocal(root(v) + Real(EPSILON));
        if (ADABOUND) gain = clamp(gain, least_gain, most_gain);
        weight = fma(-gain, m, decayed(weight, own_rate, RELATIVE_DECAY, ABSOLUTE_DECAY));
        if (WEIGHT_CLIP > 0) weight = clamp(weight, -Real(WEIGHT_CLIP), Real(WEIGHT_CLIP));
    }
};

// N neighbouring parameters, in registers.
template <int N>
struct Piece {
    using Values = Vector<Real, N>;
    using Counters = Vector<Counter, N>;

    int64 at;
    Values g, weight, m, v;
    Counters counter;
    uint32 non_matrix, live;  // A bit for each parameter.

    DEVICE void read_gradient(const Arguments& args, int64 position, bool exists) {
        at = exists ? position : -1;
        g = exists ? load<Values>(args.span.gradient + at) : Values{};
    }

    DEVICE static uint32 bits_before(int64 count) {
        return (1u << int(larger<int64>(smaller<int64>(count, N), 0))) - 1;
    }

    DEVICE uint32 non_zero() const {
        uint32 bits = 0;
        #pragma unroll
        for (int i = 0; i < N; ++i) bits |= uint32(g[i] != 0) << i;
        return bits;
    }

    DEVICE void read_state(const Arguments& args, Action action) {
        non_matrix = bits_before(args.non_matrix_end - at) & ~bits_before(args.non_matrix_begin - at);
        live = OPTIMIZE_MATRIX ? bits_before(N) & ~non_matrix : 0;
        if (OPTIMIZE_NON_MATRIX) live |= SKIP_ZEROS ? non_matrix & non_zero() : non_matrix;
        if (at < 0 || action != Action::Apply) live = 0;
        if (!live) return;
        weight = load<Values>(args.span.weights + at);
        m = load<Values>(args.first_moments + at);
        v = load<Values>(args.second_moments + at);
        counter = load<Counters>(args.counters + at);
    }

    DEVICE void update(const Arguments& args, const Rule& rule) {
        bool dirty = false;
        #pragma unroll
        for (int i = 0; i < N; ++i) dirty |= needs_clearing(g[i]);
        if (CLEARS_GRADIENT && dirty) store(args.span.gradient + at, Values{});
        if (!live) return;
        #pragma unroll
        for (int i = 0; i < N; ++i) {
            if (live >> i & 1) rule.apply(!(non_matrix >> i & 1), g[i], weight[i], m[i], v[i], counter[i]);
        }
        store(args.span.weights + at, weight);
        store(args.first_moments + at, m);
        store(args.second_moments + at, v);
        store(args.counters + at, counter);
    }
};

KERNEL(adam, Arguments, 4) {
    const int64 n_vectors = args.span.size / WIDTH;
    const int64 first = int64(gridDim.x - 1 - blockIdx.x) * THREADS * LOADS + threadIdx.x;
    Piece<WIDTH> pieces[LOADS];
    #pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        pieces[i].read_gradient(args, (first + i * THREADS) * WIDTH, first + i * THREADS < n_vectors);
    }
    const Action action = begin_update(args.span);
    if (action == Action::Wait) return;
    const Rule rule(*args.span.state);
    #pragma unroll
    for (int i = 0; i < LOADS; ++i) pieces[i].read_state(args, action);
    #pragma unroll
    for (int i = 0; i < LOADS; ++i) pieces[i].update(args, rule);

    if (global_thread_id() < args.span.size % WIDTH) {
        Piece<1> leftover;
        leftover.read_gradient(args, n_vectors * WIDTH + threadIdx.x, true);
        leftover.read_state(args, action);
        leftover.update(args, rule);
    }
}
