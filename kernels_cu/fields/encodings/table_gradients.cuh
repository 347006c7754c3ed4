// Where the shares of a table's gradient go. A target adds N values at an index that is a multiple of ALIGNMENT.
// One that SUMS has values of VALUE_BYTES, and one of its atomics carries up to WIDEST of them.
//
// Float additions depend on their order, and integer ones do not. So a deterministic gradient takes three launches:
// one finds the largest share, one sums the shares in 64-bit fixed point, and fixed_to_float.cu adds up the result.
//
// Generated: SOUNDS_ALARM.
#pragma once
#include "fields/numbers.cuh"

// Sums of shares below this cannot reach a size that an optimizer refuses, so it need not search the tables for one.
constexpr float LARGEST_HARMLESS_SHARE = 0x1p24f;

struct FloatSums {
    static constexpr bool SUMS = true;
    static constexpr int VALUE_BYTES = sizeof(Real), WIDEST = WIDEST_ATOMIC<Real>;

    struct Arguments {
        Parts<Real*> gradient;
        Real* alarm;  // With SOUNDS_ALARM, it is set if a share is not harmless. Nothing clears it.
    };

    const Arguments& args;
    Real size = 0;

    DEVICE explicit FloatSums(const Arguments& args) : args(args) {}

    DEVICE void finish() const {
        if (SOUNDS_ALARM && !(size < LARGEST_HARMLESS_SHARE)) *args.alarm = 1;
    }

    template <int ALIGNMENT, int N>
    DEVICE void add(int part, int64 index, const Real (&shares)[N]) {
        #pragma unroll
        for (int i = 0; i < N; ++i) size += fabs(shares[i]);  // Unlike fmax, a sum keeps a NaN.
        #pragma unroll
        for (int first = 0; first < N; first += ALIGNMENT) {
            Vector<Real, ALIGNMENT> piece;
            #pragma unroll
            for (int i = 0; i < ALIGNMENT; ++i) piece[i] = shares[first + i];
            atomic_add(args.gradient[part] + index + first, piece);
        }
    }
};

struct FixedPoint {
    Parts<int64*> sums;
    int* largest;         // For each part, the exponent field of its largest share as a double.
    int64 headroom_bits;  // No entry gets more than 2^headroom_bits shares.

    static constexpr int NOT_FINITE = 0x7ff;

    // A share times 2^shift is below 2^(62 - headroom_bits).
    DEVICE int shift(int part) const { return smaller(61 - int(headroom_bits) - (largest[part] - 1023), 1022); }
    static DEVICE double power_of_two(int exponent) { return bit_cast<double>(int64(exponent + 1023) << 52); }
};

struct LargestShare {
    static constexpr bool SUMS = false;
    using Arguments = FixedPoint;
    const FixedPoint& fixed;
    Parts<int> largest = {};

    DEVICE explicit LargestShare(const FixedPoint& fixed) : fixed(fixed) {}

    template <int ALIGNMENT, int N>
    DEVICE void add(int part, int64, const Real (&shares)[N]) {
        Real size = 0;
        #pragma unroll
        for (int i = 0; i < N; ++i) size += fabs(shares[i]);
        largest[part] = larger(largest[part], int(bit_cast<int64>(double(size)) >> 52 & FixedPoint::NOT_FINITE));
    }

    DEVICE void finish() const {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            if (!has_part(WANTED_DPARAMS, part)) continue;
            const int exponent = max_across(float(largest[part]));
            if (lane_id() == 0 && exponent > fixed.largest[part]) atomic_max(fixed.largest + part, exponent);
        }
    }
};

struct FixedPointSums {
    static constexpr bool SUMS = true;
    static constexpr int VALUE_BYTES = sizeof(int64), WIDEST = 1;
    using Arguments = FixedPoint;
    const FixedPoint& fixed;
    Parts<double> scales;

    DEVICE explicit FixedPointSums(const FixedPoint& fixed) : fixed(fixed) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) scales[part] = FixedPoint::power_of_two(fixed.shift(part));
    }

    template <int ALIGNMENT, int N>
    DEVICE void add(int part, int64 index, const Real (&shares)[N]) const {
        #pragma unroll
        for (int i = 0; i < N; ++i) atomic_add(fixed.sums[part] + index + i, int64(rint(shares[i] * scales[part])));
    }

    DEVICE void finish() const {}
};
