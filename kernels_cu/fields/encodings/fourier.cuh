// Random Fourier features: sin(2π b·x) and cos(2π b·x) for each row b of a fixed matrix. A thread owns a point. A warp's
// threads all read the same entry of the matrix at once, which constant memory serves as one broadcast.
//
// Settings: BEGIN, DIMS, WAVES and entry(wave, d).
#pragma once
#include "fields/activations.cuh"
#include "fields/encodings/sample.cuh"

template <int DIMS>
struct FourierRow { float at[DIMS]; };

template <class Settings>
struct Fourier : WithoutParameters {
    static constexpr int DIMS = Settings::DIMS, WAVES = Settings::WAVES, WIDTH = 2 * WAVES;

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        if (!sample.in_first_slice()) return;
        const Inputs x(sample);
        #pragma unroll (unroll_up_to(32, WAVES))
        for (int wave = 0; wave < WAVES; ++wave) {
            const NumberPair values = sine_and_cosine(x.half_turns(wave));
            put_all<COLUMN % 2 == 0>(sink, COLUMN + 2 * wave, values.at);
        }
    }

    template <int COLUMN, class Cotangent, class InputGradient>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        const Inputs x(sample);
        Number sums[DIMS] = {};
        #pragma unroll 1
        for (int wave = 0; wave < WAVES; ++wave) {
            const NumberPair values = sine_and_cosine(x.half_turns(wave));
            const Number by_angle = g(COLUMN + 2 * wave) * values[1] - g(COLUMN + 2 * wave + 1) * values[0];
            #pragma unroll (UNROLL)
            for (int d = 0; d < DIMS; ++d) sums[d] += by_angle * Settings::entry(wave, d);
        }
        #pragma unroll (UNROLL)
        for (int d = 0; d < DIMS; ++d) dx.add(Settings::BEGIN + d, sums[d] * (2 * HALF_TURN));
    }

private:
    static constexpr int UNROLL = unroll_up_to(40, DIMS);
    static constexpr Real HALF_TURN = 3.141592653589793;

    struct Inputs {
        Number at[DIMS];

        DEVICE explicit Inputs(const Sample& sample) {
            #pragma unroll (UNROLL)
            for (int d = 0; d < DIMS; ++d) at[d] = sample.input(Settings::BEGIN + d);
        }

        DEVICE Number half_turns(int wave) const {
            Number turns{};
            #pragma unroll (UNROLL)
            for (int d = 0; d < DIMS; ++d) turns += at[d] * Settings::entry(wave, d);
            return turns * Real(2);
        }
    };

    // sinpi drops whole turns exactly, where sin would take a slow path for large angles.
    static DEVICE NumberPair sine_and_cosine(const Number& half_turns) {
        const Real sine = sinpi(half_turns[0]), cosine = cospi(half_turns[0]);
        Real of_sine[ORDER + 1], of_cosine[ORDER + 1];
        activations::sine_wave(sine, cosine, HALF_TURN, of_sine);
        activations::sine_wave(cosine, -sine, HALF_TURN, of_cosine);
        return {compose(of_sine, half_turns), compose(of_cosine, half_turns)};
    }
};
