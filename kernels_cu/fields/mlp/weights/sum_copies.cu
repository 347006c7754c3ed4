// Adds a deterministic gradient's copies into the first, in a fixed order. A block owns 32 values; its warps take the
// copies in turn.
#include "generated.cuh"
#include "common.cuh"

struct Arguments {
    Real* values;
    int64 size, copies;
};

KERNEL(sum_copies, Arguments, 1) {
    auto& by_warp = shared_memory<Real[WARPS][WARP_SIZE]>();
    const int64 index = int64(blockIdx.x) * WARP_SIZE + lane_id();
    Real sum = 0;
    #pragma unroll 8
    for (int64 copy = warp_id(); copy < args.copies; copy += WARPS) {
        sum += args.values[copy * args.size + smaller(index, args.size - 1)];
    }
    by_warp[warp_id()][lane_id()] = sum;
    sync_block();
    if (warp_id() > 0 || index >= args.size) return;
    for (int warp = 1; warp < WARPS; ++warp) sum += by_warp[warp][lane_id()];
    args.values[index] = sum;
}
