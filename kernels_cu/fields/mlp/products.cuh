// Products of blocks on tensor cores: sums += left · rightᵀ. Either operand may be stored transposed in shared memory.
#pragma once
#include "fields/mlp/blocks.cuh"

template <bool TRANSPOSED, bool ACROSS_FIRST, class T>
DEVICE FragmentOf<T> load_operand(const BlockOf<T>& block) {
    FragmentOf<T> fragment;
    if constexpr (is_half<T>) {
        const int index = lane_id() / 8, quarter = TRANSPOSED == ACROSS_FIRST ? index : index % 2 * 2 + index / 2;
        load_matrices<TRANSPOSED>(fragment.quarters, block.values[quarter][lane_id() % 8]);
    } else {
        #pragma unroll
        for (int index = 0; index < QUARTERS; ++index) {
            const auto& quarter = block.values[TRANSPOSED == ACROSS_FIRST ? index : index % 2 * 2 + index / 2];
            const int row = row_in_block(0), column = column_in_block(0);
            fragment.quarters[index] = TRANSPOSED ? Pair<T>{{quarter[column][row], quarter[column + 1][row]}} : load<Pair<T>>(&quarter[row][column]);
        }
    }
    return fragment;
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
                const SharedOperand<Operand> blocks = {right(k, 4 * group).values[0][0], 2 * QUARTER_VALUES, QUARTER_VALUES};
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
