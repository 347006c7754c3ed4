// An activation fills d[n] with its n-th derivative at a real point, for any N. `Math` is FastMath or ExactMath.
// CURVATURE is the size of f'' relative to f', which the choice of scales leaves room for.
#pragma once
#include "fields/numbers.cuh"

// e^y - 1, for y from -700 to 0: 2^n times a Taylor series of the rest, which is within half of ln 2.
DEVICE double decay_minus_one(double y) {
    constexpr double ROUNDER = 0x1.8p52;  // A sum with this has the nearest integer in its last bits.
    const double shifted = fma(y, 1.4426950408889634, ROUNDER), n = shifted - ROUNDER;
    const double rest = fma(n, -2.3190468138462996e-17, fma(n, -0.6931471805599453, y));
    double coefficient = 1 / 6227020800.0, sum = coefficient;
    #pragma unroll
    for (int power = 13; power > 2; --power) sum = fma(sum, rest, coefficient *= power);
    const double scale = bit_cast<double>((bit_cast<uint64>(shifted) + 1023) << 52);
    return fma(scale, fma(rest * rest, sum, rest), scale - 1);
}

// To within three units in the last place. CUDA's own has several branches, so it takes four times the instructions,
// and a lane's neurons cannot overlap.
DEVICE double tanh_of(double x) {
    const double less = decay_minus_one(fabs(x) > 20 ? -40 : -2 * fabs(x)), divisor = less + 2;
    const double guess = approximate_reciprocal(float(divisor)), miss = fma(-divisor, guess, 1.0);
    const double inverse = fma(guess, miss, guess), rough = less * inverse;
    return copysign(fma(fma(-divisor, rough, less), inverse, rough), x);
}

DEVICE float tanh_of(float x) { return tanh(x); }

struct ExactMath {
    static DEVICE Real exponential(Real x, Real rate = 1) { return exp(rate * x); }
    static DEVICE Real log_one_plus(Real x, Real factor) { return log1p(x) * factor; }
    static DEVICE Real reciprocal(Real x) { return 1 / x; }
    static DEVICE Real inverse_root(Real x) { return rsqrt(x); }
    static DEVICE Real hyperbolic_tangent(Real x) { return tanh_of(x); }
    static DEVICE Real sine(Real x) { return sin(x); }
    static DEVICE Real cosine(Real x) { return cos(x); }
    static DEVICE Real normal_tail(Real x) { return Real(0.5) * erfc(x * Real(0.7071067811865476)); }
};

// For results that are about to be rounded to 16 bits.
struct FastMath {
    // A constant `rate` or `factor` joins the change of base, and so costs nothing.
    static DEVICE float exponential(float x, float rate = 1) { return approximate_exp2(x * (rate * 1.44269504f)); }
    static DEVICE float log_one_plus(float x, float factor) {
        return approximate_log2(1 + x) * (factor * 0.693147181f);
    }
    static DEVICE float reciprocal(float x) { return approximate_reciprocal(x); }
    static DEVICE float inverse_root(float x) { return approximate_rsqrt(x); }
    static DEVICE float hyperbolic_tangent(float x) { return approximate_tanh(x); }
    // The instruction's error is absolute, and would swamp the sine of a tiny angle, which is that angle to 3e-6.
    static DEVICE float sine(float x) { return fabs(x) < 0x1p-8f ? x : approximate_sin(x); }
    static DEVICE float cosine(float x) { return approximate_cos(x); }

    // The chance that a normal variable exceeds x ≥ 0, to 1e-7 (Abramowitz and Stegun, 26.2.17).
    static DEVICE float normal_tail(float x) {
        const float t = reciprocal(1 + 0.2316419f * x);
        const float sum = 0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.821256f + t * 1.3302744f)));
        return exponential(-0.5f * x * x) * 0.39894228f * t * sum;
    }
};

namespace activations {

template <int N>
DEVICE void straight_line(Real value, Real slope, Real (&d)[N]) {
    #pragma unroll
    for (int n = 0; n < N; ++n) d[n] = n == 0 ? value : n == 1 ? slope : 0;
}

// Where f' = a + b f - f², Leibniz's rule gives every further derivative. `bend` is b - 2f, that is f'' / f'.
template <int N>
DEVICE void logistic_curve(Real value, Real slope, Real bend, Real (&d)[N]) {
    straight_line(value, slope, d);
    #pragma unroll
    for (int n = 1; n + 1 < N; ++n) {
        d[n + 1] = bend * d[n];
        int binomial = 1;
        #pragma unroll
        for (int k = 1; k < n; ++k) {
            binomial = binomial * (n - k + 1) / k;
            d[n + 1] -= binomial * d[k] * d[n - k];
        }
    }
}

// Turns the derivatives of f at a point into those of x -> f(rate x).
template <int N>
DEVICE void speed_up(Real rate, Real (&d)[N]) {
    Real power = 1;
    #pragma unroll
    for (int n = 1; n < N; ++n) d[n] *= power *= rate;
}

template <int N>
DEVICE void sine_wave(Real sine, Real cosine, Real rate, Real (&d)[N]) {
    #pragma unroll
    for (int n = 0; n < N; ++n) d[n] = (n & 2 ? -1 : 1) * (n & 1 ? cosine : sine);
    speed_up(rate, d);
}

struct None {
    static constexpr float CURVATURE = 0;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) { straight_line(x, 1, d); }
};

struct ReLU {
    static constexpr float CURVATURE = 0;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) { straight_line(x < 0 ? 0 : x, x > 0, d); }
};

struct LeakyReLU {
    static constexpr float CURVATURE = 0;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) {
        const Real slope = x > 0 ? 1 : Real(0.01);
        straight_line(slope * x, slope, d);
    }
};

struct Exponential {
    static constexpr float CURVATURE = 1;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) {
        #pragma unroll
        for (int n = 0; n < N; ++n) d[n] = n ? d[0] : Math::exponential(x);
    }
};

template <class Omega>
struct Sine {
    static constexpr Real OMEGA = Omega::VALUE;
    static constexpr float CURVATURE = OMEGA < 0 ? -OMEGA : OMEGA;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) {
        sine_wave(Math::sine(OMEGA * x), Math::cosine(OMEGA * x), OMEGA, d);
    }
};

struct Sigmoid {
    static constexpr float CURVATURE = 1;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) { from_decay<Math>(x, Math::exponential(-fabs(x)), d); }

    // From e^-|x| and the sign of x. The sigmoids of |x| and -|x| neither overflow nor cancel.
    template <class Math, int N>
    static DEVICE void from_decay(Real x, Real decay, Real (&d)[N]) {
        const Real upper = Math::reciprocal(1 + decay), lower = decay * upper;
        const Real value = x < 0 ? lower : upper;
        logistic_curve(value, upper * lower, 1 - 2 * value, d);
    }
};

struct Tanh {
    static constexpr float CURVATURE = 1;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) {
        const Real value = Math::hyperbolic_tangent(x);
        logistic_curve(value, 1 - value * value, -2 * value, d);
    }
};

struct SiLU {
    static constexpr float CURVATURE = 1;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) {
        Real gate[N];
        Sigmoid::derivatives<Math>(x, gate);
        #pragma unroll
        for (int n = 0; n < N; ++n) d[n] = n ? x * gate[n] + n * gate[n - 1] : x * gate[0];
    }
};

// x Φ(x), where Φ is the normal distribution function. Φ'' = -x Φ' gives Φ's further derivatives.
struct GELU {
    static constexpr float CURVATURE = 1;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) {
        const Real tail = Math::normal_tail(fabs(x));
        Real previous = x < 0 ? tail : 1 - tail;
        Real current = Math::exponential(Real(-0.5) * fabs(x) * fabs(x)) * Real(0.3989422804014327);
        d[0] = x * previous;
        #pragma unroll
        for (int n = 1; n < N; ++n) {
            d[n] = x * current + n * previous;
            const Real next = -x * current - (n - 1) * previous;
            previous = current, current = next;
        }
    }
};

template <class Beta>
struct Softplus {
    static constexpr Real BETA = Beta::VALUE;
    static constexpr float CURVATURE = BETA / 4;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) {
        Real slope[N];
        const Real decay = Math::exponential(-fabs(x), BETA);
        Sigmoid::from_decay<Math>(x, decay, slope);
        speed_up(BETA, slope);
        d[0] = fmax(x, Real(0)) + Math::log_one_plus(decay, 1 / BETA);
        #pragma unroll
        for (int n = 1; n < N; ++n) d[n] = slope[n - 1];
    }
};

// (y + sqrt(y² + 4)) / 20 at y = 10 x.
struct Squareplus {
    static constexpr float CURVATURE = 2.5;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) {
        const Real y = 10 * x, inverse_root = Math::inverse_root(y * y + 4), inverse = inverse_root * inverse_root;
        const Real far = fabs(y) + (y * y + 4) * inverse_root;
        const Real sum = y < 0 ? 4 * Math::reciprocal(far) : far;  // y + root, which would cancel below zero.
        straight_line(sum * Real(0.05), sum * inverse_root * Real(0.05), d);
        #pragma unroll
        for (int n = 2; n < N; ++n) {  // (y² + 4) f''' = -3 y f'', differentiated n - 3 times.
            d[n] = n == 2 ? Real(0.2) * inverse * inverse_root
                          : -inverse * ((2 * n - 3) * y * d[n - 1] + (n - 3) * (n - 1) * d[n - 2]);
        }
        speed_up(10, d);
    }
};

}  // namespace activations

template <class Function> constexpr Real PERIOD = 0;
template <class Omega> constexpr Real PERIOD<activations::Sine<Omega>> = 6.283185307179586 / Omega::VALUE;

template <class Function, class Math>
struct Activated {
    Number value;

    DEVICE explicit Activated(const Number& z) : z(z) {
        Function::template derivatives<Math>(z[0], d);
        value = compose(d, z);
    }

    // The gradient at z, given the one at the value.
    DEVICE Number pull(const Number& gradient) const {
        if constexpr (Function::CURVATURE == 0) return gradient * d[1];
        else return gradient * compose(d + 1, z);
    }

private:
    Number z;
    Real d[ORDER + 2];
};
