// Families of functions of one input. A basis fills d[n] with the n-th derivative at x of its column k, of COUNT.
//
// Generated: ROUNDS_FEATURES, which says that they are about to be rounded to 16 bits.
#pragma once
#include "fields/activations.cuh"

// The N-th derivative of column k, in the number type.
template <class Basis, int N = 0>
DEVICE Number basis_function(uint32 k, const Number& x) {
    Real d[N + ORDER + 1];
    Basis::derivatives(k, x[0], d);
    return compose(d + N, x);
}

DEVICE Real power_of_two(int exponent) { return bit_cast<float>((127 + exponent) << 23); }

template <class Scale, class Offset>
struct Identity {
    static constexpr int COUNT = 1;
    template <int N>
    static DEVICE void derivatives(int, Real x, Real (&d)[N]) {
        constexpr Real SCALE = Scale::VALUE, OFFSET = Offset::VALUE;
        activations::straight_line(OFFSET ? fma(x, SCALE, OFFSET) : x * SCALE, SCALE, d);
    }
};

template <int OCTAVES>
struct Frequency {
    static constexpr int COUNT = 2 * OCTAVES;
    template <int N>
    static DEVICE void derivatives(int k, Real x, Real (&d)[N]) {
        const Real rate = power_of_two(k / 2 - 1), turns = rate * x;  // That is exact, and so is dropping whole turns.
        const Real angle = (turns - rint(turns)) * Real(6.283185307179586);
        const Real sine = ROUNDS_FEATURES ? FastMath::sine(angle) : sinpi(2 * rate * x);
        const Real cosine = ROUNDS_FEATURES ? FastMath::cosine(angle) : cospi(2 * rate * x);
        activations::sine_wave(k % 2 ? cosine : sine, k % 2 ? -sine : cosine, rate * Real(6.283185307179586), d);
    }
};

// The remainder is exact, so points that are whole periods apart give the same bits, however far out they are.
template <int HARMONICS, class Period>
struct Periodic {
    static constexpr int COUNT = 2 * HARMONICS;
    template <int N>
    static DEVICE void derivatives(int k, Real x, Real (&d)[N]) {
        constexpr Real LENGTH = Period::VALUE;
        const Real signed_rest = fmod(x, LENGTH), rest = signed_rest < 0 ? signed_rest + LENGTH : signed_rest;
        const Real rate = (k / 2 + 1) * (2 / LENGTH), sine = sinpi(rate * rest), cosine = cospi(rate * rest);
        activations::sine_wave(k % 2 ? cosine : sine, k % 2 ? -sine : cosine, rate * Real(3.141592653589793), d);
    }
};

template <int OCTAVES>
struct TriangleWave {
    static constexpr int COUNT = OCTAVES;
    template <int N>
    static DEVICE void derivatives(int k, Real x, Real (&d)[N]) {
        // Whole turns go first, exactly, so that adding the phase loses nothing at high octaves.
        const Real rate = power_of_two(k - 1), turns = (rate * x - floor(rate * x)) + Real(0.25) * (k % 4);
        const Real from_middle = turns - floor(turns) - Real(0.5);
        activations::straight_line(4 * fabs(from_middle) - 1, from_middle < 0 ? -4 * rate : 4 * rate, d);
    }
};

// The mass that a quartic blob at x, and its copies at x ± 1, have in bin k. Python's OneBlobBasis defines WRAP.
template <int BINS, int WRAP>
struct OneBlob {
    static constexpr int COUNT = BINS;
    template <int N>
    static DEVICE void derivatives(uint32 k, Real x, Real (&d)[N]) {
        const bool wraps = WRAP && k % SPAN == SPAN - 1;
        if constexpr (BINS < 4) between_edges(k, wraps ? k + 1 - SPAN : k + 1, x, d);
        else from_three_bins(k, wraps, x, d);
        if (WRAP && k == BINS - 1) d[0] += 1;
        activations::speed_up(-BINS, d);
    }

private:
    static constexpr uint32 SPAN = WRAP ? WRAP : BINS, STRIDE = smaller(BINS, 8);

    template <int N>
    static DEVICE void between_edges(int left, int right, Real x, Real (&d)[N]) {
        activations::straight_line(0, 0, d);
        #pragma unroll
        for (int copy = -1; copy <= 1; ++copy) {
            Real lower[N], upper[N];
            mass_before(clamped(left + copy * BINS - x * BINS), lower);
            mass_before(clamped(right + copy * BINS - x * BINS), upper);
            #pragma unroll
            for (int n = 0; n < N; ++n) d[n] += upper[n] - lower[n];
        }
    }

    // The blob covers its own bin and the two beside it. Only the choice among those depends on k, so the compiler
    // shares the rest between all of a point's columns. Columns that are a multiple of STRIDE apart, as a lane's are in
    // a fragment, also share which of the three they could be.
    // A bin that wraps has minus the mass of the rest of its span.
    template <int N>
    static DEVICE void from_three_bins(uint32 k, bool wraps, Real x, Real (&d)[N]) {
        const Real bin = floor(x * BINS);
        Real left[N], right[N];
        mass_before(bin - x * BINS, left);
        mass_before(bin + 1 - x * BINS, right);
        const auto reached = [&](int offset, Real mass) {  // The copies reach bins -BINS to 2 BINS - 1.
            return fabs(bin + Real(offset - (BINS - 1) / 2.0)) > Real(1.5) * BINS ? 0 : mass;
        };
        const uint32 first = floor_to_int(bin) - 1u, ahead = k % STRIDE - first % STRIDE;
        // As `ahead % STRIDE`, in which the compiler would put all of k for its remainder, and then share nothing.
        const uint32 place = smaller(ahead, ahead + STRIDE);
        const bool is_covered = (first + place) % BINS / STRIDE == k / STRIDE;
        #pragma unroll
        for (int n = 0; n < N; ++n) {
            const Real masses[3] = {reached(-1, left[n]), reached(0, right[n] - left[n]),
                                    reached(1, (n == 0) - right[n])};
            Real own = 0, others = 0;
            #pragma unroll
            for (uint32 i = 0; i < 3; ++i) {
                if (i == place) own = masses[i];
                if ((first + i) % BINS - k / SPAN * SPAN < SPAN - 1) others -= masses[i];
            }
            d[n] = wraps ? others : is_covered ? own : 0;
        }
    }

    static DEVICE Real clamped(Real u) { return u < -1 ? -1 : u > 1 ? 1 : u; }

    // ½ + (15 u - 10 u³ + 3 u⁵) / 16, for u from -1 to 1. It is level outside.
    template <int N>
    static DEVICE void mass_before(Real u, Real (&d)[N]) {
        const Real s = u * u;
        const Real terms[6] = {
            8 + u * (15 + s * (3 * s - 10)), 15 * (1 - s) * (1 - s), 60 * u * (s - 1), 180 * s - 60, 360 * u, 360};
        #pragma unroll
        for (int n = 0; n < N; ++n) d[n] = n < 3 || (n < 6 && s < 1) ? terms[n % 6] * Real(0.0625) : 0;
    }
};
