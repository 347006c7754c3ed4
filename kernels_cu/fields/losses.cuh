// The named losses, for one element. A normaliser counts as a constant in the gradient.
#pragma once
#include "fields/numbers.cuh"

namespace losses {

struct Element { Real prediction, target, pdf, luminance; };
struct Result { Real value, gradient; };  // Both are still to be divided by the pdf and the number of elements.

constexpr Real FLOOR = 0.01;

DEVICE Result squared(const Element& e, Real normaliser) {
    const Real error = e.prediction - e.target, relative = error / normaliser;
    return {error * relative, 2 * relative};
}

DEVICE Result absolute(const Element& e, Real normaliser) {
    const Real error = e.prediction - e.target, slope = (error < 0 ? -1 : error >= 0 ? 1 : error) / normaliser;
    return {error * slope, slope};  // A NaN error gives a NaN slope, so that the step is skipped.
}

struct L2 {
    static DEVICE Result of(const Element& e) { return squared(e, 1); }
};

struct RelativeL2 {
    static DEVICE Result of(const Element& e) { return squared(e, e.prediction * e.prediction + FLOOR); }
};

struct RelativeL2Luminance {
    static DEVICE Result of(const Element& e) { return squared(e, e.luminance * e.luminance + FLOOR); }
};

struct L1 {
    static DEVICE Result of(const Element& e) { return absolute(e, 1); }
};

struct RelativeL1 {
    static DEVICE Result of(const Element& e) { return absolute(e, fabs(e.prediction) + FLOOR); }
};

struct MAPE {
    static DEVICE Result of(const Element& e) { return absolute(e, fabs(e.target) + FLOOR); }
};

struct SMAPE {
    static DEVICE Result of(const Element& e) { return absolute(e, (fabs(e.prediction) + fabs(e.target)) / 2 + FLOOR); }
};

struct CrossEntropy {
    static DEVICE Result of(const Element& e) { return {-e.target * log(e.prediction), -e.target / e.prediction}; }
};

struct Variance {
    static DEVICE Result of(const Element& e) {
        const Real ratio = e.target / e.prediction;
        return {e.target * (ratio - e.target / e.pdf), -ratio * ratio};
    }
};

// An output's share of the luminance. With six or more outputs, the second three are added to the first.
constexpr Real luminance_weight(int column, int n_outputs) {
    if (column >= smaller(n_outputs, n_outputs >= 6 ? 6 : 3)) return 0;
    return column % 3 == 0 ? 0.299 : column % 3 == 1 ? 0.587 : 0.114;
}

}  // namespace losses
