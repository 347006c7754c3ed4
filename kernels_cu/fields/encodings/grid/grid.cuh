// Multiresolution grids, with their tables in global memory.
#pragma once
#include "fields/encodings/grid/cell.cuh"

template <class Settings>
struct Grid {
    static constexpr int DIMS = Settings::DIMS, FEATURES = Settings::FEATURES, LEVELS = Settings::LEVELS;
    static constexpr int WIDTH = LEVELS * FEATURES;

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        const Point<Settings> x(sample.arguments, sample.row);
        constexpr bool EVEN = COLUMN % 2 == 0 && FEATURES % 2 == 0;
        const auto look_up = [&](int l, auto fade) {
            Number values[FEATURES] = {};
            gather(sample, Own(x, Settings::level(l)), fade, values);
            put_all<EVEN>(sink, COLUMN + l * FEATURES, values);
        };
        sample.for_levels<LEVELS, true>(sample.first_level, sample.level_step, look_up, [&](int l) {
            const Number zeros[FEATURES] = {};
            put_all<EVEN>(sink, COLUMN + l * FEATURES, zeros);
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
            scatter(cell, level_cotangent(g, COLUMN + l * FEATURES, fade).at, sample.in_batch,
                    [&](int part, const auto& corner, const auto& shares) {
                        target.template add<Settings::ALIGNMENT>(part, cell.index(corner), shares);
                    });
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

    template <class Fade>
    static DEVICE void gather(const Sample& sample, const Own& cell, Fade fade, Number (&values)[FEATURES]) {
        #pragma unroll (Own::UNROLL)
        for (int number = 0; number < Own::CORNERS; ++number) {
            const auto corner = cell.corner(number);
            Entry entry;
            sample.arguments.parameters.get<Settings::ALIGNMENT>(cell.index(corner), entry);
            const Number weight = cell.weight(corner);
            #pragma unroll (unroll_up_to(40, FEATURES))
            for (int f = 0; f < FEATURES; ++f) values[f] += weight * entry[f];
        }
        #pragma unroll (unroll_up_to(40, FEATURES))
        for (int f = 0; f < FEATURES; ++f) values[f] = sum_parts_across<Own::SIDES>(values[f]) * fade;
    }

    static DEVICE void add_slopes(const Sample& sample, const Own& cell, const LevelCotangent& g,
                                  Number (&sums)[DIMS]) {
        #pragma unroll (Own::UNROLL)
        for (int number = 0; number < Own::CORNERS; ++number) {
            const auto corner = cell.corner(number);
            Entry entry;
            sample.arguments.parameters.get<Settings::ALIGNMENT>(cell.index(corner), entry);
            Number pull = g.at[0] * entry[0];
            #pragma unroll (unroll_up_to(40, FEATURES))
            for (int f = 1; f < FEATURES; ++f) pull += g.at[f] * entry[f];
            pull = pull * Real(cell.level.scale);
            #pragma unroll (unroll_up_to(40, DIMS))
            for (int d = 0; d < DIMS; ++d) sums[d] += pull * cell.weight(corner, d);
        }
    }
};
