// Marching cubes on one slab of a lattice. cupynn/geometry/marching.py explains sites, and cases.py numbers the corners
// and the edges.
//
// A thread owns a site. `count_surface` counts each warp's vertices and triangles, and a prefix sum turns the counts
// into places, so the order is the same on every run. Most warps have none, and leave the later kernels at once.
//
// Generated: Real, MOST_TRIANGLES, CENTRE, MARGIN, LARGEST.
#include "generated.cuh"

constexpr int OWN_CORNER = 7;
constexpr int NAMES = 4;  // A site's vertices: one on each of its edges, and one within its cell.

struct Triangles {
    unsigned char count;
    unsigned char edges[MOST_TRIANGLES][3];

    DEVICE bool has_centre() const { return edges[0][0] == CENTRE; }
};

// It has fewer than 2^25 sites, so that numbers within it have 32 bits.
struct Slab {
    const Real* values;
    const Real* plane_before;
    const Triangles* table;
    int64 sides[3];  // Of the whole lattice.
    int64 first_plane, sites;
    double level;
    int64 is_low_beyond;  // What the points around the lattice count as.
};

struct Point {
    int at[3];

    DEVICE Point corner(int number) const {
        return {{at[0] - 1 + (number & 1), at[1] - 1 + (number >> 1 & 1), at[2] - 1 + (number >> 2 & 1)}};
    }

    DEVICE bool is_within(const Slab& slab) const {
        const auto fits = [&](int axis) { return uint32(at[axis]) < uint32(slab.sides[axis]); };
        return fits(0) && fits(1) && fits(2);
    }

    // Its place among the slab's values, which is negative in the plane before.
    DEVICE int place(const Slab& slab) const {
        return ((at[0] - int(slab.first_plane)) * int(slab.sides[1]) + at[1]) * int(slab.sides[2]) + at[2];
    }

    DEVICE Real value(const Slab& slab) const {
        const int index = place(slab);
        return index < 0 ? slab.plane_before[index + slab.sides[1] * slab.sides[2]] : slab.values[index];
    }

    DEVICE bool is_low(const Slab& slab) const {
        return is_within(slab) ? value(slab) < Real(slab.level) : slab.is_low_beyond != 0;
    }
};

// Threads past the slab's end stay for the warp's votes, with a site that has no surface.
struct Site {
    const int number = global_thread_id();
    Point point;
    int low_corners = 0;
    const Triangles* triangles;

    DEVICE explicit Site(const Slab& slab) : triangles(slab.table) {
        const uint32 rows = slab.sides[1] + 1, columns = slab.sides[2] + 1, row = number / columns;
        point = {{int(slab.first_plane + row / rows), int(row % rows), int(number % columns)}};
        if (number >= slab.sites) return;
        #pragma unroll
        for (int corner = 0; corner < 8; ++corner) low_corners |= point.corner(corner).is_low(slab) << corner;
        if (low_corners == 0 || low_corners == 255) return;
        triangles += low_corners;
        #pragma unroll
        for (int face = 0; face < 6; ++face) triangles += joins_low_corners(slab, face) << (8 + face);
    }

    // Whether the face is ambiguous, and its bilinear interpolant is low at the saddle. Both of its cells form the same
    // two products, and so agree. No ambiguous face has a corner beyond the lattice, since those are adjacent.
    DEVICE bool joins_low_corners(const Slab& slab, int face) const {
        const int axis = face / 2, first = face % 2 << axis, u = 1 << (axis + 1) % 3, v = 1 << (axis + 2) % 3;
        const int rising = 1 << first | 1 << (first + u + v), falling = 1 << (first + u) | 1 << (first + v);
        const int low = low_corners & (rising | falling);
        if (low != rising && low != falling) return false;
        const auto height = [&](int corner) { return double(point.corner(corner).value(slab)) - slab.level; };
        const double on_rising = height(first) * height(first + u + v);
        const double on_falling = height(first + u) * height(first + v);
        return low == rising ? on_rising > on_falling : on_falling > on_rising;
    }

    DEVICE bool has_vertex(int axis) const {
        return (low_corners >> OWN_CORNER ^ low_corners >> (OWN_CORNER ^ 1 << axis)) & 1;
    }

    DEVICE int vertices() const { return has_vertex(0) + has_vertex(1) + has_vertex(2) + triangles->has_centre(); }
};

// Two numbers in one, so that one prefix sum serves both.
struct Counts {
    int64 both;

    static DEVICE Counts of(int vertices, int triangles) { return {int64(triangles) << 32 | vertices}; }
    DEVICE int vertices() const { return int(both & 0xffffffff); }
    DEVICE int triangles() const { return int(both >> 32); }
};

// The sum of a count below 16 over some lanes. A vote for each bit is quicker than five rounds of shuffles.
DEVICE int sum_over(uint32 lanes, int count) {
    static_assert(MOST_TRIANGLES < 16);
    int sum = 0;
    #pragma unroll
    for (int bit = 0; bit < 4; ++bit) sum += count_ones(ballot(count >> bit & 1) & lanes) << bit;
    return sum;
}

DEVICE int sum_over_earlier_lanes(int count) { return sum_over((1u << lane_id()) - 1, count); }

struct Counting {
    Slab slab;
    Counts* counts;  // One for each warp of the launch.
    int* first_nan;  // Starts at 0. It gets the number of sites from the first NaN's to the slab's end.
};

KERNEL(count_surface, Counting, 1) {
    const Slab& slab = args.slab;
    const Site site(slab);
    if (site.number < slab.sites && site.point.is_within(slab)) {
        const Real value = site.point.value(slab);
        if (value != value) atomic_max(args.first_nan, int(slab.sites) - site.number);
    }
    const int vertices = sum_over(~0u, site.vertices());
    const int triangles = sum_over(~0u, site.triangles->count);
    if (lane_id() == 0) args.counts[site.number / WARP_SIZE] = Counts::of(vertices, triangles);
}

// The prefix sums before and after this thread's warp.
struct WarpSpan {
    Counts start, end;

    DEVICE explicit WarpSpan(const Counts* ends) {
        const int warp = global_thread_id() / WARP_SIZE;
        start = warp ? ends[warp - 1] : Counts{0};
        end = ends[warp];
    }
};

// Where the level lies between two values on either side of it, from 0 to 1. Infinities count as LARGEST.
DEVICE double crossing(double from, double to, double level) {
    from = fmin(fmax(from, -LARGEST), LARGEST);
    to = fmin(fmax(to, -LARGEST), LARGEST);
    return fmin(fmax((level - from) / (to - from), MARGIN), 1 - MARGIN);
}

struct Position { double at[3]; };  // In cells.

// Of the vertex on the edge that ends at `end`. On an edge that leaves the lattice, it lies on the wall.
DEVICE Position on_edge(const Slab& slab, const Point& end, int axis) {
    const Point start = end.corner(OWN_CORNER ^ 1 << axis);
    const bool is_inner = start.is_within(slab) && end.is_within(slab);
    const double share = is_inner ? crossing(start.value(slab), end.value(slab), slab.level) : 0;
    Position position;
    #pragma unroll  // Constant indices keep the points in registers.
    for (int d = 0; d < 3; ++d) {
        const double off_the_walls = fmin(fmax(double(end.at[d]), MARGIN / 2), slab.sides[d] - 1 - MARGIN / 2);
        position.at[d] = d == axis ? larger(start.at[d], 0) + share : off_the_walls;
    }
    return position;
}

DEVICE Position at_centre(const Slab& slab, const Site& site) {
    Position sum{};
    int count = 0;
    for (; count < site.triangles->count && site.triangles->edges[count][0] == CENTRE; ++count) {
        const int edge = site.triangles->edges[count][1];
        const Position neighbour = on_edge(slab, site.point.corner(edge / NAMES), edge % NAMES);
        #pragma unroll
        for (int d = 0; d < 3; ++d) sum.at[d] += neighbour.at[d];
    }
    return {{sum.at[0] / count, sum.at[1] / count, sum.at[2] / count}};
}

struct Placing {
    Slab slab;
    const Counts* ends;
    double lowest[3], highest[3];
    int64 earlier_vertices;  // Of the slabs before.
    double* vertices;
    int* names;  // The numbers of each site's vertices. They are written only where there are such vertices.
};

DEVICE void write_vertex(const Placing& args, const Site& site, int slot, int vertex, const Position& position) {
    #pragma unroll
    for (int d = 0; d < 3; ++d) {
        const double share = position.at[d] / (args.slab.sides[d] - 1);
        args.vertices[3 * int64(vertex) + d] = (1 - share) * args.lowest[d] + share * args.highest[d];
    }
    args.names[NAMES * site.number + slot] = int(args.earlier_vertices + vertex);
}

KERNEL(place_vertices, Placing, 1) {
    const WarpSpan span(args.ends);
    if (span.start.vertices() == span.end.vertices()) return;
    const Site site(args.slab);
    int vertex = span.start.vertices() + sum_over_earlier_lanes(site.vertices());
    for (int axis = 0; axis < 3; ++axis) {
        if (site.has_vertex(axis)) write_vertex(args, site, axis, vertex++, on_edge(args.slab, site.point, axis));
    }
    if (site.triangles->has_centre()) write_vertex(args, site, CENTRE % NAMES, vertex, at_centre(args.slab, site));
}

struct Connecting {
    Slab slab;
    const Counts* ends;
    const int *names, *names_before;  // The second are those of the plane before the slab.
    int* faces;
};

DEVICE int vertex_on(const Connecting& args, const Site& site, int edge) {
    const int corner = edge / NAMES, slot = edge % NAMES;
    const int row = args.slab.sides[2] + 1, plane = (args.slab.sides[1] + 1) * row;
    const int owner = site.number - (corner & 1 ? 0 : plane) - (corner & 2 ? 0 : row) - (corner & 4 ? 0 : 1);
    return owner < 0 ? args.names_before[NAMES * (owner + plane) + slot] : args.names[NAMES * owner + slot];
}

KERNEL(connect_vertices, Connecting, 1) {
    const WarpSpan span(args.ends);
    if (span.start.triangles() == span.end.triangles()) return;
    const Site site(args.slab);
    const Triangles& triangles = *site.triangles;
    int* faces = args.faces + 3 * int64(span.start.triangles() + sum_over_earlier_lanes(triangles.count));
    for (int i = 0; i < 3 * triangles.count; ++i) faces[i] = vertex_on(args, site, triangles.edges[i / 3][i % 3]);
}
