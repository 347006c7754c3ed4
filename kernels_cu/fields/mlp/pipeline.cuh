// Brings blocks from global to shared memory some steps before they are multiplied.
#pragma once
#include "fields/mlp/blocks.cuh"

// Starts to copy COUNT blocks, a warp to each. `index(i)` says which block of `source` that is, or is -1 for zeros.
template <int COUNT, class IndexOf>
DEVICE void copy_blocks(Block* shared, const Block* source, const IndexOf& index_of) {
    #pragma unroll
    for (int first = 0; first < COUNT; first += WARPS) {
        const int i = first + warp_id() % WARPS;
        if (COUNT % WARPS && i >= COUNT) break;
        const int index = index_of(i);
        #pragma unroll
        for (int byte = 0; byte < int(sizeof(Block)); byte += 16 * WARP_SIZE) {
            const int offset = byte + 16 * lane_id();
            copy_async(reinterpret_cast<char*>(shared + i) + offset,
                       reinterpret_cast<const char*>(source + larger(index, 0)) + offset, index >= 0);
        }
    }
}

// Calls fetch(step, stage), and later use(step, stage), for each step. One barrier a step does two things: it shows
// that this step's copies have landed, and that the stage about to be refilled has been used.
template <bool WARPGROUPS, class Stage, int STAGES, class Fetch, class Use>
DEVICE void run_pipeline(Stage (&stages)[STAGES], int steps, const Fetch& fetch, const Use& use) {
    static_assert(STAGES > 1 || !WARPGROUPS);
    const bool uses_first = STAGES > 2 && warpgroup_id();  // One multiplies while the other works out addresses.
    #pragma unroll 1
    for (int step = 1 - STAGES; step < steps; ++step) {
        if (step >= 0) {
            wait_for_copies<larger(STAGES - 2, 0)>();
            if constexpr (WARPGROUPS) publish_to_warpgroups();
            sync_block();
        }
        const int ahead = step + STAGES - 1;
        const auto fetch_ahead = [&] {
            if (ahead < steps) fetch(ahead, stages[ahead % STAGES]);
            commit_copies();
        };
        if (!uses_first) fetch_ahead();
        if (STAGES == 1) {  // The largest number types leave no room for overlap on small cards.
            wait_for_copies<0>();
            sync_block();
        }
        if (step >= 0) use(step, stages[step % STAGES]);
        if (uses_first) fetch_ahead();
    }
    sync_block();
}
