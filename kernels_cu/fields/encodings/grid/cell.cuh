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
    static constexpr bool UNROLLS = unroll_up_to(40, CORNERS) == CORNERS;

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

    // Calls visit(corners) on up to MOST at a time. They share one branch, after which all their loads are in flight.
    // BY_VERTEX numbers a corner by its vertex's coordinates modulo TAPS. A vertex then has the same number in all the
    // cells that share it, so rows in neighbouring cells come to it together.
    template <int MOST, bool BY_VERTEX, class Visit>
    DEVICE void for_groups_of_corners(const Visit& visit) const {
        constexpr int N = UNROLLS ? smaller(CORNERS, MOST) : 1;
        #pragma unroll (UNROLLS ? CORNERS / N : 1)
        for (int first = 0; first < CORNERS; first += N) {
            Corner corners[N];
            if (level.hashed) find<true, BY_VERTEX>(first, corners);
            else find<false, BY_VERTEX>(first, corners);
            visit(corners);
        }
    }

    template <class Visit>
    DEVICE void for_each_corner(const Visit& visit) const {
        for_groups_of_corners<16, false>([&](const auto& corners) {
            #pragma unroll
            for (const Corner& corner : corners) visit(corner);
        });
    }

    template <bool HASHED, bool BY_VERTEX, int N>
    DEVICE void find(int first, Corner (&corners)[N]) const {
        #pragma unroll
        for (int i = 0; i < N; ++i) {
            uint32 vertex[DIMS];
            #pragma unroll
            for (int d = 0; d < DIMS; ++d) {
                const int tap = ((first + i) * SIDES >> TAPS / 2 * d) % TAPS + (d ? 0 : threadIdx.x % SIDES);
                corners[i].taps[d] = BY_VERTEX ? (tap - origin[d]) % TAPS : tap;
                vertex[d] = origin[d] + Interpolation::FIRST + corners[i].taps[d];
            }
            corners[i].entry = HASHED ? level.hashed_entry<Settings::HASH>(vertex) : level.dense_entry(vertex);
        }
    }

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
