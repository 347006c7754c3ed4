// Cuts rays into steps from their near ends, and keeps the steps whose middles are in occupied cells. The first launch
// counts them, and the second writes them. A warp owns up to 32 rays. A lane sets up each, and then the whole warp takes
// those that have steps in turn, and tests 32 steps at a time. So a ray that is inactive or misses costs only one lane.
//
// Unlike march.cu, it reads its boxes from memory, so the host need not know them, and it can contract space.
//
// Generated: MOST_STEPS, and TOO_MANY, which is the count of a ray that needs more.
#include "generated.cuh"
#include "arrays/functions.cuh"
#include "render/packed/box.cuh"
#include "render/packed/spans.cuh"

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

// The steps of one ray that are to be tested.
struct Walk {
    Line line;
    Edges edges;
    float far;
    int first, end, most;
    uint32 first_row, first_edge;  // Where the second launch writes.

    DEVICE Walk of_lane(int lane) const {
        Walk other = *this;
        const auto take = [&](auto&... values) { ((values = shuffle(values, lane)), ...); };
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) take(other.line.origin[axis], other.line.direction[axis]);
        take(other.edges.near, other.edges.even, other.edges.bend, other.far, other.first, other.end, other.most);
        take(other.first_row, other.first_edge);
        return other;
    }
};

// Samples as their middles, and their edges, each once.
struct SharedEdges {
    Span *sample_table, *edge_table;
    float *middles, *edges;
    int64* edge_rays;
    bool *is_left, *is_right;  // They start as false.
};

struct Arguments {
    const Vector3 *origins, *directions;
    const bool* active;                  // This and the next three may be null.
    const float *nears, *fars, *jitter;  // `jitter` is in steps.
    double near, far, step_size, growth;
    int64 most_samples, rays, rays_per_warp, shares_edges;
    Grid grid;
    int64* counts;  // Of each ray's samples. If it shares edges, the counts of those follow.
    int* first_hits;
    float* rest;        // Where another march would go on.
    const int64* ends;  // The running sum of the counts. It is null in the first launch.
    int64* ray_indices;
    float *t_starts, *t_ends;  // Either these are written, or `shared` is.
    SharedEdges shared;
};

// Narrows a range of distances to the boxes.
DEVICE void clip(const Grid& grid, const Line& line, float& near, float& far) {
    float first = infinity(), last = -infinity(), entry, exit;
    for (int level = 0; level < int(grid.levels); ++level) {
        if (grid.boxes[level].cut(line, entry, exit)) first = fminf(first, entry), last = fmaxf(last, exit);
    }
    near = fmaxf(near, first), far = fminf(far, last);
}

// The whole warp goes along one ray.
DEVICE void follow(const Arguments& args, int64 ray, const Walk& walk) {
    const uint32 own = 1u << lane_id(), earlier = own - 1;
    int samples = 0, runs = 0;  // A run's samples follow each other without a gap, so it has one edge more.
    uint32 last_is_kept = 0;
    for (int first = walk.first; first < walk.end && samples < walk.most; first += WARP_SIZE) {
        const int number = first + lane_id();
        const float from = walk.edges.at(number), to = walk.edges.at(number + 1), t = 0.5f * plus(from, to);
        Vector3 point;
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            point[axis] = plus(walk.line.origin[axis], times(t, walk.line.direction[axis]));
        }
        const bool is_hit = number < walk.end && t < walk.far && args.grid.is_occupied(point);
        const int rank = samples + count_ones(ballot(is_hit) & earlier);
        const uint32 kept = ballot(is_hit && rank < walk.most), openers = kept & ~(kept << 1 | last_is_kept);
        const int run = runs + count_ones(openers & (earlier | own)) - 1;
        samples += count_ones(kept), runs += count_ones(openers);
        last_is_kept = kept >> (WARP_SIZE - 1);
        if (!(kept & own)) continue;
        if (!args.ends) {
            if (rank == 0) args.first_hits[ray] = number;
            if (rank == walk.most - 1) args.rest[ray] = to;
            continue;
        }
        const uint32 row = walk.first_row + rank, left = walk.first_edge + rank + run;
        args.ray_indices[row] = ray;
        if (!args.shares_edges) {
            args.t_starts[row] = from, args.t_ends[row] = to;
            continue;
        }
        const SharedEdges& shared = args.shared;
        shared.middles[row] = t;
        if (openers & own) shared.edges[left] = from, shared.edge_rays[left] = ray;
        shared.edges[left + 1] = to, shared.edge_rays[left + 1] = ray;
        shared.is_left[left] = true, shared.is_right[left + 1] = true;
    }
    if (args.ends || lane_id()) return;
    args.counts[ray] = samples;
    if (args.shares_edges) args.counts[args.rays + ray] = samples + runs;
}

KERNEL(intervals, Arguments, 4) {
    const int64 base = global_thread_id() / WARP_SIZE * args.rays_per_warp;
    if (base >= args.rays) return;
    const bool writes = args.ends, has_ray = lane_id() < args.rays_per_warp && base + lane_id() < args.rays;
    const int64 ray = has_ray ? base + lane_id() : base;
    const Line line(args.origins[ray], args.directions[ray]);
    float near = args.near, far = args.far;
    if (args.nears && !(args.nears[ray] <= near)) near = args.nears[ray];  // A NaN stays, and gives no samples.
    if (args.fars && !(args.fars[ray] >= far)) far = args.fars[ray];
    if (args.jitter) near = plus(near, times(args.jitter[ray], float(args.step_size)));
    const int most = writes ? args.counts[ray] : args.most_samples;
    const bool is_marched = has_ray && most && near < far && line.is_finite() && (!args.active || args.active[ray]);
    float entry = near, exit = is_marched ? far : near;
    if (is_marched && args.grid.is_bounded()) clip(args.grid, line, entry, exit);

    Walk walk{line, Edges(near, args.step_size, args.growth), far, 0, 0, most, 0, 0};
    const bool has_steps = entry < exit, is_too_long = has_steps && !(walk.edges.number_of(exit) <= MOST_STEPS);
    if (has_steps && !is_too_long) {  // With a step to spare at each end, for rounding.
        walk.first = writes ? args.first_hits[ray] : larger(floor_to_int(walk.edges.number_of(entry)) - 1, 0);
        walk.end = floor_to_int(walk.edges.number_of(exit)) + 2;
    }
    if (writes) walk.first_row = args.ends[ray] - most;
    if (writes && has_ray && args.shares_edges) {
        const int64 edges = args.counts[args.rays + ray];
        walk.first_edge = args.ends[args.rays + ray] - args.ends[args.rays - 1] - edges;
        args.shared.sample_table[ray] = {walk.first_row, most};
        args.shared.edge_table[ray] = {walk.first_edge, edges};
    }
    if (!writes && has_ray) {  // `follow` replaces these if it finds samples.
        args.counts[ray] = is_too_long ? int64(TOO_MANY) : 0;
        if (args.shares_edges) args.counts[args.rays + ray] = 0;
        args.rest[ray] = has_steps ? exit : near;
    }
    sync_warp();
    for (uint32 waiting = ballot(walk.first < walk.end); waiting; waiting &= waiting - 1) {
        const int lane = count_trailing_zeros(waiting);
        follow(args, base + lane, walk.of_lane(lane));
    }
}
