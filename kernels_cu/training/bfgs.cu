// A step of dense BFGS around its trial. The twins, with the reasons for each rule, are `LineSearch` and `Dense` in
// cupynn/training/search. A step is short enough that their fifty launches would be most of its time.
//
// Generated: Real (of the loss), SELF_SCALED, ROUNDING, ROWS, and the constants of line_search.py.
#include "training/clock.cuh"

struct Progress { double has_estimate, log_first, log_length, trials, failures; };

// The matrix becomes scale · (itself, or start · identity) + Σ factors[k] · vectors[k] · vectors[k]ᵀ.
struct Change { double is_due, restarts, start, scale, factors[3]; };

struct Search {
    const Clock* clock;
    const StepState* state;
    Progress* progress;
    double* start;        // All the weights, before the trial. One that is accepted is the next start.
    const int64* places;  // Of the `size` weights that it trains. The next three have values for just those.
    double* gradient;     // At the start.
    double* descent;      // The matrix times that gradient.
    double* vectors;      // Three in a row. The first is the matrix times the change of the gradient.
    Change* change;
    int64 size;

    DEVICE bool is_sound() const { return clock->spoiled_step != clock->step; }
    DEVICE double length(const Progress& at) const { return state->rate * exp(at.log_first + at.log_length); }
};

// ---- The two passes over the matrix. A block takes ROWS rows, so that they share each load from a vector. The passes
// go through the columns in opposite directions, and each starts with what the other has left in the L2 cache.

DEVICE int own_row(int r) { return blockIdx.x * ROWS + r; }

// For each of the block's rows, the sum of element · factor(column). `change(column, elements)` comes first.
template <bool BACKWARD, class Factor, class ChangeColumn>
DEVICE void multiply_rows(double* result, const double* matrix, int size, const Factor& factor,
                          const ChangeColumn& change) {
    constexpr int IN_FLIGHT = 2, SPAN = IN_FLIGHT * THREADS;
    double sums[ROWS] = {};
    for (int index = 0, count = ceil_div(size, SPAN); index < count; ++index) {
        const int first = (BACKWARD ? count - 1 - index : index) * SPAN + threadIdx.x;
        double elements[IN_FLIGHT][ROWS], factors[IN_FLIGHT];
        #pragma unroll
        for (int i = 0; i < IN_FLIGHT * ROWS; ++i) {
            const int row = own_row(i % ROWS), column = first + i / ROWS * THREADS;
            elements[i / ROWS][i % ROWS] = row < size && column < size ? matrix[int64(row) * size + column] : 0;
            if (i % ROWS == 0) factors[i / ROWS] = column < size ? factor(column) : 0;
        }
        #pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            if (first + i * THREADS < size) change(first + i * THREADS, elements[i]);
            #pragma unroll
            for (int r = 0; r < ROWS; ++r) sums[r] += elements[i][r] * factors[i];
        }
    }
    sum_each_over_block(sums);
    #pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        if (threadIdx.x == r && own_row(r) < size) result[own_row(r)] = sums[r];
    }
}

struct ImageArguments {
    Search search;
    const double *matrix, *new_gradient;
};

KERNEL(image_of_change, ImageArguments, 1) {
    const Search& search = args.search;
    const auto change_of_gradient = [&](int i) { return args.new_gradient[search.places[i]] - search.gradient[i]; };
    multiply_rows<false>(search.vectors, args.matrix, search.size, change_of_gradient, [](int, double*) {});
}

struct DescentArguments {
    Search search;
    double* matrix;
    int64 may_change;
};

KERNEL(update_and_descend, DescentArguments, 1) {
    const Search& search = args.search;
    const Change change = args.may_change ? *search.change : Change{};
    const int size = search.size;
    double left[ROWS][3];
    #pragma unroll
    for (int i = 0; i < ROWS * 3; ++i) {
        left[i / 3][i % 3] = change.factors[i % 3] * search.vectors[i % 3 * size + smaller(own_row(i / 3), size - 1)];
    }
    const auto update = [&](int column, double* elements) {
        if (!change.is_due) return;
        const double* const of_column = search.vectors + column;
        const double right[3] = {of_column[0], of_column[size], of_column[2 * size]};
        #pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const double old = change.restarts ? change.start * (column == own_row(r)) : elements[r];
            elements[r] = change.scale * old + left[r][0] * right[0] + left[r][1] * right[1] + left[r][2] * right[2];
            if (own_row(r) < size) args.matrix[int64(own_row(r)) * size + column] = elements[r];
        }
    };
    multiply_rows<true>(search.descent, args.matrix, size, [&](int i) { return search.gradient[i]; }, update);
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
        reach += fabs(share * weights[search.places[i]]);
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
    if (!search.is_sound()) return;
    for_each(0, search.size, [&](int64 i) { args.weights[search.places[i]] -= length * (factor * descent[i]); });
}

// Among the step s, the gradient g, its change y, and the matrix H.
struct Products { double gs, ys, yy, ss, yhy; };

DEVICE Products products(const Search& search, const double* weights, const double* new_gradient) {
    double sums[5] = {};
    for_each(0, search.size, [&](int64 i) {
        const int64 place = search.places[i];
        const double g = search.gradient[i], s = weights[place] - search.start[place], y = new_gradient[place] - g;
        sums[0] += g * s, sums[1] += y * s, sums[2] += y * y, sums[3] += s * s, sums[4] += y * search.vectors[i];
    });
    sum_each_over_block(sums);
    return {sums[0], sums[1], sums[2], sums[3], sums[4]};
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
    double* weights;  // Those of the trial, and afterwards those that are kept.
    const double* new_gradient;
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
        const int64 place = search.places[i];
        const double step = args.weights[place] - search.start[place], gradient = args.new_gradient[place];
        const double image = is_first ? start * (gradient - search.gradient[i]) : search.vectors[i];
        search.vectors[i] = image;
        search.vectors[search.size + i] = step / dot.ys - image / weight;
        search.vectors[2 * search.size + i] = step;
        if (is_accepted) search.gradient[i] = gradient, search.start[place] = args.weights[place];
        else args.weights[place] = search.start[place];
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
