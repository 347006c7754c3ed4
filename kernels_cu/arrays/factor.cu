// Factorisations of many small matrices, in place and in double. A thread owns one matrix.
//
// The matrices are interleaved: element (i, j) of all of them is contiguous, so a warp's accesses coalesce. They stay
// in global memory and its caches, because a thread's stack would be reserved for every thread that the GPU can hold.
#include "common.cuh"

struct Matrices {
    double* values;  // [rows][columns][count]
    int64 rows, columns;
};

struct Arguments {
    Matrices first, second;
    int64 count;
};

struct Matrix {
    double* values;
    int64 stride;
    int rows, columns;

    DEVICE Matrix(const Matrices& all, int64 count)
        : values(all.values + global_thread_id()), stride(count), rows(all.rows), columns(all.columns) {}

    DEVICE double& operator()(int row, int column) const { return values[(row * columns + column) * stride]; }

    template <class Change>
    DEVICE void change_all(const Change& change) const {
        for (int i = 0; i < rows * columns; ++i) values[i * stride] = change(values[i * stride]);
    }

    DEVICE void set_identity() const {
        for (int i = 0; i < rows * columns; ++i) values[i * stride] = i / columns == i % columns;
    }

    // Divides by a power of two, so that squares neither overflow nor vanish, and returns it.
    DEVICE double normalise() const {
        double largest = 0x1p-1000;
        for (int i = 0; i < rows * columns; ++i) largest = fmax(largest, fabs(values[i * stride]));
        const double scale = bit_cast<double>(bit_cast<int64>(largest) >> 52 << 52);
        change_all([&](double value) { return value / scale; });
        return scale;
    }

    // Negating one of them keeps the determinant.
    DEVICE void exchange_rows(int first, int second) const {
        for (int j = 0; j < columns; ++j) {
            const double value = (*this)(first, j);
            (*this)(first, j) = (*this)(second, j), (*this)(second, j) = -value;
        }
    }

    DEVICE void subtract_row(int target, double factor, int source, int first_column = 0) const {
        for (int j = first_column; j < columns; ++j) (*this)(target, j) -= factor * (*this)(source, j);
    }

    DEVICE double dot_columns(int p, int q, int first_row = 0) const {
        double sum = 0;
        for (int i = first_row; i < rows; ++i) sum += (*this)(i, p) * (*this)(i, q);
        return sum;
    }
};

DEVICE double not_a_number() { return bit_cast<double>(0x7ff8000000000000LL); }

// Gaussian elimination with partial pivoting. The pivots end on the diagonal of `first`, and `second` becomes the
// solution, or NaN where there is none.
KERNEL(eliminate, Arguments, 1) {
    if (global_thread_id() >= args.count) return;
    const Matrix a(args.first, args.count), b(args.second, args.count);
    bool is_singular = false;
    for (int k = 0; k < a.rows; ++k) {
        int pivot = k;
        for (int i = k + 1; i < a.rows; ++i) pivot = fabs(a(i, k)) > fabs(a(pivot, k)) ? i : pivot;
        if (pivot != k) a.exchange_rows(k, pivot), b.exchange_rows(k, pivot);
        is_singular |= a(k, k) == 0;
        for (int i = k + 1; i < a.rows && a(k, k) != 0; ++i) {
            const double factor = a(i, k) / a(k, k);
            a.subtract_row(i, factor, k, k + 1), b.subtract_row(i, factor, k);
        }
    }
    for (int k = a.rows - 1; k >= 0; --k) {
        for (int i = k + 1; i < a.rows; ++i) b.subtract_row(k, a(k, i), i);
        for (int j = 0; j < b.columns; ++j) b(k, j) = is_singular ? not_a_number() : b(k, j) / a(k, k);
    }
}

// `first` becomes its lower factor, or NaN if it is not positive definite.
KERNEL(cholesky, Arguments, 1) {
    if (global_thread_id() >= args.count) return;
    const Matrix a(args.first, args.count);
    for (int i = 0; i < a.rows; ++i) {
        for (int j = 0; j <= i; ++j) {
            double rest = a(i, j);
            for (int k = 0; k < j; ++k) rest -= a(i, k) * a(j, k);
            if (i == j && !(rest > 0)) return a.change_all([](double) { return not_a_number(); });
            a(j, i) = 0;
            a(i, j) = i == j ? sqrt(rest) : rest / a(j, j);
        }
    }
}

// Jacobi's rotation of two coordinates, which makes the symmetric matrix [pp pq; pq qq] diagonal.
struct Rotation {
    double cosine = 1, sine = 0;

    DEVICE Rotation(double pp, double qq, double pq) {
        if (!(fabs(pq) > 4e-16 * fmax(sqrt(fabs(pp * qq)), 1e-60))) return;
        const double cotangent = (qq - pp) / (2 * pq);  // Of twice the angle.
        const double tangent = copysign(1.0, cotangent) / (fabs(cotangent) + hypot(cotangent, 1.0));
        cosine = 1 / hypot(tangent, 1.0), sine = tangent * cosine;
    }

    DEVICE void turn(double& p, double& q) const {
        const double old = p;
        p = cosine * old - sine * q, q = sine * old + cosine * q;
    }

    DEVICE void turn_columns(const Matrix& matrix, int p, int q) const {
        for (int i = 0; i < matrix.rows; ++i) turn(matrix(i, p), matrix(i, q));
    }
};

// Calls rotate(p, q) on every pair, until none of them returns that it had work. That takes about ten sweeps at most.
template <class Rotate>
DEVICE void sweep_pairs(int size, const Rotate& rotate) {
    constexpr int MOST_SWEEPS = 60;
    bool changed = true;
    for (int sweep = 0; sweep < MOST_SWEEPS && changed; ++sweep) {
        changed = false;
        for (int p = 0; p < size; ++p) {
            for (int q = p + 1; q < size; ++q) changed |= rotate(p, q);
        }
    }
}

// The symmetric `first` gets its eigenvalues on the diagonal, in no order, and `second` its eigenvectors as columns.
KERNEL(diagonalise, Arguments, 1) {
    if (global_thread_id() >= args.count) return;
    const Matrix a(args.first, args.count), vectors(args.second, args.count);
    const double scale = a.normalise();
    vectors.set_identity();
    sweep_pairs(a.rows, [&](int p, int q) {
        const Rotation rotation(a(p, p), a(q, q), a(p, q));
        if (rotation.sine == 0) return false;
        rotation.turn_columns(a, p, q), rotation.turn_columns(vectors, p, q);
        for (int j = 0; j < a.columns; ++j) rotation.turn(a(p, j), a(q, j));
        a(p, q) = a(q, p) = 0;
        return true;
    });
    for (int i = 0; i < a.rows; ++i) a(i, i) *= scale;
}

// `first` is multiplied by the rotation, left in `second`, that makes its columns orthogonal. Their lengths are then
// its singular values.
KERNEL(orthogonalise, Arguments, 1) {
    if (global_thread_id() >= args.count) return;
    const Matrix a(args.first, args.count), right(args.second, args.count);
    const double scale = a.normalise();
    right.set_identity();
    sweep_pairs(a.columns, [&](int p, int q) {
        const Rotation rotation(a.dot_columns(p, p), a.dot_columns(q, q), a.dot_columns(p, q));
        if (rotation.sine != 0) rotation.turn_columns(a, p, q), rotation.turn_columns(right, p, q);
        return rotation.sine != 0;
    });
    a.change_all([&](double value) { return value * scale; });
}

// Reflects column j of `target` in the plane whose normal is column k of `a`, from row k on.
DEVICE void reflect(const Matrix& target, int j, const Matrix& a, int k, double half_square) {
    double along = 0;
    for (int i = k; i < a.rows; ++i) along += a(i, k) * target(i, j);
    for (int i = k; i < a.rows; ++i) target(i, j) -= along / half_square * a(i, k);
}

// Householder's QR, with LAPACK's signs. `first` becomes R, and the square `second` the transpose of Q.
KERNEL(triangulate, Arguments, 1) {
    if (global_thread_id() >= args.count) return;
    const Matrix a(args.first, args.count), reflections(args.second, args.count);
    const double scale = a.normalise();
    reflections.set_identity();
    for (int k = 0; k < a.columns; ++k) {
        const double below = a.dot_columns(k, k, k + 1), head = a(k, k);
        const bool reflects = below > 0x1p-1000;
        const double length = copysign(sqrt(head * head + below), head);
        if (reflects) a(k, k) += length;
        for (int j = k + 1; reflects && j < a.columns; ++j) reflect(a, j, a, k, length * a(k, k));
        for (int j = 0; reflects && j < a.rows; ++j) reflect(reflections, j, a, k, length * a(k, k));
        for (int i = k; i < a.rows; ++i) a(i, k) = i > k ? 0 : reflects ? -length : head;
    }
    a.change_all([&](double value) { return value * scale; });
}
