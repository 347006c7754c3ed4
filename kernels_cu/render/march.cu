// Steps along rays, and keeps the steps that fall in occupied cells. A warp tests 32 steps of a ray at a time, since a
// step's distance follows from its number. The first launch counts each ray's samples, and the second writes them.
// Both are one kernel, so that they round alike and find the same samples.
#include "render/samples.cuh"

// Lanes set up one ray each, so a warp is done quickly with rays that miss. More would leave too few warps.
constexpr int WARP_RAYS = 8;
constexpr float MOST_STEPS = 0x1p22f;  // From the origin. Beyond that, float32 cannot tell steps apart.
constexpr float LOG2_E = 1.4426950409f;

DEVICE float infinity() { return bit_cast<float>(0x7f800000); }

// An array with a value for each ray, or with one for all; or else a number.
struct PerRay {
    const float* values;
    int64 stride;
    double number;

    DEVICE float get(int64 ray) const { return values ? values[ray * stride] : float(number); }
};

// Nested grids. Each covers twice the side of the one before, and a point belongs to the smallest that holds it.
struct Cascades {
    const bool* occupied;
    int64 levels, resolution[3];
    double centre[3], inverse_half_side[3];

    // `point` is from -1 to 1 in the first cascade.
    DEVICE bool is_occupied(const Vector3& point) const {
        const float reach = fmaxf(fmaxf(fabs(point[0]), fabs(point[1])), fabs(point[2]));
        const int level = smaller(larger((bit_cast<int>(reach) >> 23) - 126, 0), int(levels) - 1);
        const float half_scale = bit_cast<float>((126 - level) << 23);
        int cell = level;
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            const int side = resolution[axis], index = floor_to_int(fma(point[axis], half_scale, 0.5f) * side);
            cell = cell * side + smaller(larger(index, 0), side - 1);
        }
        return occupied[cell];
    }
};

// A step at distance t is max(least, growth * t) long.
struct Steps {
    float least, growth, jitter;

    DEVICE float distance(float number) const {
        const float place = number + jitter, bend = place * growth - 1;
        return bend <= 0 ? place * least : least / growth * approximate_exp2(bend * LOG2_E);
    }

    DEVICE float length(float t) const { return fmaxf(least, growth * t); }

    DEVICE float first_number_from(float t) const {
        const float ratio = growth * t / least;
        return ceil((ratio <= 1 ? t / least : (1 + approximate_log2(ratio) / LOG2_E) / growth) - jitter);
    }
};

struct Arguments {
    const Vector3 *origins, *directions;
    const bool* active;  // May be null.
    PerRay step_size, near, far, jitter;
    double growth;
    int64 most_samples;
    Cascades grid;
    int *wanted, *first_hits;
    Packing packing;
    SampleRows samples;
    Vector3* unit_directions;
    float* rest;
    int64 writes;
};

struct Ray {
    Vector3 origin, direction;
    Steps steps;
    int first, end;  // The numbers of its steps inside the grid.
    int most;        // Of its samples, or LEFT_OUT.

    DEVICE Ray of_lane(int lane) const {
        return {{shuffle(origin[0], lane), shuffle(origin[1], lane), shuffle(origin[2], lane)},
                {shuffle(direction[0], lane), shuffle(direction[1], lane), shuffle(direction[2], lane)},
                {shuffle(steps.least, lane), steps.growth, shuffle(steps.jitter, lane)},
                shuffle(first, lane), shuffle(end, lane), shuffle(most, lane)};
    }
};

// A ray in the coordinates of the first cascade.
struct GridLine {
    Vector3 origin, direction;

    DEVICE GridLine(const Cascades& grid, const Ray& ray) {
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            origin[axis] = (ray.origin[axis] - float(grid.centre[axis])) * float(grid.inverse_half_side[axis]);
            direction[axis] = ray.direction[axis] * float(grid.inverse_half_side[axis]);
        }
    }

    // Narrows a range of distances to where the line is within `reach` of the centre on every axis.
    DEVICE void clip(float reach, float& near, float& far) const {
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            if (direction[axis] == 0) {
                if (fabs(origin[axis]) > reach) far = 0;
                continue;
            }
            const float a = (-reach - origin[axis]) / direction[axis], b = (reach - origin[axis]) / direction[axis];
            near = fmaxf(near, fminf(a, b));
            far = fminf(far, fmaxf(a, b));
        }
    }
};

DEVICE bool is_finite(float value) { return fabs(value) < infinity(); }

DEVICE Ray set_up(const Arguments& args, int64 index) {
    const Vector3 &o = args.origins[index], &d = args.directions[index];
    const Steps steps{args.step_size.get(index), float(args.growth), args.jitter.get(index)};
    const float length = sqrt(d[0] * d[0] + d[1] * d[1] + d[2] * d[2]);
    float near = args.near.get(index), far = args.far.get(index);
    const bool is_sound = is_finite(o[0] + o[1] + o[2] + length + steps.least) && length > 0 && steps.least > 0;
    if (!is_sound || near != near || far != far) return {{}, {}, steps, 0, 0, LEFT_OUT};
    Ray ray{{o[0], o[1], o[2]}, {d[0] / length, d[1] / length, d[2] / length}, steps, 0, 0, LEFT_OUT};
    if (args.active && !args.active[index]) return ray;
    near = fmaxf(near, 0);
    GridLine(args.grid, ray).clip(1 << args.grid.levels - 1, near, far);
    if (near < far) {
        const float end = steps.first_number_from(far);
        if (!(end <= MOST_STEPS)) return ray;
        ray.first = steps.first_number_from(near);
        ray.end = end;
    }
    ray.most = args.most_samples;
    return ray;
}

// The whole warp calls it. It calls visit(rank, step number, t) in the lane of each sample, and returns their number.
template <class Visit>
DEVICE int walk(const Cascades& grid, const Ray& ray, const Visit& visit) {
    const GridLine line(grid, ray);
    int found = 0;
    for (int number = ray.first + lane_id(); number - lane_id() < ray.end && found < ray.most; number += WARP_SIZE) {
        const float t = ray.steps.distance(number);
        Vector3 point;
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) point[axis] = fma(t, line.direction[axis], line.origin[axis]);
        const bool is_hit = number < ray.end && grid.is_occupied(point);
        const uint32 hits = ballot(is_hit);
        const int rank = found + count_ones(hits & (1u << lane_id()) - 1);
        if (is_hit && rank < ray.most) visit(rank, number, t);
        found += count_ones(hits);
    }
    return smaller(found, ray.most);
}

// The second launch walks only from a ray's first sample to its last.
DEVICE void begin_writing(const Arguments& args, int64 index, Ray& ray) {
    const int wanted = args.wanted[index], count = args.packing.counts[index];
    #pragma unroll
    for (int axis = 0; axis < 3; ++axis) args.unit_directions[index][axis] = ray.direction[axis];
    if (count < args.most_samples) args.rest[index] = wanted > count ? args.near.get(index) : infinity();
    ray.most = count;
    if (count) ray.first = args.first_hits[index];
}

DEVICE void write_sample(const Arguments& args, int64 index, const Ray& ray, int rank, int number, float t) {
    Vector3 position;
    #pragma unroll
    for (int axis = 0; axis < 3; ++axis) position[axis] = fma(t, ray.direction[axis], ray.origin[axis]);
    args.samples.put(args.packing.starts[index] + rank, position, t, ray.steps.length(t), index);
    if (rank + 1 == args.most_samples) args.rest[index] = ray.steps.distance(number + 0.5f);
}

KERNEL(march, Arguments, 1) {
    // A warp's rays are far apart, so that the work is spread out even if only the first rays are active.
    const auto index_of = [](int lane) { return (global_thread_id() + lane * global_thread_count()) / WARP_SIZE; };
    Ray own{{}, {}, {0, float(args.growth), 0}, 0, 0, 0};
    if (const int64 index = index_of(lane_id()); lane_id() < WARP_RAYS && index < args.packing.rays) {
        own = set_up(args, index);
        if (args.writes) begin_writing(args, index, own);
        else if (own.first >= own.end) args.wanted[index] = smaller(own.most, 0);
    }
    for (uint32 lanes = ballot(own.most > 0 && own.first < own.end); lanes; lanes &= lanes - 1) {
        const int lane = count_trailing_zeros(lanes);
        const int64 index = index_of(lane);
        const Ray ray = own.of_lane(lane);
        const int found = walk(args.grid, ray, [&](int rank, int number, float t) {
            if (args.writes) write_sample(args, index, ray, rank, number, t);
            else if (rank == 0) args.first_hits[index] = number;
        });
        if (!args.writes && lane_id() == 0) args.wanted[index] = found;
    }
    if (args.writes) args.samples.clear_unused(args.packing);
}
