// Cuts rays into steps from their near ends, and keeps the steps whose middles are in occupied cells. The first launch
// counts them, and the second writes them. A warp owns a ray, and tests 32 steps at a time.
//
// Unlike march.cu, it reads its boxes from memory, so the host need not know them, and it can contract space.
//
// Generated: MOST_STEPS, and TOO_MANY, which is the count of a ray that needs more.
#include "generated.cuh"
#include "arrays/functions.cuh"
#include "render/packed/box.cuh"

enum Contraction { NO_CONTRACTION, TANH, SPHERE };

struct Grid {
    const bool* occupied;  // Null if all of space is.
    const Box* boxes;      // A point belongs to the first that holds it.
    int64 levels, resolution[3], contraction;

    DEVICE bool is_bounded() const { return occupied && contraction == NO_CONTRACTION; }

    DEVICE void contract(Vector3& shares) const {
        Vector3 x{shares[0] - 0.5f, shares[1] - 0.5f, shares[2] - 0.5f};
        const float radius = 2 * sqrt(fma(x[0], x[0], fma(x[1], x[1], x[2] * x[2])));
        const float scale = radius > 1 ? (2 - 1 / radius) / radius : 1;
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            shares[axis] = fma(contraction == TANH ? tanh(x[axis]) : x[axis] * scale, 0.5f, 0.5f);
        }
    }

    DEVICE bool is_occupied(const Vector3& point) const {
        if (!occupied) return true;
        for (int level = 0; level < int(levels); ++level) {
            Vector3 shares;
            const bool is_inside = boxes[level].locate(point, shares);
            if (contraction != NO_CONTRACTION) contract(shares);
            else if (!is_inside) continue;
            int64 cell = level;
            #pragma unroll
            for (int axis = 0; axis < 3; ++axis) {
                const int side = resolution[axis];
                cell = cell * side + smaller(larger(floor_to_int(shares[axis] * side), 0), side - 1);
            }
            return occupied[cell];
        }
        return false;
    }
};

// A step from t is max(least, growth * t) long. So the first `even` steps are equal, and the rest grow geometrically.
struct Edges {
    float near, least, rate, even, bend;

    DEVICE Edges(float near, float least, float growth) : near(near), least(least), rate(log1p(growth)) {
        even = growth > 0 ? fmaxf(ceil((least / growth - near) / least), 0) : infinity();
        bend = fma(even, least, near);
    }

    DEVICE float at(float number) const {
        return number <= even ? fma(number, least, near) : times(bend, exp((number - even) * rate));
    }

    DEVICE float number_of(float t) const { return t <= bend ? (t - near) / least : even + log(t / bend) / rate; }
};

struct Arguments {
    const Vector3 *origins, *directions;
    const bool* active;                  // This and the next three may be null.
    const float *nears, *fars, *jitter;  // `jitter` is in steps.
    double near, far, step_size, growth;
    int64 most_samples, rays;
    Grid grid;
    int64* counts;
    int* first_hits;
    float* rest;        // Where another march would go on.
    const int64* ends;  // The running sum of the counts. It is null in the first launch.
    int64* ray_indices;
    float *t_starts, *t_ends;
};

// Narrows a range of distances to the boxes.
DEVICE void clip(const Grid& grid, const Line& line, float& near, float& far) {
    float first = infinity(), last = -infinity(), entry, exit;
    for (int level = 0; level < int(grid.levels); ++level) {
        if (grid.boxes[level].cut(line, entry, exit)) first = fminf(first, entry), last = fmaxf(last, exit);
    }
    near = fmaxf(near, first), far = fminf(far, last);
}

KERNEL(intervals, Arguments, 4) {
    const int64 ray = global_thread_id() / WARP_SIZE;
    if (ray >= args.rays) return;
    const bool writes = args.ends;
    const int most = writes ? args.counts[ray] : args.most_samples;
    if (!most) return;
    const Line line(args.origins[ray], args.directions[ray]);
    float near = args.near, far = args.far;
    if (args.nears && !(args.nears[ray] <= near)) near = args.nears[ray];  // A NaN stays, and gives no samples.
    if (args.fars && !(args.fars[ray] >= far)) far = args.fars[ray];
    if (args.jitter) near = plus(near, times(args.jitter[ray], float(args.step_size)));
    const bool is_marched = near < far && line.is_finite() && (!args.active || args.active[ray]);
    float entry = near, exit = is_marched ? far : near;
    if (is_marched && args.grid.is_bounded()) clip(args.grid, line, entry, exit);

    const Edges edges(near, args.step_size, args.growth);
    const bool has_steps = entry < exit, is_too_long = has_steps && !(edges.number_of(exit) <= MOST_STEPS);
    int first = 0, end = 0, found = 0;
    if (has_steps && !is_too_long) {  // With a step to spare at each end, for rounding.
        first = writes ? args.first_hits[ray] : larger(floor_to_int(edges.number_of(entry)) - 1, 0);
        end = floor_to_int(edges.number_of(exit)) + 2;
    }
    const int64 start = writes ? args.ends[ray] - most : 0;
    for (; first < end && found < most; first += WARP_SIZE) {
        const int number = first + lane_id();
        const float from = edges.at(number), to = edges.at(number + 1), t = 0.5f * plus(from, to);
        Vector3 point;
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) point[axis] = plus(line.origin[axis], times(t, line.direction[axis]));
        const bool is_hit = number < end && t < far && args.grid.is_occupied(point);
        const uint32 hits = ballot(is_hit);
        const int rank = found + count_ones(hits & (1u << lane_id()) - 1);
        found += count_ones(hits);
        if (!is_hit || rank >= most) continue;
        if (writes) {
            args.ray_indices[start + rank] = ray;
            args.t_starts[start + rank] = from;
            args.t_ends[start + rank] = to;
        } else {
            if (rank == 0) args.first_hits[ray] = number;
            if (rank == most - 1) args.rest[ray] = to;
        }
    }
    if (writes || lane_id()) return;
    args.counts[ray] = is_too_long ? int64(TOO_MANY) : smaller(found, most);
    if (found < most) args.rest[ray] = has_steps ? exit : near;
}
