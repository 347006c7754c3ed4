// Mip-NeRF 360's distortion loss, wᵀKw for each ray, where K has |t_i - t_j| off its diagonal and step_i / 3 on it.
// The samples are sorted, so a row of Kw takes only the sums of w and of w·t before and after its sample.
//
// Generated: the parts that each number of `Arguments` has, under its name in capitals.
#include "generated.cuh"
#include "render/along_ray.cuh"

struct Arguments {
    Numbers<WEIGHTS> weights;
    Numbers<G_LOSS> g_loss;
    Numbers<LOSS> loss;
    Numbers<DWEIGHTS> dweights;
    const float *t, *step;
    Packing packing;
};

KERNEL(distortion, Arguments, 1) {
    const RaySpan span(args.packing);
    // From the ray's first sample, so that the differences of the sums keep their digits. A measure such as
    // disparity falls along the ray.
    const auto distance = [&](int64 row) { return fabs(Real(args.t[row]) - Real(args.t[span.start])); };
    Number mass = {}, moment = {}, loss = {};
    span.for_each_row([&](int64 row, bool has_row) {
        if (has_row) mass += args.weights.get(row), moment += args.weights.get(row) * distance(row);
    });
    mass = sum_parts_across<RAY_LANES>(mass);
    moment = sum_parts_across<RAY_LANES>(moment);

    Recurrence mass_before{}, moment_before{};
    span.for_each_row([&](int64 row, bool has_row) {
        const Number weight = has_row ? args.weights.get(row) : Number{}, one = Number::constant(1);
        const Real t = has_row ? distance(row) : 0;
        const Number mass_excess = mass_before.advance(one, weight) * Real(2) - mass;
        const Number moment_excess = moment_before.advance(one, weight * t) * Real(2) - moment;
        if (!has_row) return;
        const Number spread = mass_excess * t - moment_excess + weight * (Real(args.step[row]) / 3);
        loss += weight * spread;
        args.dweights.put(row, args.g_loss.get(span.ray) * spread * Real(2));
    });
    loss = sum_parts_across<RAY_LANES>(loss);
    if (span.writes()) args.loss.put(span.ray, loss);
    args.packing.for_each_unused_row([&](int64 row) { args.dweights.put(row, {}); });
}
