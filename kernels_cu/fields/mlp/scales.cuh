// Derivatives do not fit the range of float16, so each part of each row is stored divided by a power of two of its own.
// A layer is linear, so the scales pass through it unchanged; an activation mixes parts, and works on true values.
// The forward pass takes its scales from the features (the real part's is 1), the backward pass from the output's
// deltas.
//
// Generated: Activation.
#pragma once
#include "fields/mlp/blocks.cuh"

// A row's largest stored value starts at 4 to 8. It can grow 8,000 times before it overflows, and shrink 65,000 times
// before it loses precision.
constexpr float STORED_SIZE = 4;
constexpr float SMALLEST_SCALE = 0x1p-100f, LARGEST_SCALE = 0x1p100f;

constexpr bool CURVED = Activation::CURVATURE > 0;

// An infinite value stays infinite under the largest scale, and fmaxf ignores a NaN: both reach the gradient.
DEVICE float scale_for(float size) {
    const float clamped = fminf(fmaxf(size / STORED_SIZE, SMALLEST_SCALE), LARGEST_SCALE);
    return bit_cast<float>(bit_cast<uint32>(clamped) & 0x7f800000);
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

    // Takes part in choosing the scales: until then, `rows` holds the largest magnitudes seen.
    DEVICE void observe(const NumberPair& values, int quarter) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            Real& size = rows[quarter % 2][part];
            size = fmax(size, fmax(fabs(values[0][part]), fabs(values[1][part])));
        }
    }

    DEVICE void choose_for_features() { choose<true, CURVED>(*this); }
    DEVICE void choose_for_deltas(const Scales& forward) { choose<false, CURVED>(forward); }
    DEVICE void choose_without_room() { choose<false, false>(*this); }

    template <bool FEATURES>
    static DEVICE Scales load(const RowValues& values, int64 tile) {
        Scales scales{values.get(tile * BLOCK + row_in_block(0)), values.get(tile * BLOCK + row_in_block(1))};
        if (FEATURES) scales.rows[0][0] = scales.rows[1][0] = 1;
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
        constexpr float CROSS_TERM = Activation::CURVATURE * STORED_SIZE * STORED_SIZE;
        #pragma unroll
        for (int i = 0; i < 2 * PARTS; ++i) {
            const int row = i / PARTS, part = i % PARTS;
            if (!SCALED || (FEATURES && part == 0)) {
                rows[row][part] = 1;
                continue;
            }
            float size = max_across<4>(rows[row][part]);
            #pragma unroll
            for (int factor = 1; factor < PARTS; ++factor) {
                const int lower = quotient(part, factor);
                if (ROOM && lower >= int(FEATURES)) {
                    size = fmaxf(size, CROSS_TERM * rows[row][lower] * forward.rows[row][factor]);
                }
            }
            rows[row][part] = scale_for(size);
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

constexpr float SMALLEST_TERM_SCALE = 0x1p-126f;

// Each part may come from another loss, and some parameters are reached by one alone: biases behind ReLU, by a loss on
// the values. So each part is summed at a scale of its own, and the float32 sums are moved from one to the next.
constexpr bool PARTS_APART = SCALED && PARTS > 1;

// Near enough to the largest that the sums stay within float32's range at both.
DEVICE float part_scale(float own, float largest) { return fmaxf(fmaxf(own, largest * 0x1p-64f), SMALLEST_TERM_SCALE); }
