// Products of blocks on tensor cores: sums += left · rightᵀ. Either operand may be stored transposed in shared memory.
#pragma once
#include "fields/mlp/blocks.cuh"

// The fragment of the four 8x8 matrices that start at quarter_at(0) to quarter_at(3).
template <bool TRANSPOSED, class T = Operand, class QuarterAt>
DEVICE FragmentOf<T> load_quarters(const QuarterAt& quarter_at) {
    FragmentOf<T> fragment;
    if constexpr (is_half<T>) {
        load_matrices<TRANSPOSED>(fragment.quarters, quarter_at(lane_id() / 8) + lane_id() % 8 * 8);
    } else {
        const int row = row_in_block(0), column = column_in_block(0);
        const int first = place_in_quarter<T>(column, row), second = place_in_quarter<T>(column + 1, row);
        #pragma unroll
        for (int i = 0; i < QUARTERS; ++i) {
            const T* values = quarter_at(i);
            if (TRANSPOSED) fragment.quarters[i] = {{values[first], values[second]}};
            else fragment.quarters[i] = load<Pair<T>>(values + own_place<T>());
        }
    }
    return fragment;
}

template <bool TRANSPOSED, bool ACROSS_FIRST>
DEVICE Fragment load_operand(const Block& block) {
    return load_quarters<TRANSPOSED>([&](int i) {
        return block.values[TRANSPOSED == ACROSS_FIRST ? i : i % 2 * 2 + i / 2];
    });
}

template <bool TRANSPOSED>
DEVICE Fragment load_left(const Block& block) { return load_operand<TRANSPOSED, false>(block); }

// `right` has its quarters across first, because mma takes the two of eight rows from consecutive registers.
DEVICE void multiply(Sums& sums, const Fragment& left, const Fragment& right) {
    mma(sums.halves[0], left.quarters, right.quarters[0], right.quarters[1]);
    mma(sums.halves[1], left.quarters, right.quarters[2], right.quarters[3]);
}

// Adds left[k][m] times the block right(k, n), which is stored transposed, to sums(m, n). Warpgroups need all four
// warps to share the right-hand blocks, and those to lie in a row.
template <bool WARPGROUPS, int N, int K, int M, class SumsAt, class RightAt>
DEVICE void multiply_blocks(const SumsAt& sums, const Fragment (&left)[K][M], const RightAt& right) {
    if constexpr (WARPGROUPS) {
        constexpr int GROUPS = N / 4;
        const auto sum = [&](int i) -> Real& { return sums(i / (8 * N), i / 8 % N).halves[i / 4 % 2][i % 4]; };
        float flat[M * GROUPS][32];
        #pragma unroll
        for (int i = 0; i < M * N * 8; ++i) flat[i / 32][i % 32] = sum(i);
        run_warpgroup_products(flat, [&] {
            #pragma unroll
            for (int i = 0; i < K * M * GROUPS; ++i) {
                const int k = i / (M * GROUPS), m = i / GROUPS % M, group = i % GROUPS;
                const Operand *first = right(0, 0).values[0], *own = right(k, 4 * group).values[0];
                const SharedOperand<Operand> blocks = {first, 2 * QUARTER_VALUES, QUARTER_VALUES, int(own - first)};
                warpgroup_mma<true>(flat[m * GROUPS + group], left[k][m].quarters, blocks);
            }
        });
        #pragma unroll
        for (int i = 0; i < M * N * 8; ++i) sum(i) = flat[i / 32][i % 32];
    } else {
        #pragma unroll
        for (int i = 0; i < K * N; ++i) {
            const Fragment loaded = load_operand<true, true>(right(i / N, i % N));
            #pragma unroll
            for (int m = 0; m < M; ++m) multiply(sums(m, i % N), left[i / N][m], loaded);
        }
    }
}
