// The cell of one level of a grid that a point lies in.
//
// A grid's Settings: BEGIN, DIMS, FEATURES, LEVELS, ALIGNMENT (of entries, in values), HASH, STOCHASTIC, Interpolation
// and level(l).
#pragma once
#include "fields/encodings/grid/hashes.cuh"
#include "fields/encodings/grid/interpolations.cuh"
#include "fields/encodings/sample.cuh"

template <class Settings>
struct Point {
    Number at[Settings::DIMS];

    DEVICE Point(const EncodingArguments& arguments, int64 row) {
        #pragma unroll
        for (int d = 0; d < Settings::DIMS; ++d) at[d] = arguments.input(row, Settings::BEGIN + d);
    }
};

// With two LANES, each takes alternate vertices along axis 0. Those are neighbours in a dense table, and mostly in a
// coherently hashed one, so one request to the cache serves both.
template <class Settings>
struct Cell {
    using Interpolation = typename Settings::Interpolation;
    static constexpr int DIMS = Settings::DIMS, TAPS = Interpolation::TAPS, SIDES = smaller(TAPS, LANES);
    static constexpr int CORNERS = (1 << TAPS / 2 * DIMS) / SIDES;  // Of one lane.
    static constexpr int UNROLL = unroll_up_to(40, CORNERS);

    struct Corner {
        int taps[DIMS];
        uint32 entry;
    };

    Level level;
    uint32 origin[DIMS];
    Number t[DIMS];

    DEVICE Cell(const Point<Settings>& x, const Level& level) : level(level) {
        #pragma unroll
        for (int d = 0; d < DIMS; ++d) {
            const Real position = fma(Real(level.scale), x.at[d][0], Real(0.5));
            origin[d] = floor_to_int(position);
            t[d] = x.at[d] * Real(level.scale);
            t[d][0] = position - floor(position);
        }
    }

    // A stochastic gradient moves the point to one corner, drawn with the probability of its weight along each axis.
    DEVICE void snap_if_stochastic(const EncodingArguments& arguments, int64 row, int l) {
        if constexpr (Settings::STOCHASTIC && ORDER == 0 && TAPS == 2) {
            const Real draw =
                (pcg32_at(arguments.rows.first + row + l * round_up(arguments.whole_batch, 256ll)) >> 9) * 0x1p-23f;
            #pragma unroll
            for (int d = 0; d < DIMS; ++d) t[d][0] = draw < Interpolation::weight(1, t[d])[0];
        }
    }

    DEVICE Corner corner(int number) const {
        Corner corner;
        uint32 vertex[DIMS];
        #pragma unroll
        for (int d = 0; d < DIMS; ++d) {
            corner.taps[d] = (number * SIDES >> TAPS / 2 * d) % TAPS + (d ? 0 : threadIdx.x % SIDES);
            vertex[d] = origin[d] + Interpolation::FIRST + corner.taps[d];
        }
        corner.entry = level.entry<Settings::HASH>(vertex);
        return corner;
    }

    // Where the corner's first feature is among the parameters.
    DEVICE int64 index(const Corner& corner) const { return level.offset + int64(corner.entry) * Settings::FEATURES; }

    // The corner's weight, or its derivative in t along `sloped_axis`.
    DEVICE Number weight(const Corner& corner, int sloped_axis = -1) const {
        Number product;
        #pragma unroll (unroll_up_to(40, DIMS))
        for (int d = 0; d < DIMS; ++d) {
            const int tap = corner.taps[d];
            const Number factor = d == sloped_axis ? Interpolation::slope(tap, t[d]) : Interpolation::weight(tap, t[d]);
            product = d ? product * factor : factor;
        }
        return product;
    }
};

// Consecutive rows of a warp that lie in one cell, as samples along a ray do. They sum their gradients with
// shuffles, which cost far less than the atomics that they save.
struct Run {
    bool leads;
    int rows_left;  // From this one to the end of the run.
    int longest;    // In the warp, rounded up to a power of two.

    template <int DIMS>
    DEVICE explicit Run(const uint32 (&cell)[DIMS]) {
        leads = lane_id() < LANES;
        #pragma unroll
        for (int d = 0; d < DIMS; ++d) leads |= cell[d] != shuffle(cell[d], lane_id() - LANES);
        const uint32 later_leaders = ballot(leads) >> lane_id() / LANES * LANES >> LANES;
        rows_left = smaller(count_trailing_zeros(later_leaders) / LANES + 1, WARP_SIZE / LANES - lane_id() / LANES);
        for (longest = 1; ballot(longest < rows_left);) longest *= 2;
    }

    // Leaves the run's sum with its leader.
    template <int N>
    DEVICE void sum(Real (&values)[N]) const {
        for (int distance = 1; distance < longest; distance *= 2) {
            #pragma unroll
            for (int i = 0; i < N; ++i) {
                const Real later = shuffle(values[i], lane_id() + distance * LANES);
                if (distance < rows_left) values[i] += later;
            }
        }
    }
};

// Calls add(part, corner, shares) with what each corner gets of N features' gradients. The whole warp must call it.
template <class Settings, int N, class Add>
DEVICE void scatter(const Cell<Settings>& cell, const Number (&g)[N], bool in_batch, const Add& add) {
    const Run run(cell.origin);
    #pragma unroll (Cell<Settings>::UNROLL)
    for (int number = 0; number < Cell<Settings>::CORNERS; ++number) {
        const auto corner = cell.corner(number);
        const Number weight = cell.weight(corner);
        static_for<PARTS>([&](auto part) {
            if constexpr (has_part(WANTED_DPARAMS, decltype(part)::VALUE)) {
                Real shares[N];
                #pragma unroll (unroll_up_to(40, N))
                for (int f = 0; f < N; ++f) shares[f] = in_batch ? (weight * g[f])[part] : 0;
                run.sum(shares);
                if (run.leads && threadIdx.x % LANES < Cell<Settings>::SIDES) add(part, corner, shares);
            }
        });
    }
}
