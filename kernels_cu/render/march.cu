// Steps along rays, and keeps the steps that fall in occupied cells. The first launch counts each ray's samples, and
// the second writes them. Both are one kernel, so that they round alike and find the same samples.
//
// Each lane sets up one ray, and skips the empty space at its ends. Teams of lanes then take the rays that are left,
// and test TEAM steps at a time, since a step's distance follows from its number. A team is a whole warp, unless a ray
// needs only a few samples.
//
// Generated: TEAM.
#include "generated.cuh"
#include "render/steps.cuh"

constexpr float MOST_STEPS = 0x1p22f;  // From the origin. Beyond that, float32 cannot tell steps apart.

// An array with a value for each ray, or with one for all; or else a number.
struct PerRay {
    const float* values;
    int64 stride;
    double number;

    DEVICE float get(int64 ray) const { return values ? values[ray * stride] : float(number); }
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

DEVICE void begin_counting(const Arguments& args, int64 index, Ray& ray) {
    const GridLine line(args.grid, ray);
    ray.first = skip_empty_bricks<1>(args.grid, line, ray.steps, ray.first, ray.end);
    if (TEAM == WARP_SIZE && ray.has_steps()) {  // A ray with few samples seldom gets to its end.
        ray.end = skip_empty_bricks<-1>(args.grid, line, ray.steps, ray.end - 1, ray.first) + 1;
    }
    if (!ray.has_steps()) args.wanted[index] = smaller(ray.most, 0);
}

// The second launch walks only from a ray's first sample to its last.
DEVICE void begin_writing(const Arguments& args, int64 index, Ray& ray) {
    const int wanted = args.wanted[index], count = args.packing.counts[index];
    #pragma unroll
    for (int axis = 0; axis < 3; ++axis) args.unit_directions[index][axis] = ray.direction[axis];
    if (wanted > 0) ray.first = args.first_hits[index];
    const float rest = wanted > count ? ray.steps.distance(ray.first - 0.5f) : infinity();
    if (count < args.most_samples) args.rest[index] = rest;  // Otherwise the lane of its last sample writes that.
    ray.most = count;
}

DEVICE void write_sample(const Arguments& args, int64 index, const Ray& ray, int rank, int number, float t) {
    Vector3 position;
    #pragma unroll
    for (int axis = 0; axis < 3; ++axis) position[axis] = fma(t, ray.direction[axis], ray.origin[axis]);
    args.samples.put(args.packing.starts[index] + rank, position, t, ray.steps.length(t), index);
    if (rank + 1 == args.most_samples) args.rest[index] = ray.steps.distance(number + 0.5f);
}

DEVICE int team_lane() { return lane_id() % TEAM; }

// A bit for each lane of this team. The whole warp calls it.
DEVICE uint32 team_votes(bool vote) { return ballot(vote) >> (lane_id() - team_lane()) & ~0u >> (WARP_SIZE - TEAM); }

// The whole warp calls it. It calls visit(rank, step number, t) in the lane of each sample, and returns their number.
template <class Visit>
DEVICE int walk(const Cascades& grid, const Ray& ray, const Visit& visit) {
    const GridLine line(grid, ray);
    int found = 0, number = ray.first + team_lane();
    const auto goes_on = [&] { return number < ray.end && found < ray.most; };
    for (; ballot(goes_on()); number += TEAM) {
        const float t = ray.steps.distance(number);
        Vector3 point;
        line.point_at(t, point);
        const bool is_hit = goes_on() && grid.is_occupied(point);
        const uint32 hits = team_votes(is_hit);
        if (!hits) continue;
        const int rank = found + count_ones(hits & (1u << team_lane()) - 1);
        if (is_hit && rank < ray.most) visit(rank, number, t);
        found += count_ones(hits);
    }
    return smaller(found, ray.most);
}

// Long rays are dealt out among the warps, since only the first few may be active. Short ones stay with their
// neighbours, which skip the same bricks and write next to them.
DEVICE int64 ray_of_lane(int lane) {
    const int64 warp = global_thread_id() / WARP_SIZE;
    return TEAM == WARP_SIZE ? warp + lane * (global_thread_count() / WARP_SIZE) : warp * WARP_SIZE + lane;
}

KERNEL(march, Arguments, 4) {
    Ray own{{}, {}, {0, float(args.growth), 0}, 0, 0, 0};
    if (const int64 index = ray_of_lane(lane_id()); index < args.packing.rays) {
        own = set_up(args, index);
        if (args.writes) begin_writing(args, index, own);
        else begin_counting(args, index, own);
    }
    for (uint32 waiting = team_votes(own.has_steps()); ballot(waiting); waiting &= waiting - 1) {
        const int lane = lane_id() - team_lane() + count_trailing_zeros(waiting) % TEAM;
        const int64 index = ray_of_lane(lane);
        Ray ray = own.of_lane(lane);
        if (!waiting) ray.most = 0;
        const int found = walk(args.grid, ray, [&](int rank, int number, float t) {
            if (args.writes) write_sample(args, index, ray, rank, number, t);
            else if (rank == 0) args.first_hits[index] = number;
        });
        if (waiting && !args.writes && team_lane() == 0) args.wanted[index] = found;
    }
    if (args.writes) args.samples.clear_unused(args.packing);
}
