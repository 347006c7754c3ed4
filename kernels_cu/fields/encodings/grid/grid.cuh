// Multiresolution grids, with their tables in global memory.
#pragma once
#include "fields/encodings/grid/jacobian.cuh"
#include "fields/encodings/grid/scatter.cuh"

template <class Settings>
struct GridFromTables {
    static constexpr int DIMS = Settings::DIMS, FEATURES = Settings::FEATURES, LEVELS = Settings::LEVELS;
    static constexpr int WIDTH = LEVELS * FEATURES;

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        const Point<Settings> x(sample.arguments, sample.row);
        constexpr bool EVEN = COLUMN % 2 == 0 && FEATURES % 2 == 0;
        const auto look_up = [&](int l, auto fade) {
            Number values[FEATURES] = {};
            gather(sample, Own(x, Settings::level(l)), l, fade, values);
            if constexpr (EVEN && FEATURES % 4 == 0 && Own::SIDES == 2 && PARTS == 1 && takes_own_pairs<Sink>) {
                join_and_put_halves(sink, COLUMN + l * FEATURES, values, fade);
            } else {
                join_sides(values, fade);
                put_all<EVEN>(sink, COLUMN + l * FEATURES, values);
            }
        };
        sample.for_levels<LEVELS, true>(sample.first_level, sample.level_step, look_up, [&](int l) {
            const Number zeros[FEATURES] = {};
            put_all<EVEN>(sink, COLUMN + l * FEATURES, zeros);
            if constexpr (JACOBIAN == Jacobian::Saved) {
                for (int d = 0; d < DIMS; ++d) SavedSlopes<Settings>{sample}.put(l, d, zeros);
            }
        });
    }

    template <int COLUMN, class Cotangent, class InputGradient>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        if constexpr (Own::TAPS > 1) {
            const Point<Settings> x(sample.arguments, sample.row);
            Number sums[DIMS] = {};
            sample.for_levels<LEVELS, false>(0, 1, [&](int l, auto fade) {
                add_slopes(sample, Own(x, Settings::level(l)), level_cotangent(g, COLUMN + l * FEATURES, fade), sums);
            });
            #pragma unroll
            for (int d = 0; d < DIMS; ++d) dx.add(Settings::BEGIN + d, sum_parts_across<Own::SIDES>(sums[d]));
        }
    }

    template <int COLUMN, class Cotangent, class Target>
    static DEVICE void pull_parameters(const Sample& sample, const Cotangent& g, Target& target) {
        const Point<Settings> x(sample.arguments, sample.row);
        sample.for_levels<LEVELS, true>(sample.first_level, sample.level_step, [&](int l, auto fade) {
            Own cell(x, Settings::level(l));
            cell.snap_if_stochastic(sample.arguments, sample.row, l);
            scatter(cell, level_cotangent(g, COLUMN + l * FEATURES, fade).at, sample.in_batch, target);
        });
    }

private:
    using Own = Cell<Settings>;
    using Entry = typename Parameters<PARAMETER_PARTS>::Value[FEATURES];
    struct LevelCotangent { Number at[FEATURES]; };

    template <class Cotangent, class Fade>
    static DEVICE LevelCotangent level_cotangent(const Cotangent& g, int column, Fade fade) {
        LevelCotangent values;
        #pragma unroll (unroll_up_to(40, FEATURES))
        for (int f = 0; f < FEATURES; ++f) values.at[f] = g(column + f) * fade;
        return values;
    }

    // Calls visit(corner, its entry).
    template <class Visit>
    static DEVICE void for_each_entry(const Sample& sample, const Own& cell, const Visit& visit) {
        cell.for_each_corner([&](const auto& corner) {
            Entry entry;
            sample.arguments.parameters.from_entry<FEATURES>(cell.level.offset, corner.entry)
                .template get<Settings::ALIGNMENT>(0, entry);
            visit(corner, entry);
        });
    }

    static DEVICE void add_weighted(Number (&sums)[FEATURES], const Number& weight, const Entry& entry) {
        #pragma unroll (unroll_up_to(40, FEATURES))
        for (int f = 0; f < FEATURES; ++f) sums[f] += weight * entry[f];
    }

    template <class Fade>
    static DEVICE void join_sides(Number (&sums)[FEATURES], Fade fade) {
        #pragma unroll (unroll_up_to(40, FEATURES))
        for (int f = 0; f < FEATURES; ++f) sums[f] = sum_parts_across<Own::SIDES>(sums[f]) * fade;
    }

    // Each side finishes half of the features. That halves the shuffles and stores, which take L1's time from reads.
    template <class Sink, class Fade>
    static DEVICE void join_and_put_halves(const Sink& sink, int column, const Number (&sums)[FEATURES], Fade fade) {
        constexpr int HALF = FEATURES / 2;
        const bool is_upper = threadIdx.x % 2;
        const auto joined = [&](int f) {
            const Real lower = sums[f][0], upper = sums[HALF + f][0];
            return Number::constant((is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, 1)) * fade;
        };
        #pragma unroll
        for (int f = 0; f < HALF; f += 2) sink.put_own_pair(column + is_upper * HALF + f, {joined(f), joined(f + 1)});
    }

    // `values` get this side's share.
    template <class Fade>
    static DEVICE void gather(const Sample& sample, const Own& cell, int l, Fade fade, Number (&values)[FEATURES]) {
        constexpr int AXES = JACOBIAN == Jacobian::Saved ? DIMS : 0;
        Number slopes[larger(AXES, 1)][FEATURES] = {};
        for_each_entry(sample, cell, [&](const auto& corner, const Entry& entry) {
            add_weighted(values, cell.weight(corner), entry);
            #pragma unroll
            for (int d = 0; d < AXES; ++d) add_weighted(slopes[d], cell.weight(corner, d), entry);
        });
        if constexpr (AXES > 0) {
            #pragma unroll
            for (int d = 0; d < AXES; ++d) {
                join_sides(slopes[d], fade);
                SavedSlopes<Settings>{sample}.put(l, d, slopes[d]);
            }
        }
    }

    static DEVICE void add_slopes(const Sample& sample, const Own& cell, const LevelCotangent& g,
                                  Number (&sums)[DIMS]) {
        for_each_entry(sample, cell, [&](const auto& corner, const Entry& entry) {
            Number pull = g.at[0] * entry[0];
            #pragma unroll (unroll_up_to(40, FEATURES))
            for (int f = 1; f < FEATURES; ++f) pull += g.at[f] * entry[f];
            pull = pull * Real(cell.level.scale);
            #pragma unroll (unroll_up_to(40, DIMS))
            for (int d = 0; d < DIMS; ++d) sums[d] += pull * cell.weight(corner, d);
        });
    }
};

template <class Settings>
using Grid = Choose<JACOBIAN == Jacobian::Read, GridFromSlopes<Settings>, GridFromTables<Settings>>;
