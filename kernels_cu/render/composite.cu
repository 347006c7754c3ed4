// Volume rendering, and its backward pass. A sample's weight is its alpha times the transmittance before it.
//
// Generated: CHANNELS, and the parts that each number of `Arguments` has, under its name in capitals.
#include "generated.cuh"
#include "render/along_ray.cuh"

constexpr bool IS_BACKWARD = DX || DVALUES;

struct Arguments {
    Numbers<X> x;  // Densities or alphas.
    Numbers<VALUES> values;
    Numbers<G_BLEND> g_blend;
    Numbers<G_OPACITY> g_opacity;
    Numbers<G_DEPTH> g_depth;
    Numbers<G_WEIGHTS> g_weights;
    Numbers<BLEND> blend;
    Numbers<OPACITY> opacity;
    Numbers<DEPTH> depth;
    Numbers<WEIGHTS> weights;
    Numbers<DX> dx;
    Numbers<DVALUES> dvalues;
    const float *t, *step;
    Packing packing;
    Numbers<IS_BACKWARD ? ALL_PARTS : 0> scratch;  // Each sample's transmittance.
    double stop;
};

struct Compositor {
    const Arguments& args;
    const RaySpan span{args.packing};

    DEVICE Absorption absorption(int64 row, bool has_row) const {
        return has_row ? Absorption::of(args.x.get(row), args.step[row]) : Absorption{};
    }

    DEVICE bool is_lit(const Number& transmittance) const { return !(transmittance[0] < Real(args.stop)); }

    DEVICE void forward() const {
        Recurrence light{Number::constant(1)};
        Number blend[larger(CHANNELS, 1)] = {}, opacity = {}, depth = {};
        span.for_each_row([&](int64 row, bool has_row) {
            const Absorption sample = absorption(row, has_row);
            const Number transmittance = light.advance<false>(sample.passed);
            if (!has_row) return;
            const Number weight = select(is_lit(transmittance), transmittance * sample.alpha, Number{});
            args.scratch.put(row, transmittance);
            args.weights.put(row, weight);
            if (!is_lit(transmittance)) return;
            for (int c = 0; BLEND && c < CHANNELS; ++c) blend[c] += weight * args.values.get(row * CHANNELS + c);
            opacity += weight;
            depth += weight * Real(args.t[row]);
        });
        for (int c = 0; c < CHANNELS; ++c) put_sum(args.blend, span.ray * CHANNELS + c, blend[c]);
        put_sum(args.opacity, span.ray, opacity);
        put_sum(args.depth, span.ray, depth);
    }

    template <uint32 WANTED>
    DEVICE void put_sum(const Numbers<WANTED>& sums, int64 index, const Number& share) const {
        if (!WANTED) return;
        const Number sum = sum_parts_across<RAY_LANES>(share);
        if (span.writes()) sums.put(index, sum);
    }

    DEVICE Number weight_gradient(int64 row) const {
        Number g = args.g_weights.get(row) + args.g_opacity.get(span.ray);
        if (G_DEPTH) g += args.g_depth.get(span.ray) * Real(args.t[row]);
        for (int c = 0; G_BLEND && c < CHANNELS; ++c) {
            g += args.g_blend.get(span.ray * CHANNELS + c) * args.values.get(row * CHANNELS + c);
        }
        return g;
    }

    // `behind` is what the later samples would add to the loss if all the light reached them.
    DEVICE void backward() const {
        Recurrence behind{};
        span.for_each_row<true>([&](int64 row, bool has_row) {
            const Number stored = has_row ? args.scratch.get(row) : Number{};
            const bool counts = has_row && is_lit(stored);
            const Number transmittance = select(counts, stored, Number{}), g = counts ? weight_gradient(row) : Number{};
            const Absorption sample = absorption(row, counts);
            const Number dalpha = transmittance * (g - behind.advance(sample.passed, g * sample.alpha));
            if (!has_row) return;
            args.dx.put(row, FROM_DENSITY ? dalpha * sample.passed * Real(args.step[row]) : dalpha);
            for (int c = 0; DVALUES && c < CHANNELS; ++c) {
                const Number g_blend = args.g_blend.get(span.ray * CHANNELS + c);
                args.dvalues.put(row * CHANNELS + c, transmittance * sample.alpha * g_blend);
            }
        });
    }

    DEVICE void clear_unused() const {
        args.packing.for_each_unused_row([&](int64 row) {
            args.weights.put(row, {});
            args.dx.put(row, {});
            for (int c = 0; c < CHANNELS; ++c) args.dvalues.put(row * CHANNELS + c, {});
        });
    }
};

KERNEL(composite, Arguments, 1) {
    const Compositor compositor{args};
    compositor.forward();
    if (IS_BACKWARD) {
        sync_block();  // Going backward, a lane reads the transmittances that others wrote.
        compositor.backward();
    }
    compositor.clear_unused();
}
