// Sums and products along a ray, over any number type. Their order is fixed, so they give the same bits on every run.
//
// Generated: FROM_DENSITY.
#pragma once
#include "fields/numbers.cuh"
#include "render/samples.cuh"

// A trained scene leaves about ten samples on a ray. With a whole warp most lanes would idle, and with one thread the
// longest ray would keep the device waiting.
constexpr int RAY_LANES = 8;

// A contiguous array for each part in the set. The other parts load as zero, and are not stored.
template <uint32 PRESENT>
struct Numbers {
    Parts<Real*> parts;

    DEVICE Number get(int64 index) const {
        return Number::from_parts([&](int i) { return has_part(PRESENT, i) ? parts[i][index] : Real(0); });
    }

    DEVICE void put(int64 index, const Number& value) const {
        #pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            if (has_part(PRESENT, i)) parts[i][index] = value[i];
        }
    }
};

DEVICE int ray_lane() { return threadIdx.x % RAY_LANES; }

DEVICE Number from_ray_lane(const Number& value, int lane) {
    return Number::from_parts([&](int i) { return shuffle(value[i], lane_id() - ray_lane() + lane); });
}

// The ray that this lane has a share of.
struct RaySpan {
    int64 ray = global_thread_id() / RAY_LANES;
    bool exists;
    int start, count;

    DEVICE explicit RaySpan(const Packing& packing) : exists(ray < packing.rays) {
        const int rows = packing.capacity;  // Whatever a user has written in these arrays, a ray stays in the buffer.
        start = exists ? smaller(larger(packing.starts[ray], 0), rows) : 0;
        count = exists ? smaller(packing.counts[ray], rows - start) : 0;
    }

    DEVICE bool writes() const { return exists && ray_lane() == 0; }

    // Calls visit(row, whether the ray has it) in every lane, until all the warp's rays are done.
    template <bool BACKWARD = false, class Visit>
    DEVICE void for_each_row(const Visit& visit) const {
        for (int rank = ray_lane(); ballot(rank < count); rank += RAY_LANES) {
            visit(int64(start) + (BACKWARD ? count - 1 - rank : rank), rank < count);
        }
    }
};

// A value that each sample in turn replaces with term + factor * value. Nothing is divided by a factor.
struct Recurrence {
    Number value;

    // Returns the value just before this lane's sample.
    template <bool HAS_TERMS = true>
    DEVICE Number advance(Number factor, Number term = {}) {
        #pragma unroll
        for (int distance = 1; distance < RAY_LANES; distance *= 2) {
            const bool combines = ray_lane() >= distance;
            const int source = larger(ray_lane() - distance, 0);
            if (HAS_TERMS) term = select(combines, term + factor * from_ray_lane(term, source), term);
            factor = select(combines, factor * from_ray_lane(factor, source), factor);
        }
        const Number after = term + factor * value;
        const Number before = select(ray_lane() == 0, value, from_ray_lane(after, larger(ray_lane() - 1, 0)));
        value = from_ray_lane(after, RAY_LANES - 1);
        return before;
    }
};

// What a sample does to the light. Both shares are kept, since either may be too small to get from the other.
struct Absorption {
    Number alpha = {}, passed = Number::constant(1);

    // `x` is a density, or else the alpha itself.
    static DEVICE Absorption of(const Number& x, Real step) {
        if (!FROM_DENSITY) return {x, 1 - x};
        const Number exponent = x * -step;
        Real derivatives[ORDER + 1];
        #pragma unroll
        for (int i = 0; i <= ORDER; ++i) derivatives[i] = exp(exponent[0]);
        const Number passed = compose(derivatives, exponent);
        Number alpha = passed * Real(-1);
        alpha[0] = -expm1(exponent[0]);
        return {alpha, passed};
    }
};
