// Writes each ray's index into its rows.
#include "render/packed/spans.cuh"

struct Arguments {
    Spans spans;
    int64 rays;
    int64* ray_indices;
};

KERNEL(unpack_rays, Arguments, 1) {
    const int64 ray = ray_of_warp();
    if (ray >= args.rays) return;
    const Span span = args.spans.of(ray);
    for (int64 rank = lane_id(); rank < span.count; rank += WARP_SIZE) args.ray_indices[span.start + rank] = ray;
}
