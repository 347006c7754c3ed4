// Encodings whose every column is a function of one input. A basis fills d[n] with the n-th derivative of its column k.
#pragma once
#include "fields/activations.cuh"
#include "fields/encodings/sample.cuh"

template <int BEGIN, int DIMS, class Basis>
struct PerInput : WithoutParameters {
    static constexpr int COUNT = Basis::COUNT, WIDTH = DIMS * COUNT;
    static constexpr int STEP = COUNT % 2 ? 1 : 2;  // Neighbouring columns share work, and a store.

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        if (!sample.in_first_slice()) return;
        for (int dim = 0; dim < DIMS; ++dim) {
            const Number x = sample.input(BEGIN + dim);
            #pragma unroll (unroll_up_to(32, COUNT / STEP))
            for (int k = 0; k < COUNT; k += STEP) {
                Number values[STEP];
                #pragma unroll
                for (int i = 0; i < STEP; ++i) values[i] = derivative<0>(k + i, x);
                put_all<COLUMN % 2 == 0>(sink, COLUMN + dim * COUNT + k, values);
            }
        }
    }

    template <int COLUMN, class Cotangent>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        #pragma unroll (unroll_up_to(8, DIMS))
        for (int dim = 0; dim < DIMS; ++dim) {
            const Number x = sample.input(BEGIN + dim);
            Number sum{};
            #pragma unroll (PARTS <= 2 ? STEP : 1)
            for (int k = 0; k < COUNT; ++k) sum += g(COLUMN + dim * COUNT + k) * derivative<1>(k, x);
            dx[BEGIN + dim] += sum;
        }
    }

private:
    template <int N>
    static DEVICE Number derivative(int k, const Number& x) {
        Real d[N + ORDER + 1];
        Basis::derivatives(k, x[0], d);
        return compose(d + N, x);
    }
};

DEVICE Real power_of_two(int exponent) { return bit_cast<float>((127 + exponent) << 23); }

template <class Scale, class Offset>
struct Identity {
    static constexpr int COUNT = 1;
    template <int N>
    static DEVICE void derivatives(int, Real x, Real (&d)[N]) {
        activations::straight_line(x * Real(Scale::VALUE) + Real(Offset::VALUE), Scale::VALUE, d);
    }
};

template <int OCTAVES>
struct Frequency {
    static constexpr int COUNT = 2 * OCTAVES;
    template <int N>
    static DEVICE void derivatives(int k, Real x, Real (&d)[N]) {
        const Real rate = power_of_two(k / 2), sine = sinpi(rate * x), cosine = cospi(rate * x);  // rate x is exact.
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

// The mass that a quartic blob at x, wrapped around the unit interval, has in bin k. cupynn/fields/model.py defines WRAP.
template <int BINS, int WRAP>
struct OneBlob {
    static constexpr int COUNT = BINS;
    template <int N>
    static DEVICE void derivatives(int k, Real x, Real (&d)[N]) {
        Real left[N], right[N];
        mass_before(k, x, left);
        mass_before(WRAP ? k - k % larger(WRAP, 1) + (k + 1) % larger(WRAP, 1) : k + 1, x, right);
        #pragma unroll
        for (int n = 0; n < N; ++n) d[n] = right[n] - left[n];
        if (WRAP && k == BINS - 1) d[0] += 1;
    }

private:
    // Of the blob's three copies, only the nearest can reach the edge, unless one bin spans the whole interval.
    template <int N>
    static DEVICE void mass_before(int edge, Real x, Real (&d)[N]) {
        const Real distance = edge * (Real(1) / BINS) - x;
        const Real nearest = distance < Real(-0.5) ? 1 : distance > Real(0.5) ? -1 : 0;
        activations::straight_line(BINS > 1 ? 1 - nearest : 0, 0, d);
        if constexpr (BINS > 1) {
            add_copy(BINS * (distance + nearest), d);
        } else {
            #pragma unroll
            for (int shift = -1; shift <= 1; ++shift) add_copy(distance + shift, d);
        }
        activations::speed_up(-BINS, d);
    }

    // ½ + (15 u - 10 u³ + 3 u⁵) / 16 between -1 and 1, and level outside.
    template <int N>
    static DEVICE void add_copy(Real unclamped, Real (&d)[N]) {
        const Real u = unclamped < -1 ? -1 : unclamped > 1 ? 1 : unclamped, s = u * u;
        const Real terms[6] = {8 + u * (15 + s * (3 * s - 10)), 15 * (1 - s) * (1 - s), 60 * u * (s - 1), 180 * s - 60, 360 * u, 360};
        #pragma unroll
        for (int n = 0; n < smaller(N, 6); ++n) d[n] += n < 3 || s < 1 ? terms[n] * Real(0.0625) : 0;
    }
};
