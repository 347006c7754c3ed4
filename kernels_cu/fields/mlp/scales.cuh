// Derivatives do not fit the range of float16, so each part of each row is stored divided by a power of two of its own.
// A layer is linear, so the scales pass through it unchanged; an activation mixes parts, and works on true values.
// The forward pass takes its scales from the features, and the backward pass from the output's deltas. The real part's
// forward scale is 1, but for rows that are small throughout, as on fresh tables.
//
// Generated: Activation, GROWTH_BITS, SMALL_ROW_SIZE, HAS_BIAS.
#pragma once
#include "fields/mlp/blocks.cuh"

// A row's largest stored value starts at 4 to 8. It can grow 8,000 times before it overflows, and shrink 65,000 times
// before it loses precision.
constexpr float STORED_SIZE = 4;
constexpr float SMALLEST_SCALE = 0x1p-100f, LARGEST_SCALE = 0x1p100f;

constexpr bool CURVED = Activation::CURVATURE > 0;

// A curved network that steepens k times multiplies a part of degree n by k^n, so those parts start lower.
constexpr float stored_size(int part) { return STORED_SIZE / (1 << GROWTH_BITS * degree(part)); }

// A bias's gradient multiplies deltas by this scale, as by a 16-bit factor, and then by its inverse.
constexpr bool SCALES_VALUES = SCALED && SMALL_ROW_SIZE > 0;
constexpr bool SCALES_BIASES = SCALES_VALUES && HAS_BIAS;
constexpr float SMALLEST_REAL_SCALE = HAS_BIAS ? 0x1p-12f : 0x1p-32f;

// An infinite value stays infinite under the largest scale, and fmaxf ignores a NaN: both reach the gradient.
DEVICE float power_of_two_within(float size, float lowest, float highest) {
    return bit_cast<float>(bit_cast<uint32>(fminf(fmaxf(size, lowest), highest)) & 0x7f800000);
}

DEVICE float inverse_of_scale(float scale) { return bit_cast<float>(0x7f000000 - bit_cast<uint32>(scale)); }

// The scales of the two rows that a lane has of a tile.
struct Scales {
    Number rows[2];

    DEVICE NumberPair true_values(const NumberPair& stored, int quarter) const {
        return times(stored, rows[quarter % 2]);
    }

    DEVICE NumberPair stored_values(const NumberPair& values, int quarter) const {
        return times(values, Number::from_parts([&](int part) { return inverse_of_scale(rows[quarter % 2][part]); }));
    }

    // Of a forward pass's values, in the upper (0) or lower (1) of the lane's rows.
    DEVICE float inverse_of_real(int half) const { return SCALES_VALUES ? inverse_of_scale(rows[half][0]) : 1; }

    // Takes part in choosing the scales: until then, `rows` holds the largest magnitudes seen.
    DEVICE void observe(const NumberPair& values, int quarter) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            Real& size = rows[quarter % 2][part];
            size = fmax(size, fmax(fabs(values[0][part]), fabs(values[1][part])));
        }
    }

    DEVICE void choose_for_features(float largest_bias) {
        #pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float size = SCALES_VALUES ? fmaxf(max_across<4>(rows[half][0]), largest_bias) : 0;
            rows[half][0] = size ? power_of_two_within(size / float(SMALL_ROW_SIZE), SMALLEST_REAL_SCALE, 1) : 1;
        }
        choose<true, CURVED>(*this);
    }

    DEVICE void choose_for_deltas(const Scales& forward) { choose<false, CURVED>(forward); }
    DEVICE void choose_without_room() { choose<false, false>(*this); }

    template <bool FEATURES>
    static DEVICE Scales load(const RowValues& values, int64 tile) {
        Scales scales{values.get(tile * BLOCK + row_in_block(0)), values.get(tile * BLOCK + row_in_block(1))};
        if (FEATURES && !SCALES_VALUES) scales.rows[0][0] = scales.rows[1][0] = 1;
        return scales;
    }

    DEVICE void save(const RowValues& values, int64 tile) const {
        #pragma unroll
        for (int i = 0; i < 2 * PARTS; ++i) {
            if (SCALED && lane_id() % 4 == 0) values.at(tile * BLOCK + row_in_block(i % 2), i / 2) = rows[i % 2][i / 2];
        }
    }

private:
    static DEVICE NumberPair times(const NumberPair& values, const Number& factors) {
        if constexpr (!SCALED) return values;
        else return {times_by_part(values[0], factors), times_by_part(values[1], factors)};
    }

    // With ROOM, a part also holds what activations will add to it: products of a lower part with one of the features.
    template <bool FEATURES, bool ROOM>
    DEVICE void choose(const Scales& forward) {
        #pragma unroll
        for (int i = 0; i < 2 * PARTS; ++i) {
            const int row = i / PARTS, part = i % PARTS;
            if (!SCALED) rows[row][part] = 1;
            if (!SCALED || (FEATURES && part == 0)) continue;
            float size = max_across<4>(rows[row][part]);
            #pragma unroll
            for (int factor = 1; factor < PARTS; ++factor) {
                const int lower = quotient(part, factor);
                if (ROOM && lower >= int(FEATURES)) {
                    const float stored = Activation::CURVATURE * stored_size(lower) * stored_size(factor);
                    size = fmaxf(size, stored * rows[row][lower] * forward.rows[row][factor]);
                }
            }
            rows[row][part] = power_of_two_within(size / stored_size(ROOM ? part : 0), SMALLEST_SCALE, LARGEST_SCALE);
        }
    }
};

// The top part of a weight gradient sums, over rows and parts, a delta's part times the complementary part of the
// layer's input. This is the scale of each such term.
// Rows are brought to the largest one's scale before they are summed.
DEVICE Scales term_scales(const Scales& forward, const Scales& backward) {
    Scales terms;
    #pragma unroll
    for (int i = 0; i < 2 * PARTS; ++i) {
        const int row = i / PARTS, part = i % PARTS;
        terms.rows[row][part] = fminf(backward.rows[row][part] * forward.rows[row][quotient(TOP, part)], 0x1p126f);
    }
    return terms;
}

// With SCALES_BIASES, the row after the term scales has each row's input to the bias: a one, as it would be stored.
DEVICE void save_terms(const RowValues& values, int64 tile, const Scales& terms, const Scales& forward) {
    terms.save(values, tile);
    #pragma unroll
    for (int half = 0; SCALES_BIASES && half < 2; ++half) {
        if (lane_id() % 4 == 0) values.at(tile * BLOCK + row_in_block(half), PARTS) = forward.inverse_of_real(half);
    }
}

constexpr float SMALLEST_TERM_SCALE = 0x1p-126f;

// Each part may come from another loss, and some parameters are reached by one alone: biases behind ReLU, by a loss on
// the values. So each part is summed at a scale of its own, and the float32 sums are moved from one to the next.
constexpr bool PARTS_APART = SCALED && PARTS > 1;

// Near enough to the largest that the sums stay within float32's range at both.
DEVICE float part_scale(float own, float largest) { return fmaxf(fmaxf(own, largest * 0x1p-64f), SMALLEST_TERM_SCALE); }
