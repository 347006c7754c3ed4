// Real spherical harmonics as polynomials in (x, y, z) = 2 input - 1, which is not normalised.
#pragma once
#include "fields/encodings/sample.cuh"

// From one band of an order to the next: P(l + 1) = ahead z P(l) - back P(l - 1). The roots in these come from a table,
// since the compiler would leave them to every thread.
struct LegendreStep { Real ahead, back; };

// Settings: BEGIN, DEGREE, first_band(order) and step(band, order).
template <class Settings>
struct SphericalHarmonics : WithoutParameters {
    static constexpr int BEGIN = Settings::BEGIN, DEGREE = Settings::DEGREE, WIDTH = DEGREE * DEGREE;

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        if (!sample.in_first_slice()) return;
        const Number inputs[3] = {sample.input(BEGIN), sample.input(BEGIN + 1), sample.input(BEGIN + 2)};
        for_each_harmonic(inputs, [&](int column, const Number& value) { sink.put(COLUMN + column, value); });
    }

    // One more ε along an axis gives that column of the Jacobian.
    template <int COLUMN, class Cotangent, class InputGradient>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        #pragma unroll (unroll_up_to(3, 3))
        for (int axis = 0; axis < 3; ++axis) {
            Dual<Number> inputs[3];
            #pragma unroll
            for (int i = 0; i < 3; ++i) inputs[i] = {{}, sample.input(BEGIN + i), Number::constant(i == axis)};
            Number sum{};
            for_each_harmonic(
                inputs, [&](int column, const Dual<Number>& value) { sum += g(COLUMN + column) * value.epsilon; });
            dx.add(BEGIN + axis, sum);
        }
    }

private:
    // Column l² + l ± a is a constant, times the a-th derivative of Legendre's P_l at z, times Re or Im (x + iy)^a.
    template <class T, class Visit>
    static DEVICE void for_each_harmonic(const T (&inputs)[3], const Visit& visit) {
        constexpr int UNROLL = PARTS == 1 ? DEGREE : 1;
        const T x = inputs[0] * Real(2) + Real(-1), y = inputs[1] * Real(2) + Real(-1),
                z = inputs[2] * Real(2) + Real(-1);
        T real = T::constant(1), imaginary{};
        #pragma unroll (UNROLL)
        for (int a = 0; a < DEGREE; ++a) {
            T legendre = T::constant(Settings::first_band(a)), previous{};
            #pragma unroll (UNROLL)
            for (int l = a; l < DEGREE; ++l) {
                visit(l * l + l + a, legendre * real);
                if (a) visit(l * l + l - a, legendre * imaginary);
                const LegendreStep step = Settings::step(l, a);
                const T next = z * legendre * step.ahead - previous * step.back;
                previous = legendre;
                legendre = next;
            }
            const T turned = real * x - imaginary * y;
            imaginary = real * y + imaginary * x;
            real = turned;
        }
    }
};
