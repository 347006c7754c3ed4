// Encodings whose every column is a function of one input.
#pragma once
#include "fields/encodings/bases.cuh"
#include "fields/encodings/sample.cuh"

// With GIVEN, the basis reads its inputs in the user's units, and not in the unit cube.
template <int BEGIN, int DIMS, class Basis, bool GIVEN>
struct PerInput : WithoutParameters {
    static constexpr int COUNT = Basis::COUNT, WIDTH = DIMS * COUNT;
    static constexpr int STEP = COUNT % 2 ? 1 : 2;  // Neighbouring columns share work, and a store.

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        if (!sample.in_first_slice()) return;
        for (int dim = 0; dim < DIMS; ++dim) {
            const Number x = input(sample, dim);
            #pragma unroll (unroll_up_to(32, COUNT / STEP))
            for (int k = 0; k < COUNT; k += STEP) {
                Number values[STEP];
                #pragma unroll
                for (int i = 0; i < STEP; ++i) values[i] = basis_function<Basis>(k + i, x);
                put_all<COLUMN % 2 == 0>(sink, COLUMN + dim * COUNT + k, values);
            }
        }
    }

    template <int COLUMN, class Cotangent, class InputGradient>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        #pragma unroll (unroll_up_to(8, DIMS))
        for (int dim = 0; dim < DIMS; ++dim) {
            const Number x = input(sample, dim);
            Number sum{};
            #pragma unroll (PARTS <= 2 ? STEP : 1)
            for (int k = 0; k < COUNT; ++k) sum += g(COLUMN + dim * COUNT + k) * basis_function<Basis, 1>(k, x);
            dx.add(BEGIN + dim, GIVEN ? Domain::gradient_to_unit(BEGIN + dim, sum) : sum);
        }
    }

private:
    static DEVICE Number input(const Sample& sample, int dim) {
        if constexpr (GIVEN) return sample.given_input(BEGIN + dim);
        else return sample.input(BEGIN + dim);
    }
};
