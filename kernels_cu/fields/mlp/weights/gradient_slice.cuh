// A warp's slice of a weight gradient: M x N blocks of Σ deltasᵀ · inputs, and the bias gradient of those rows.
#pragma once
#include "fields/mlp/products.cuh"
#include "fields/mlp/scales.cuh"

// The gradient of all parameters. For results that do not depend on the order of atomics, each adder has its own copy.
struct GradientCopies {
    Real* first;
    int64 stride;  // 0 if all share one.

    DEVICE Real* copy(int64 adder) const { return first + adder * stride; }
};

// Where in it a slice is added.
struct GradientTarget {
    int64 weights, bias;  // The bias is -1 if there is none.
    int64 rows, columns;

    // Each of these drops what is past the edges.
    DEVICE void add_bias(Real* gradient, int row, Real value) const {
        if (bias >= 0 && row < rows) atomic_add(gradient + bias + row, value);
    }

    DEVICE void add_weight(Real* gradient, int row, int column, Real value) const {
        if (row < rows && column < columns) atomic_add(gradient + weights + row * columns + column, value);
    }

    // `column` is even.
    DEVICE void add_weights(Real* gradient, int row, int column, const Vector<Real, 2>& pair) const {
        if (row >= rows || column >= columns) return;
        Real* address = gradient + weights + row * columns + column;
        if (columns % 2 == 0 && reinterpret_cast<uint64>(gradient + weights) % sizeof(pair) == 0) {
            atomic_add(address, pair);
        } else {
            atomic_add(address, pair[0]);
            if (column + 1 < columns) atomic_add(address + 1, pair[1]);
        }
    }
};

// Brings deltas to the scale of the sums. `factors(q)` gives the pair that multiplies a lane's values in quarter q.
template <class T, class Factors>
DEVICE FragmentOf<T> rescaled(FragmentOf<T> fragment, const Factors& factors) {
    if constexpr (is_half<T>) {
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) fragment.quarters[q] = fragment.quarters[q] * factors(q);
    }
    return fragment;
}

// The largest of a value across a block takes two steps, with a barrier between them.
DEVICE void offer_largest(float (&by_warp)[WARPS], float value) {
    value = max_across(value);
    if (lane_id() == 0) by_warp[warp_id()] = value;
}

DEVICE float largest_offer(const float (&by_warp)[WARPS]) {
    float largest = by_warp[0];
    #pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) largest = fmaxf(largest, by_warp[warp]);
    return largest;
}

template <int M, int N>
struct GradientSlice {
    Sums weights[M][N];
    Real bias[M][4];  // The product with a column of ones, in mma's layout; every lane of a row has the same sum.

    // Adds K terms of 16 rows each. `deltas(k, m)` gives transposed fragments, and `inputs(k, n)` blocks in shared
    // memory. `to_bias` says whether the inputs are real parts: the bias counts only those. With SCALES_BIASES,
    // `ones(k, row)` gives the bias's input in that row and the next.
    template <int K, bool WARPGROUPS = false, class Deltas, class Inputs, class Ones>
    DEVICE void add(const Deltas& deltas, const Inputs& inputs, const Ones& ones, bool to_bias) {
        Fragment left[K][M];
        #pragma unroll
        for (int i = 0; i < K * M; ++i) left[i / M][i % M] = deltas(i / M, i % M);
        multiply_blocks<WARPGROUPS, N>([&](int m, int n) -> Sums& { return weights[m][n]; }, left, inputs);
        if (!to_bias) return;
        #pragma unroll
        for (int i = 0; i < K * M; ++i) {
            const auto pair_of_ones = [&](int quarter) {
                return SCALES_BIASES ? ones(i / M, column_in_block(quarter)) : to_pair<Operand>(1, 1);
            };
            mma(bias[i % M], left[i / M][i % M].quarters, pair_of_ones(0), pair_of_ones(2));
        }
    }

    DEVICE void change_scale(float from, float to) {
        const Real factor = from * inverse_of_scale(to);
        #pragma unroll
        for (int m = 0; m < M; ++m) {
            #pragma unroll
            for (int i = 0; i < N * 2 * QUARTERS; ++i) {
                weights[m][i / (2 * QUARTERS)].at(i / 2 % QUARTERS, i % 2) *= factor;
            }
            bias[m][0] *= factor;
            bias[m][2] *= factor;
        }
    }

    // The slice starts at block (first_m, first_n) of the target, and may reach past its edges.
    DEVICE void add_to(Real* gradient, const GradientTarget& target, int first_m, int first_n, Real scale) const {
        #pragma unroll
        for (int i = 0; i < M * N * QUARTERS; ++i) {
            const int m = i / (N * QUARTERS), n = i / QUARTERS % N, q = i % QUARTERS;
            const int row = (first_m + m) * BLOCK + row_in_block(q),
                      column = (first_n + n) * BLOCK + column_in_block(q);
            const Sums& sums = weights[m][n];
            if (column == 0) target.add_bias(gradient, row, bias[m][q % 2 * 2] * scale);
            target.add_weights(gradient, row, column, {{sums.at(q, 0) * scale, sums.at(q, 1) * scale}});
        }
    }
};
