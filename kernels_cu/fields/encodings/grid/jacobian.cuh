// A grid's slopes, which the pass that gives a gradient in x saves beside the features. That gradient, and the pass
// that trains on it, then read them in order, and gather nothing.
#pragma once
#include "fields/encodings/grid/cell.cuh"

// Two values in 32 bits: 12 for each, and a float's exponent that they share. The larger has float16's digits at any
// size. That range is needed, because a gradient in x can rest on a table whose features are lost beside the others.
struct SlopePair {
    static constexpr uint32 EXPONENT = 0x7f800000, DIGITS = 10;

    static DEVICE uint32 of(float first, float second) {
        const uint32 larger_exponent = larger(bit_cast<uint32>(first) & EXPONENT, bit_cast<uint32>(second) & EXPONENT);
        const uint32 unit = larger(larger_exponent, DIGITS + 1 << 23) - (DIGITS << 23);
        const float inverse = bit_cast<float>(0x7f000000 - unit);
        const auto units = [&](float value) { return uint32(smaller(floor_to_int(fma(value, inverse, 0.5f)), 2047)); };
        const uint32 kept_unit = larger_exponent == EXPONENT ? EXPONENT : unit;  // Neither is finite if one is not.
        return units(first) << 20 | units(second) << 20 >> 12 | kept_unit >> 23;
    }

    static DEVICE Vector<float, 2> times(uint32 pair, float factor) {
        const float unit = bit_cast<float>(pair << 24 >> 1) * factor;
        return {{(int(pair) >> 20) * unit, (int(pair << 12) >> 20) * unit}};
    }
};

// The slopes are per cell, with the level's weight in them.
template <class Settings>
struct SavedSlopes {
    static constexpr int DIMS = Settings::DIMS, FEATURES = Settings::FEATURES;

    const Sample& sample;

    DEVICE void put(int l, int d, const Number (&slopes)[FEATURES]) const {
        if (!sample.writes()) return;
        #pragma unroll
        for (int f = 0; f < FEATURES; f += 2) pair(l, d, f) = SlopePair::of(slopes[f][0], slopes[f + 1][0]);
    }

    // Calls visit(d, f, the slope of feature f along axis d of the unit cube).
    template <class Visit>
    DEVICE void for_each(int l, const Visit& visit) const {
        #pragma unroll
        for (int i = 0; i < DIMS * FEATURES; i += 2) {
            const auto slopes = SlopePair::times(pair(l, i / FEATURES, i % FEATURES), Settings::level(l).scale);
            visit(i / FEATURES, i % FEATURES, slopes[0]);
            visit(i / FEATURES, i % FEATURES + 1, slopes[1]);
        }
    }

private:
    DEVICE uint32& pair(int l, int d, int f) const {
        return sample.arguments.jacobian.pair(sample.row, (l * DIMS + d) * FEATURES + f).bits;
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
