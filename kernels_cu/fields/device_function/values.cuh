// A vector that one thread has to itself, and its products with rows of the parameters.
#pragma once
#include "fields/encodings/sample.cuh"

// A thread has 255 registers. A vector may take half, which leaves room for loads and for the caller.
constexpr bool fit_registers(int values) { return values * sizeof(Real) <= 128 * sizeof(float); }

// Only constant indices keep a vector in registers. A longer one is in local memory, and its loops can stay short.
constexpr int unroll_over(int values) { return fit_registers(values) ? larger(values, 1) : 2; }

// The alignment lets local memory move it 16 bytes at a time.
template <int N>
struct alignas(16) Values {
    Real at[larger(N, 1)];
    constexpr Real& operator[](int i) { return at[i]; }
    constexpr const Real& operator[](int i) const { return at[i]; }
};

// A vector that a loop wrote is in local memory. One that is read many times is copied to registers first, if it fits.
template <int N>
using Held = Choose<fit_registers(N), const Values<N>, const Values<N>&>;

// A row-major matrix among the parameters. All of a warp's threads read the same weight, so a load is one broadcast
// from L1. The rate of those loads bounds the speed, so each is as wide as the matrix's alignment allows.
template <int64 OFFSET, int COLUMNS>
struct Weights {
    static constexpr int PIECE = table_alignment(COLUMNS, OFFSET);

    // Calls visit(i, weight) on COUNT weights of a row, from the column `first` on. Both are multiples of PIECE.
    template <int COUNT = COLUMNS, class Visit>
    static DEVICE void for_each(const Real* params, int row, int first, const Visit& visit) {
        const Real* weights = params + OFFSET + first + row * COLUMNS;
        #pragma unroll (unroll_over(COUNT))
        for (int i = 0; i < COUNT; i += PIECE) {
            const auto piece = load<Vector<Real, PIECE>>(weights + i);
            #pragma unroll
            for (int k = 0; k < PIECE; ++k) visit(i + k, piece[k]);
        }
    }
};

// A neuron's weighted sum. `squares` is for weight normalisation, and is compiled away without it.
struct NeuronSum {
    Real sum, squares;

    template <class Matrix, int N>
    DEVICE void add_row(const Real* params, int row, const Values<N>& inputs) {
        Matrix::for_each(params, row, 0, [&](int i, Real weight) {
            sum = fma(weight, inputs[i], sum);
            squares = fma(weight, weight, squares);
        });
    }
};

// Adds a multiple of a row to a vector.
template <class Matrix, int N>
DEVICE void add_scaled_row(const Real* params, int row, Real factor, Values<N>& sums) {
    Matrix::for_each(params, row, 0, [&](int i, Real weight) { sums[i] = fma(weight, factor, sums[i]); });
}
