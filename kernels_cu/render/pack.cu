// From the samples that each ray wants to its place in the buffer. Rays get their places in order until one does not
// fit, so which rays are kept does not depend on timing. A block has a ray for each thread. The first launch sums each
// block's rays, and the second adds up the blocks before its own.
#include "render/samples.cuh"

struct Arguments {
    const int* wanted;
    int64* block_sums;
    Packing packing;
    bool* complete;
    float* load;
    const float* earlier_load;  // Of the buffer that these samples come from, or null.
    int64 has_block_sums;
};

struct Shared { int64 warp_sums[WARPS]; };
static_assert(sizeof(Shared) <= SHARED_BYTES && WARPS <= WARP_SIZE);

// The sum over this thread and those before it in the block, and that over the whole block.
struct Scan { int64 so_far, all; };

DEVICE Scan scan_block(int64 value) {
    Shared& shared = shared_memory<Shared>();
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        const int64 before = shuffle(value, larger(lane_id() - distance, 0));
        if (lane_id() >= distance) value += before;
    }
    sync_block();  // An earlier scan has been read.
    if (lane_id() == WARP_SIZE - 1) shared.warp_sums[warp_id()] = value;
    sync_block();
    const int64 warp_sum = lane_id() < WARPS ? shared.warp_sums[lane_id()] : 0;
    return {value + sum_across(lane_id() < warp_id() ? warp_sum : 0), sum_across(warp_sum)};
}

DEVICE int64 sum_of_earlier_blocks(const int64* block_sums) {
    int64 share = 0;
    for (int block = threadIdx.x; block < blockIdx.x; block += THREADS) share += block_sums[block];
    return scan_block(share).all;
}

KERNEL(pack, Arguments, 1) {
    const Packing& packing = args.packing;
    const int64 ray = global_thread_id();
    const int wanted = ray < packing.rays ? args.wanted[ray] : LEFT_OUT, size = larger(wanted, 0);
    const Scan scan = scan_block(size);
    if (!args.has_block_sums) {
        if (threadIdx.x == 0) args.block_sums[blockIdx.x] = scan.all;
        return;
    }
    const int64 end = sum_of_earlier_blocks(args.block_sums) + scan.so_far, start = end - size;
    const bool fits = end <= packing.capacity;
    if (ray < packing.rays) {
        packing.starts[ray] = fits ? start : 0;
        packing.counts[ray] = fits ? size : 0;
        args.complete[ray] = fits && wanted != LEFT_OUT;
    }
    if (!fits && start <= packing.capacity) *packing.count = start;
    if (ray == global_thread_count() - 1) {
        if (fits) *packing.count = end;
        *args.load = fmaxf(double(end) / packing.capacity, args.earlier_load ? *args.earlier_load : 0);
    }
}
