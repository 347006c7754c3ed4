// Finds each value among the sorted values of its ray.
#include "render/packed/spans.cuh"

struct Arguments {
    const float *sorted, *values;
    Spans sorted_spans, spans;
    int64 rays;
    int64 counts_from_ray;  // Whether the results count from the ray's first row, or from the first of all.
    int64 *below, *above;
};

KERNEL(search, Arguments, 1) {
    const int64 ray = ray_of_warp();
    if (ray >= args.rays) return;
    const Span among = args.sorted_spans.of(ray), span = args.spans.of(ray);
    const int64 offset = args.counts_from_ray ? among.start : 0;
    for (int64 row = span.start + lane_id(); row < span.start + span.count; row += WARP_SIZE) {
        const Bracket bracket(args.sorted, among, args.values[row]);
        args.below[row] = bracket.below - offset;
        args.above[row] = bracket.above - offset;
    }
}
