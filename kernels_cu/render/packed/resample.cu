// Draws evenly spaced quantiles of a piecewise linear distribution on each ray, and puts edges halfway between them.
#include "render/packed/spans.cuh"

struct Arguments {
    const float *t, *cdf;
    const float* shifts;  // Of each ray's quantiles, from 0 to 1. Null means a half.
    Spans given, drawn, edge_spans;
    int64 rays;
    float *centres, *edges;
};

KERNEL(resample, Arguments, 1) {
    const int64 ray = ray_of_warp();
    if (ray >= args.rays) return;
    const Span given = args.given.of(ray), drawn = args.drawn.of(ray);
    const int64 first = given.start, last = first + given.count - 1, edge = args.edge_spans.of(ray).start;
    const float shift = args.shifts ? args.shifts[ray] : 0.5f;
    const float near = given.count ? args.t[first] : 0, far = given.count ? args.t[last] : 0;
    const auto quantile = [&](int64 rank) {
        if (!given.count) return 0.0f;
        const float share = fma(rank + shift, (args.cdf[last] - args.cdf[first]) / drawn.count, args.cdf[first]);
        const Bracket rows(args.cdf, given, share);
        const float rise = args.cdf[rows.above] - args.cdf[rows.below];
        const float part = rise < 1e-10f ? 0.5f : (share - args.cdf[rows.below]) / rise;
        return fma(part, args.t[rows.above] - args.t[rows.below], args.t[rows.below]);
    };
    for (int64 rank = lane_id(); rank < drawn.count; rank += WARP_SIZE) {
        const float t = quantile(rank);
        // The first and the last interval reach as far outward as inward. A lone one covers the ray.
        const bool is_alone = drawn.count == 1;
        const float gap = is_alone ? 0 : t - quantile(rank ? rank - 1 : 1);
        args.centres[drawn.start + rank] = t;
        args.edges[edge + rank] = is_alone ? near : rank ? t - gap / 2 : fmaxf(t + gap / 2, near);
        if (rank == drawn.count - 1) args.edges[edge + rank + 1] = is_alone ? far : fminf(t + gap / 2, far);
    }
}
