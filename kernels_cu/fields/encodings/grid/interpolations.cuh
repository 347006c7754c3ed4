// The weights of the TAPS vertices around a point along one axis, from vertex FIRST relative to its cell, and their
// slopes; t is the position in the cell.
#pragma once
#include "fields/numbers.cuh"

namespace interpolations {

struct Nearest {
    static constexpr int TAPS = 1, FIRST = 0;
    static DEVICE Number weight(int, const Number&) { return Number::constant(1); }
    static DEVICE Number slope(int, const Number&) { return {}; }
};

struct Linear {
    static constexpr int TAPS = 2, FIRST = 0;
    static DEVICE Number weight(int tap, const Number& t) { return select(tap, t, 1 - t); }
    static DEVICE Number slope(int tap, const Number&) { return Number::constant(tap ? 1 : -1); }
};

struct Smoothstep {
    static constexpr int TAPS = 2, FIRST = 0;

    static DEVICE Number weight(int tap, const Number& t) {
        Number rest = t * Real(-2);
        rest[0] = fma(t[0], Real(-2), Real(3));  // The compiler would double t by a sum, and then need another.
        return Linear::weight(tap, t * t * rest);
    }

    static DEVICE Number slope(int tap, const Number& t) { return t * (1 - t) * Real(tap ? 6 : -6); }
};

// The uniform B-spline, which is symmetric: taps 2 and 3 are taps 1 and 0 at 1 - t.
struct Cubic {
    static constexpr int TAPS = 4, FIRST = -1;

    static DEVICE Number weight(int tap, const Number& t) {
        const Number s = select(tap % 2, t, 1 - t);
        const bool inner = tap == 1 || tap == 2;
        return s * s * (s * (inner ? Real(0.5) : Real(1) / 6) + Real(inner ? -1 : 0)) + (inner ? Real(2) / 3 : Real(0));
    }

    static DEVICE Number slope(int tap, const Number& t) {
        const Number s = select(tap % 2, t, 1 - t);
        const bool inner = tap == 1 || tap == 2;
        return s * (s * Real(inner ? 1.5 : 0.5) + Real(inner ? -2 : 0)) * Real(tap % 2 ? 1 : -1);
    }
};

}  // namespace interpolations
