// A step of dense BFGS around its trial. The twins, with the reasons for each rule, are `LineSearch` and `Dense` in
// cupynn/training/search. A step is short enough that their fifty launches would be most of its time.
//
// Generated: Real (of the loss), SELF_SCALED, ROUNDING, and the constants of line_search.py.
#include "training/clock.cuh"

struct Progress { double has_estimate, log_first, log_length, trials, failures; };

// The matrix becomes scale · (itself, or start · identity) + Σ factors[k] · vectors[k] · vectors[k]ᵀ.
struct Change { double is_due, restarts, start, scale, factors[3]; };

struct Search {
    const Clock* clock;
    const StepState* state;
    Progress* progress;
    double *start, *gradient;  // The weights before the trial, and the gradient there.
    double* descent;           // The matrix times that gradient.
    double* vectors;           // Three of `size`. The first is the matrix times the change of the gradient.
    Change* change;
    int64 size;

    DEVICE bool is_sound() const { return clock->spoiled_step != clock->step; }
    DEVICE double length(const Progress& at) const { return state->rate * exp(at.log_first + at.log_length); }
};

// ---- The two passes over the matrix, with a row for each warp. They go through its columns in opposite directions,
// so that each starts with what the other has left in the L2 cache.

// The sum of term(column, element) over a row. A warp has several lines in flight before it uses any.
template <bool BACKWARD, class Term>
DEVICE double sum_over_row(const double* row, int size, const Term& term) {
    constexpr int IN_FLIGHT = 8, SPAN = IN_FLIGHT * WARP_SIZE;
    double sum = 0;
    for (int index = 0, count = ceil_div(size, SPAN); index < count; ++index) {
        const int first = (BACKWARD ? count - 1 - index : index) * SPAN + lane_id();
        double elements[IN_FLIGHT];
        #pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) elements[i] = first + i * WARP_SIZE < size ? row[first + i * WARP_SIZE] : 0;
        #pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            if (first + i * WARP_SIZE < size) sum += term(first + i * WARP_SIZE, elements[i]);
        }
    }
    return sum_across(sum);
}

struct ImageArguments {
    Search search;
    const double *matrix, *new_gradient;
};

KERNEL(image_of_change, ImageArguments, 1) {
    const Search& search = args.search;
    const int64 row = global_thread_id() / WARP_SIZE;
    if (row >= search.size) return;
    const double sum = sum_over_row<false>(args.matrix + row * search.size, search.size, [&](int i, double element) {
        return element * (args.new_gradient[i] - search.gradient[i]);
    });
    if (lane_id() == 0) search.vectors[row] = sum;
}

DEVICE double changed_row_times(double* __restrict__ elements, const double* __restrict__ vectors,
                                const double* __restrict__ gradient, int row, int size, const Change& change) {
    double left[3];
    #pragma unroll
    for (int k = 0; k < 3; ++k) left[k] = change.is_due ? change.factors[k] * vectors[k * size + row] : 0;
    return sum_over_row<true>(elements, size, [&](int i, double element) {
        if (change.is_due) {
            element = change.scale * (change.restarts ? change.start * (i == row) : element);
            #pragma unroll
            for (int k = 0; k < 3; ++k) element += left[k] * vectors[k * size + i];
            elements[i] = element;
        }
        return element * gradient[i];
    });
}

struct DescentArguments {
    Search search;
    double* matrix;
    int64 may_change;
};

KERNEL(update_and_descend, DescentArguments, 1) {
    const Search& search = args.search;
    const int64 row = global_thread_id() / WARP_SIZE;
    if (row >= search.size) return;
    const Change change = args.may_change ? *search.change : Change{};
    double* const elements = args.matrix + row * search.size;
    const double sum = changed_row_times(elements, search.vectors, search.gradient, row, search.size, change);
    if (lane_id() == 0) search.descent[row] = sum;
}

// ---- The work on vectors, in one block.

DEVICE double max_over_block(double value) {
    auto& by_warp = shared_memory<double[WARPS]>();
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) value = fmax(value, shuffle_xor(value, distance));
    if (lane_id() == 0) by_warp[warp_id()] = value;
    sync_block();
    for (int warp = 0; warp < WARPS; ++warp) value = fmax(value, by_warp[warp]);
    return value;
}

// What multiplies the gradient to give a first direction.
DEVICE double first_factor(const Search& search, const double* weights) {
    double largest = 1e-300, squares = 0, reach = 0;
    for_each(0, search.size, [&](int64 i) { largest = fmax(largest, fabs(search.gradient[i])); });
    largest = max_over_block(largest);
    for_each(0, search.size, [&](int64 i) {
        const double share = search.gradient[i] / largest;
        squares += share * share;
        reach += fabs(share * weights[i]);
    });
    const double norm = fmax(sqrt(sum_over_block(squares)), 1.0);
    return fmax(LEAST_SHARE * sum_over_block(reach) / norm, 1.0) / norm / largest;
}

struct ProposeArguments {
    Search search;
    double* weights;
};

KERNEL(propose_trial, ProposeArguments, 1) {
    const Search& search = args.search;
    const Progress progress = *search.progress;
    const double* descent = progress.has_estimate ? search.descent : search.gradient;
    const double factor = progress.has_estimate ? 1 : first_factor(search, args.weights);
    const double length = search.length(progress);
    const bool is_sound = search.is_sound();
    for_each(0, search.size, [&](int64 i) {
        const double start = search.start[i] = args.weights[i];
        if (is_sound) args.weights[i] = start - length * (factor * descent[i]);
    });
}

// Among the step s, the gradient g, its change y, and the matrix H.
struct Products { double gs, ys, yy, ss, yhy; };

DEVICE Products products(const Search& search, const double* weights, const double* new_gradient) {
    Products sums = {};
    for_each(0, search.size, [&](int64 i) {
        const double g = search.gradient[i], s = weights[i] - search.start[i], y = new_gradient[i] - g;
        sums = {sums.gs + g * s, sums.ys + y * s, sums.yy + y * y, sums.ss + s * s, sums.yhy + y * search.vectors[i]};
    });
    return {sum_over_block(sums.gs), sum_over_block(sums.ys), sum_over_block(sums.yy), sum_over_block(sums.ss),
            sum_over_block(sums.yhy)};
}

struct Scaling { double scale, share; };

DEVICE Scaling self_scaling(double b, double h, int64 size) {
    const double a = fmax(b * h - 1, 1e-14);
    const double least = fmin(fmax(h / ((1 + a) * (1 + sqrt(a / (1 + a)))), 1e-12), 1.0);
    const double theta = fmax((least - 1) / a, fmin(1 / least, (1 - b) / b));
    const double sigma = 1 + theta * a, rho = fmin(1 / b, 1.0), root = exp(log(sigma) / (1 - larger(size, 2LL)));
    const double tau = theta <= 0 ? fmin(rho * root, sigma) : rho * fmin(root, 1 / theta);
    return {1 / tau, (1 - theta) / sigma};
}

DEVICE Progress next_progress(const Progress& old, bool is_accepted, bool learns, double slope, double rise,
                              double noise) {
    const bool fails = !is_accepted && (old.trials + 1 >= MOST_TRIALS || slope >= -noise);
    const double shorter = fmin(fmax(slope / (2 * (slope - rise)), 0.1), 0.5);
    const double caution = is_accepted ? -DARING : old.trials == 0 ? CAUTION : 0;
    return {fails ? 0 : learns ? 1 : old.has_estimate, fmin(fmax(old.log_first - caution, -MOST_CAUTION), 0.0),
            learns || fails ? 0 : old.log_length + log(is_accepted ? 4.0 : shorter),
            is_accepted || fails ? 0 : old.trials + 1, is_accepted ? 0 : old.failures + fails};
}

struct JudgeArguments {
    Search search;
    double *weights, *new_gradient;  // Those of the trial, and afterwards those of the point that is kept.
    Real* loss;
    const Real* new_loss;
    bool* is_accepted;
};

KERNEL(judge_trial, JudgeArguments, 1) {
    const Search& search = args.search;
    const Progress old = *search.progress;  // Read before the barriers, since thread 0 writes it after them.
    const double rise = double(*args.new_loss) - *args.loss, noise = ROUNDING * fabs(double(*args.loss));
    const Products dot = products(search, args.weights, args.new_gradient);
    const bool is_finite = (dot.ys - dot.ys) + (rise - rise) == 0, is_first = !old.has_estimate;
    const bool is_accepted = search.is_sound() && is_finite && rise < fmin(ARMIJO * dot.gs, -noise);
    const bool learns = is_accepted && dot.ys > -1e-8 * dot.gs && dot.gs < 0;
    const double start = dot.ys / dot.yy, weight = is_first ? start * dot.yy : dot.yhy;
    for_each(0, search.size, [&](int64 i) {
        const double step = args.weights[i] - search.start[i], gradient = search.gradient[i];
        const double image = is_first ? start * (args.new_gradient[i] - gradient) : search.vectors[i];
        search.vectors[i] = image;
        search.vectors[search.size + i] = step / dot.ys - image / weight;
        search.vectors[2 * search.size + i] = step;
        if (is_accepted) search.gradient[i] = args.new_gradient[i];
        else args.weights[i] = search.start[i], args.new_gradient[i] = gradient;
    });
    if (threadIdx.x > 0) return;
    const double expected = is_first ? dot.ss / start : -search.length(old) * dot.gs;
    const Scaling by = SELF_SCALED ? self_scaling(expected / dot.ys, weight / dot.ys, search.size) : Scaling{1, 1};
    *search.change = {double(learns && weight > 0), double(is_first), start, by.scale,
                      {-by.scale / weight, by.scale * by.share * weight, 1 / dot.ys}};
    if (search.is_sound()) *search.progress = next_progress(old, is_accepted, learns, dot.gs, rise, noise);
    if (is_accepted) *args.loss = *args.new_loss;
    *args.is_accepted = is_accepted;
}
