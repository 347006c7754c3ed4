// Copies each ray's samples up to where its light is used up. The first launch counts them, and the second copies.
#include "generated.cuh"
#include "render/along_ray.cuh"

struct Arguments {
    const Real* x;
    double stop;
    SampleRows given;
    Packing given_packing;
    const bool* given_complete;
    int* wanted;
    Packing packing;
    SampleRows samples;
    int64 writes;
};

DEVICE void count_visible(const Arguments& args) {
    const RaySpan span(args.given_packing);
    Recurrence light{Number::constant(1)};
    int visible = span.count;  // The rank of the first sample in the dark.
    for (int rank = ray_lane(); ballot(rank < visible); rank += RAY_LANES) {
        const int64 row = span.start + rank;
        const Absorption sample =
            rank < visible ? Absorption::of(Number::constant(args.x[row]), args.given.step[row]) : Absorption{};
        const bool is_dark = light.advance<false>(sample.passed)[0] < Real(args.stop);
        const uint32 dark = ballot(is_dark) >> (lane_id() - ray_lane()) & (1 << RAY_LANES) - 1;
        if (dark) visible = smaller(visible, rank - ray_lane() + count_trailing_zeros(dark));
    }
    if (span.writes()) args.wanted[span.ray] = args.given_complete[span.ray] ? visible : LEFT_OUT;
}

DEVICE void copy_visible(const Arguments& args) {
    const RaySpan from(args.given_packing), to(args.packing);
    #pragma unroll 4
    for (int rank = ray_lane(); rank < to.count; rank += RAY_LANES) {
        const int64 row = from.start + rank;
        args.samples.put(to.start + rank, args.given.positions[row], args.given.t[row], args.given.step[row], to.ray);
    }
    args.samples.clear_unused(args.packing);
}

KERNEL(visible, Arguments, 1) {
    if (args.writes) copy_visible(args);
    else count_visible(args);
}
