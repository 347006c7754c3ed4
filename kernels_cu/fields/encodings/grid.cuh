// Multiresolution grids. The two lanes of a row take alternate vertices along axis 0. Those are neighbours in a dense
// table, and mostly in a coherently hashed one, so one request to the cache serves both.
#pragma once
#include "fields/encodings/hashes.cuh"
#include "fields/encodings/interpolations.cuh"
#include "fields/encodings/sample.cuh"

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

// Settings: BEGIN, DIMS, FEATURES, LEVELS, ALIGNMENT (of entries, in values), HASH, STOCHASTIC, Interpolation and level(l).
template <class Settings>
struct Grid {
    static constexpr int BEGIN = Settings::BEGIN, DIMS = Settings::DIMS, FEATURES = Settings::FEATURES;
    static constexpr int LEVELS = Settings::LEVELS, ALIGNMENT = Settings::ALIGNMENT, WIDTH = LEVELS * FEATURES;

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        const Point x = point(sample);
        for (int l = sample.first_level; l < smaller(sample.end_level, int(LEVELS)); ++l) {
            Number values[FEATURES] = {};
            if (l < sample.active_levels) gather(sample, Cell(sample, x, l), values);
            put_all<COLUMN % 2 == 0 && FEATURES % 2 == 0>(sink, COLUMN + l * FEATURES, values);
        }
    }

    template <int COLUMN, class Cotangent>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        if constexpr (TAPS > 1) {
            const Point x = point(sample);
            Number sums[DIMS] = {};
            for (int l = 0; l < smaller(sample.active_levels, int(LEVELS)); ++l) {
                add_slopes(sample, Cell(sample, x, l), level_cotangent(g, COLUMN + l * FEATURES), sums);
            }
            #pragma unroll
            for (int d = 0; d < DIMS; ++d) dx[BEGIN + d] += sum_parts_across<SIDES>(sums[d]);
        }
    }

    template <int COLUMN, class Cotangent>
    static DEVICE void pull_parameters(const Sample& sample, const Cotangent& g) {
        const Point x = point(sample);
        for (int l = sample.first_level; l < smaller(smaller(sample.end_level, sample.active_levels), int(LEVELS)); ++l) {
            Cell cell(sample, x, l);
            if constexpr (Settings::STOCHASTIC && ORDER == 0 && TAPS == 2) cell.snap(sample, l);
            scatter(sample, cell, level_cotangent(g, COLUMN + l * FEATURES));
        }
    }

private:
    using Interpolation = typename Settings::Interpolation;
    using Entry = typename Parameters<PARAMETER_PARTS>::Value[FEATURES];
    struct Point { Number at[DIMS]; };
    struct LevelCotangent { Number at[FEATURES]; };

    static constexpr int TAPS = Interpolation::TAPS, SIDES = TAPS > 1 ? 2 : 1;
    static constexpr int CORNERS = (1 << TAPS / 2 * DIMS) / SIDES;  // Of one lane.
    static constexpr int CORNER_UNROLL = unroll_up_to(40, CORNERS);
    static_assert(LANES == 2);

    struct Corner {
        int taps[DIMS];
        int64 index;  // Of its first feature among the parameters.
    };

    struct Cell {
        Level level;
        uint32 origin[DIMS];
        Number t[DIMS];
        int side;

        DEVICE Cell(const Sample& sample, const Point& x, int l) : level(Settings::level(l)), side(sample.side % SIDES) {
            #pragma unroll
            for (int d = 0; d < DIMS; ++d) {
                const Real position = fma(Real(level.scale), x.at[d][0], Real(0.5));
                origin[d] = floor_to_int(position);
                t[d] = x.at[d] * Real(level.scale);
                t[d][0] = position - floor(position);
            }
        }

        // Moves the point to one corner, drawn with the probability of that corner's weight along each axis.
        DEVICE void snap(const Sample& sample, int l) {
            const int64 position = sample.arguments.first_row + sample.row + l * round_up(sample.arguments.whole_batch, 256ll);
            const Real draw = (pcg32_at(position) >> 9) * 0x1p-23f;
            #pragma unroll
            for (int d = 0; d < DIMS; ++d) t[d][0] = draw < Interpolation::weight(1, t[d])[0];
        }

        DEVICE Corner corner(int number) const {
            Corner corner;
            uint32 vertex[DIMS];
            #pragma unroll
            for (int d = 0; d < DIMS; ++d) {
                corner.taps[d] = (number * SIDES >> TAPS / 2 * d) % TAPS + (d ? 0 : side);
                vertex[d] = origin[d] + Interpolation::FIRST + corner.taps[d];
            }
            corner.index = level.offset + int64(level.entry<Settings::HASH>(vertex)) * FEATURES;
            return corner;
        }

        // The corner's weight, or its derivative in t along `sloped_axis`.
        DEVICE Number weight(const Corner& corner, int sloped_axis = -1) const {
            Number product;
            #pragma unroll
            for (int d = 0; d < DIMS; ++d) {
                const Number factor = d == sloped_axis ? Interpolation::slope(corner.taps[d], t[d]) : Interpolation::weight(corner.taps[d], t[d]);
                product = d ? product * factor : factor;
            }
            return product;
        }
    };

    static DEVICE Point point(const Sample& sample) {
        Point x;
        #pragma unroll
        for (int d = 0; d < DIMS; ++d) x.at[d] = sample.input(BEGIN + d);
        return x;
    }

    template <class Cotangent>
    static DEVICE LevelCotangent level_cotangent(const Cotangent& g, int column) {
        LevelCotangent values;
        #pragma unroll
        for (int f = 0; f < FEATURES; ++f) values.at[f] = g(column + f);
        return values;
    }

    static DEVICE void gather(const Sample& sample, const Cell& cell, Number (&values)[FEATURES]) {
        #pragma unroll (CORNER_UNROLL)
        for (int number = 0; number < CORNERS; ++number) {
            const Corner corner = cell.corner(number);
            Entry entry;
            sample.arguments.parameters.get<ALIGNMENT>(corner.index, entry);
            const Number weight = cell.weight(corner);
            #pragma unroll
            for (int f = 0; f < FEATURES; ++f) values[f] += weight * entry[f];
        }
        #pragma unroll
        for (int f = 0; f < FEATURES; ++f) values[f] = sum_parts_across<SIDES>(values[f]);
    }

    static DEVICE void add_slopes(const Sample& sample, const Cell& cell, const LevelCotangent& g, Number (&sums)[DIMS]) {
        #pragma unroll (CORNER_UNROLL)
        for (int number = 0; number < CORNERS; ++number) {
            const Corner corner = cell.corner(number);
            Entry entry;
            sample.arguments.parameters.get<ALIGNMENT>(corner.index, entry);
            Number pull = g.at[0] * entry[0];
            #pragma unroll
            for (int f = 1; f < FEATURES; ++f) pull += g.at[f] * entry[f];
            pull = pull * Real(cell.level.scale);
            #pragma unroll (unroll_up_to(40, DIMS))
            for (int d = 0; d < DIMS; ++d) sums[d] += pull * cell.weight(corner, d);
        }
    }

    static DEVICE void scatter(const Sample& sample, const Cell& cell, const LevelCotangent& g) {
        const Run run(cell.origin);
        #pragma unroll (CORNER_UNROLL)
        for (int number = 0; number < CORNERS; ++number) {
            const Corner corner = cell.corner(number);
            const Number weight = cell.weight(corner);
            static_for<PARTS>([&](auto part) {
                if constexpr (has_part(WANTED_DPARAMS, decltype(part)::VALUE)) {
                    Real shares[FEATURES];
                    #pragma unroll
                    for (int f = 0; f < FEATURES; ++f) shares[f] = sample.in_batch ? (weight * g.at[f])[part] : 0;
                    run.sum(shares);
                    if (run.leads && sample.side < SIDES) add_to_entry(sample.gradient[part] + corner.index, shares);
                }
            });
        }
    }

    static DEVICE void add_to_entry(Real* entry, const Real (&shares)[FEATURES]) {
        #pragma unroll
        for (int first = 0; first < FEATURES; first += ALIGNMENT) {
            Vector<Real, ALIGNMENT> piece;
            #pragma unroll
            for (int i = 0; i < ALIGNMENT; ++i) piece[i] = shares[first + i];
            atomic_add(entry + first, piece);
        }
    }
};
