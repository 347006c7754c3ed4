// A grid's slopes, which the pass that gives a gradient in x saves beside the features. That gradient, and the pass
// that trains on it, then read them in order, and gather nothing.
#pragma once
#include "fields/encodings/grid/cell.cuh"

// The slopes are per cell, with the level's weight in them. A small feature may be lost beside a large one, but a
// gradient in x can rest on small slopes alone, so they have a GAIN in every model. With it, float16 keeps three digits
// for tables from 1e-5 to 4,000, and two at 1e-6.
template <class Settings>
struct SavedSlopes {
    static constexpr int DIMS = Settings::DIMS, FEATURES = Settings::FEATURES;
    static constexpr Real GAIN = 4;

    const Sample& sample;

    DEVICE void put(int l, int d, const Number (&slopes)[FEATURES]) const {
        if (!sample.writes()) return;
        #pragma unroll
        for (int f = 0; f < FEATURES; f += 2) {
            pair(l, d, f) = to_pair<Feature>(slopes[f][0] * GAIN, slopes[f + 1][0] * GAIN);
        }
    }

    // Calls visit(d, f, the slope of feature f along axis d of the unit cube).
    template <class Visit>
    DEVICE void for_each(int l, const Visit& visit) const {
        const Real factor = Settings::level(l).scale / GAIN;
        #pragma unroll
        for (int i = 0; i < DIMS * FEATURES; i += 2) {
            const auto slopes = unpack(pair(l, i / FEATURES, i % FEATURES));
            visit(i / FEATURES, i % FEATURES, slopes[0] * factor);
            visit(i / FEATURES, i % FEATURES + 1, slopes[1] * factor);
        }
    }

private:
    DEVICE Pair<Feature>& pair(int l, int d, int f) const {
        return sample.arguments.jacobian.pair(sample.row, (l * DIMS + d) * FEATURES + f);
    }
};

// Stands in for a grid whose slopes are saved. A thread owns a row.
template <class Settings>
struct GridFromSlopes {
    static constexpr int DIMS = Settings::DIMS, FEATURES = Settings::FEATURES, LEVELS = Settings::LEVELS;
    static constexpr int WIDTH = LEVELS * FEATURES;

    // Only the ε parts are right. The sink drops the real ones, which are saved already.
    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        const Point<Settings> x(sample.arguments, sample.row);
        #pragma unroll 4
        for (int l = sample.first_level; l < LEVELS; l += sample.level_step) {
            Number values[FEATURES] = {};
            SavedSlopes<Settings>{sample}.for_each(l, [&](int d, int f, Real slope) { values[f] += x.at[d] * slope; });
            put_all<COLUMN % 2 == 0>(sink, COLUMN + l * FEATURES, values);
        }
    }

    template <int COLUMN, class Cotangent, class InputGradient>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        Number sums[DIMS] = {};
        #pragma unroll 4
        for (int l = 0; l < LEVELS; ++l) {
            SavedSlopes<Settings>{sample}.for_each(
                l, [&](int d, int f, Real slope) { sums[d] += g(COLUMN + l * FEATURES + f) * slope; });
        }
        #pragma unroll
        for (int d = 0; d < DIMS; ++d) dx.add(Settings::BEGIN + d, sums[d]);
    }
};
