// The ways to reduce. A quad's elements combine as Terms, and quads as Totals.
#pragma once
#include "arrays/functions.cuh"

// Totals in double keep a long sum accurate, and cost one addition for each quad.
template <class Output>
struct Sum {
    using Term = Value<Output>;
    using Total = Choose<is_float<Output>, double, Term>;

    static DEVICE Total identity() { return 0; }
    template <class T> static DEVICE T combine(T a, T b) { return a + b; }
};

template <class Output, bool LARGEST>
struct Extreme {
    using Term = Value<Output>;
    using Total = Term;

    static DEVICE Total identity() {
        if constexpr (is_float<Term>) return bit_cast<float>(LARGEST ? 0xff800000u : 0x7f800000u);
        else if constexpr (Term(-1) > Term(0)) return LARGEST ? Term(0) : Term(-1);
        else return Term((1ULL << (8 * sizeof(Term) - 1)) - (LARGEST ? 0 : 1));
    }

    static DEVICE Term combine(Term a, Term b) { return LARGEST ? largest(a, b) : smallest(a, b); }
};

template <class Output> using Max = Extreme<Output, true>;
template <class Output> using Min = Extreme<Output, false>;
