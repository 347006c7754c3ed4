// Shampoo. A row of blocks owns a group of parameters, and a thread owns elements of that group's matrix products.
// The matrices are small, but their statistics span many orders of magnitude, so everything about them is in double.
#include "training/clock.cuh"

// Where a matrix keeps its state and its intermediate values. The same offsets serve both buffers.
struct Offsets {
    int64 matrix;    // Shaped like the matrix. State: the momentum. Scratch: U, the statistics' source, and L^-1/4 U.
    int64 sides[2];  // Square, for the rows and the columns. State: the statistic and its root. Scratch: three more.
};

struct Arguments {
    Span span;
    const Group* groups;
    const Offsets* offsets;
    Real* first_moments;
    Real* second_moments;
    double* state;
    double* scratch;
};

// Element (i, j) is at data[i * row_stride + j * column_stride].
struct Matrix {
    double* data;
    int64 row_stride, column_stride;

    DEVICE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

DEVICE double product(Matrix a, Matrix b, int64 inner, int64 row, int64 column) {
    const double* left = a.data + row * a.row_stride;
    const double* right = b.data + column * b.column_stride;
    double sum = 0;
    for (int64 k = 0; k < inner; ++k) sum += left[k * a.column_stride] * right[k * b.row_stride];
    return sum;
}

// This row of blocks' group.
struct Layer {
    const Arguments& args;
    Group group;
    Offsets offsets;
    int64 size, sides[2];

    DEVICE explicit Layer(const Arguments& args)
        : args(args), group(args.groups[blockIdx.y]), offsets(args.offsets[blockIdx.y]) {
        size = group.end - group.begin;
        sides[0] = group.rows;
        sides[1] = group.rows ? size / group.rows : 0;
    }

    DEVICE Matrix shaped(double* buffer, int slot) const {
        return {buffer + offsets.matrix + slot * size, sides[1], 1};
    }
    DEVICE Matrix momentum() const { return shaped(args.state, 0); }
    DEVICE Matrix direction() const { return shaped(args.scratch, 0); }
    DEVICE Matrix source() const { return shaped(args.scratch, 1); }
    DEVICE Matrix half_done() const { return shaped(args.scratch, 2); }

    DEVICE Matrix square(double* buffer, int side, int slot) const {
        const int64 n = side ? sides[1] : sides[0];
        return {buffer + (side ? offsets.sides[1] : offsets.sides[0]) + slot * n * n, n, 1};
    }
    DEVICE Matrix statistic(int side) const { return square(args.state, side, 0); }
    DEVICE Matrix root(int side) const { return square(args.state, side, 1); }
};

// The weight of the newest value in a debiased exponential average of `count` values.
DEVICE double newest_share(double beta, int64 count) { return (1 - beta) / (1 - pow(beta, double(count))); }

DEVICE void step(const Arguments& args, int64 i, Real rate, Real direction) {
    Real& weight = args.span.weights[i];
    weight = decayed(weight, rate, RELATIVE_DECAY, ABSOLUTE_DECAY) - rate * direction;
}

// Adam's direction U. Parameters outside matrices step along it at once.
KERNEL(find_direction, Arguments, 2) {
    const Layer layer(args);
    const StepState state = *args.span.state;
    const Real share1 = Real(newest_share(BETA1, state.count)), share2 = Real(newest_share(BETA2, state.count));
    consume_gradient(args.span, layer.group.begin, layer.group.end, [&](int64 i, Real gradient) {
        const Real g = gradient + Real(L2_REG) * args.span.weights[i];
        const Real m = args.first_moments[i] = (1 - share1) * args.first_moments[i] + share1 * g;
        const Real v = args.second_moments[i] = (1 - share2) * args.second_moments[i] + share2 * g * g;
        const Real direction = m / (sqrt(v) + Real(EPSILON));
        if (!layer.group.rows) return step(args, i, Real(state.rate), direction);
        layer.direction().data[i - layer.group.begin] = direction;
        layer.source().data[i - layer.group.begin] = CG_ON_MOMENTUM ? direction : gradient;
    });
}

KERNEL(multiply_left, Arguments, 2) {
    const Layer layer(args);
    if (begin_update(args.span) != Action::Apply || !layer.group.rows) return;
    const double share = newest_share(BETA3, args.span.state->count);
    #pragma unroll
    for (int side = 0; side < 2; ++side) {
        const Matrix source = side ? layer.source().transposed() : layer.source();
        const int64 n = layer.sides[side];
        for_each(0, n * n, [&](int64 i) {
            double& average = layer.statistic(side).data[i];
            average += share * (product(source, source.transposed(), layer.sides[1 - side], i / n, i % n) - average);
        });
    }
    for_each(0, layer.size, [&](int64 i) {
        const int64 row = i / layer.sides[1], column = i % layer.sides[1];
        layer.half_done().data[i] = product(layer.root(0), layer.direction(), layer.sides[0], row, column);
    });
}

// There are no roots yet in the first step, so matrices start to move in the second.
DEVICE bool matrix_moves(const Layer& layer) {
    return begin_update(layer.args.span) == Action::Apply && layer.group.rows && layer.args.span.state->count > 1;
}

KERNEL(multiply_right, Arguments, 2) {
    const Layer layer(args);
    if (!matrix_moves(layer)) return;
    const double share = newest_share(BETA_SHAMPOO, args.span.state->count - 1);
    const int64 n = layer.sides[1];
    for_each(0, layer.size, [&](int64 i) {
        double& average = layer.momentum().data[i];
        average += share * (product(layer.half_done(), layer.root(1), n, i / n, i % n) - average);
    });
}

DEVICE double squared_norm(const double* values, int64 size) {
    double sum = 0;
    for (int64 i = threadIdx.x; i < size; i += THREADS) sum += values[i] * values[i];
    return sum_over_block(sum);
}

// One block for each matrix.
KERNEL(step_matrices, Arguments, 2) {
    const Layer layer(args);
    if (!matrix_moves(layer)) return;
    const double* momentum = layer.momentum().data;
    double scale = 1;
    if (FROBENIUS_NORMALIZATION) {
        const double wanted = squared_norm(layer.direction().data, layer.size);
        const double found = squared_norm(momentum, layer.size);
        scale = found > 0 ? sqrt(wanted / found) : 0;
    }
    const Real rate = Real(args.span.state->rate * scale);
    for_each(0, layer.size, [&](int64 i) { step(args, layer.group.begin + i, rate, Real(momentum[i])); });
}

// Sets each element of `result` to element(row, column), with the whole block.
template <class Element>
DEVICE void fill(Matrix result, const Element& element) {
    const int64 n = result.row_stride;
    for (int64 i = threadIdx.x; i < n * n; i += THREADS) result.data[i] = element(i / n, i % n);
    sync_block();
}

// One block for each side of each matrix. The coupled Newton iteration keeps M = A X^4, and takes M to the identity.
KERNEL(refresh_roots, Arguments, 2) {
    const Layer layer(args);
    const int64 count = args.span.state->count;
    const bool due = count == 1 || count % (count < EARLY_STEPS ? EARLY_INTERVAL : LATE_INTERVAL) == 0;
    if (begin_update(args.span) != Action::Apply || !layer.group.rows || !due) return;

    const int side = blockIdx.x;
    const Matrix statistic = layer.statistic(side), x = layer.root(side), m = layer.square(args.scratch, side, 0);
    const Matrix a = layer.square(args.scratch, side, 1), b = layer.square(args.scratch, side, 2);
    const int64 n = x.row_stride;
    fill(a, [&](int64 i, int64 j) { return (1 - IDENTITY) * statistic.data[i * n + j] + IDENTITY * (i == j); });
    const double norm = sqrt(squared_norm(a.data, n * n));
    fill(m, [&](int64 i, int64 j) { return a.data[i * n + j] / norm; });
    fill(x, [&](int64 i, int64 j) { return (i == j) * rsqrt(sqrt(norm)); });
    for (int iteration = 0; iteration < 100; ++iteration) {
        fill(a, [&](int64 i, int64 j) { return (5 * (i == j) - m.data[i * n + j]) / 4; });
        fill(b, [&](int64 i, int64 j) { return product(x, a, n, i, j); });
        fill(x, [&](int64 i, int64 j) { return b.data[i * n + j]; });
        fill(b, [&](int64 i, int64 j) { return product(a, a, n, i, j); });
        fill(a, [&](int64 i, int64 j) { return product(b, m, n, i, j); });
        fill(m, [&](int64 i, int64 j) { return product(b, a, n, i, j); });
        fill(a, [&](int64 i, int64 j) { return m.data[i * n + j] - (i == j); });
        if (squared_norm(a.data, n * n) < 1e-20) break;
    }
}
