// Where the shares of a table's gradient go. A target adds N values at an index that is a multiple of ALIGNMENT.
//
// Float additions depend on their order, and integer ones do not. So a deterministic gradient takes three launches:
// one finds the largest share, one sums the shares in 64-bit fixed point, and fixed_to_float.cu adds up the result.
#pragma once
#include "fields/numbers.cuh"

struct FloatSums {
    using Arguments = Parts<Real*>;
    const Arguments& gradient;

    DEVICE explicit FloatSums(const Arguments& gradient) : gradient(gradient) {}
    DEVICE void finish() const {}

    template <int ALIGNMENT, int N>
    DEVICE void add(int part, int64 index, const Real (&shares)[N]) const {
        #pragma unroll
        for (int first = 0; first < N; first += ALIGNMENT) {
            Vector<Real, ALIGNMENT> piece;
            #pragma unroll
            for (int i = 0; i < ALIGNMENT; ++i) piece[i] = shares[first + i];
            atomic_add(gradient[part] + index + first, piece);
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
    using Arguments = FixedPoint;
    const FixedPoint& fixed;
    Parts<int> largest = {};

    DEVICE explicit LargestShare(const FixedPoint& fixed) : fixed(fixed) {}

    template <int ALIGNMENT, int N>
    DEVICE void add(int part, int64, const Real (&shares)[N]) {
        Real size = 0;
        #pragma unroll
        for (int i = 0; i < N; ++i) size += fabs(shares[i]);  // Unlike fmax, a sum keeps a NaN.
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
