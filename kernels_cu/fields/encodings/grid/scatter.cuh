// From the gradient of one level's features to the shares of its entries.
#pragma once
#include "fields/encodings/grid/cell.cuh"

constexpr int SECTOR_BYTES = 32;  // L2 carries out the atomics of one instruction a sector at a time.

template <class Array> constexpr int count_of = 0;
template <class T, int N> constexpr int count_of<const T (&)[N]> = N;

// Whether this row's key differs from that of the row before it in the warp.
template <int N>
DEVICE bool starts_run(const uint32 (&key)[N]) {
    bool starts = lane_id() < LANES;
    #pragma unroll
    for (int i = 0; i < N; ++i) starts |= key[i] != shuffle(key[i], lane_id() - LANES);
    return starts;
}

// Consecutive rows of a warp often have shares for the same entry, as samples along a ray do. They sum those with
// shuffles, which cost far less than the atomics that they save. Each of K corners has runs of its own.
template <int K>
struct Runs {
    uint32 followers[K];  // A bit for each lane that starts no run.

    template <class Starts>
    DEVICE explicit Runs(const Starts& starts) {
        #pragma unroll
        for (int k = 0; k < K; ++k) followers[k] = ballot(!starts(k));
    }

    DEVICE bool leads(int k) const { return !(followers[k] >> lane_id() & 1); }

    // Leaves each run's sum with its leader.
    template <int M, int N>
    DEVICE void sum(Real (&values)[M][N]) const {
        uint32 joined[K], any = 0;  // A bit says that the row `lanes` further on is in the same run.
        #pragma unroll
        for (int k = 0; k < K; ++k) any |= joined[k] = followers[k] >> LANES;
        for (int lanes = LANES; any; lanes *= 2) {
            #pragma unroll
            for (int i = 0; i < M * N; ++i) {
                const Real later = shuffle(values[i / N][i % N], lane_id() + lanes);
                if (joined[i / N % K] >> lane_id() & 1) values[i / N][i % N] += later;
            }
            any = 0;
            #pragma unroll
            for (int k = 0; k < K; ++k) any |= joined[k] &= joined[k] >> lanes;
        }
    }
};

// Calls visit(part, corners, shares) with what some corners get of N features' gradients, in the whole warp.
template <bool BY_VERTEX, class Settings, int N, class Visit>
DEVICE void for_shares(const Cell<Settings>& cell, const Number (&g)[N], bool in_batch, const Visit& visit) {
    static_assert((N & N - 1) == 0, "groups must divide the corners");
    constexpr int MOST_SHARES = 16;  // Enough shuffles at a time to hide their latency.
    cell.template for_groups_of_corners<larger(MOST_SHARES / N, 1), BY_VERTEX>([&](const auto& corners) {
        constexpr int M = count_of<decltype(corners)>;
        static_for<PARTS>([&](auto part) {
            if constexpr (has_part(WANTED_DPARAMS, decltype(part)::VALUE)) {
                Real shares[M][N];
                #pragma unroll
                for (int i = 0; i < M; ++i) {
                    const Number weight = cell.weight(corners[i]);
                    #pragma unroll (unroll_up_to(40, N))
                    for (int f = 0; f < N; ++f) shares[i][f] = in_batch ? (weight * g[f])[part] : 0;
                }
                visit(part, corners, shares);
            }
        });
    });
}

// Each of ROWS neighbouring rows has ROWS pieces. Afterwards row i has every row's piece i.
template <int ROWS, int PIECE>
DEVICE void transpose_across_rows(Real (&pieces)[ROWS][PIECE]) {
    #pragma unroll
    for (int bit = 1; bit < ROWS; bit *= 2) {
        const bool is_upper = lane_id() & bit * LANES;
        #pragma unroll
        for (int i = 0; i < ROWS * PIECE; ++i) {
            if (i / PIECE & bit) continue;
            Real &lower = pieces[i / PIECE][i % PIECE], &upper = pieces[i / PIECE | bit][i % PIECE];
            const Real received = shuffle_xor(is_upper ? lower : upper, bit * LANES);
            lower = is_upper ? received : lower;
            upper = is_upper ? upper : received;
        }
    }
}

// Adds N shares to an entry of the table at `offset`. Where one atomic cannot carry all that lie in a sector, rows
// trade pieces, so that each instruction still covers whole entries. The whole warp must call it.
template <int ALIGNMENT, int N, class Target>
DEVICE void add_entry(Target& target, int part, int64 offset, uint32 entry, const Real (&shares)[N], bool has_any) {
    constexpr int PIECE = smaller(ALIGNMENT, Target::WIDEST);
    constexpr int ROWS = smaller(N, SECTOR_BYTES / Target::VALUE_BYTES) / PIECE;
    constexpr uint32 NONE = ~0u;
    const int place = lane_id() / LANES % ROWS;
    #pragma unroll
    for (int first = 0; first < N; first += ROWS * PIECE) {
        Real pieces[ROWS][PIECE];
        #pragma unroll
        for (int i = 0; i < ROWS * PIECE; ++i) pieces[i / PIECE][i % PIECE] = shares[first + i];
        transpose_across_rows(pieces);
        #pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            const uint32 theirs = ROWS > 1 ? shuffle(has_any ? entry : NONE, lane_id() + (row - place) * LANES) : entry;
            if (ROWS > 1 ? theirs == NONE : !has_any) continue;
            target.template add<PIECE>(part, offset + first + place * PIECE + int64(theirs) * N, pieces[row]);
        }
    }
}

// Adds a cell's shares to its table in global memory. The whole warp must call it.
template <class Settings, int N, class Target>
DEVICE void scatter(const Cell<Settings>& cell, const Number (&g)[N], bool in_batch, Target& target) {
    for_shares<true>(cell, g, in_batch, [&](int part, const auto& corners, auto& shares) {
        constexpr int M = count_of<decltype(corners)>;
        if constexpr (Target::SUMS) {
            const Runs<M> runs([&](int i) { return starts_run<1>({corners[i].entry}); });
            runs.sum(shares);
            #pragma unroll
            for (int i = 0; i < M; ++i) {
                const bool has_any = runs.leads(i) && threadIdx.x % LANES < Cell<Settings>::SIDES;
                add_entry<Settings::ALIGNMENT>(target, part, cell.level.offset, corners[i].entry, shares[i], has_any);
            }
        } else {
            #pragma unroll
            for (int i = 0; i < M; ++i) target.template add<1>(part, 0, shares[i]);
        }
    });
}
