// The number types. A field's forward and backward passes are written once, over `Number`, and the choice of that
// type is the choice of derivative. Parts are ordered as in cupynn/fields/calculus/numbers.py.
//
// Generated: Real, SLOPES, DUALS.
#pragma once
#include "common.cuh"

// What all the types share: they are arrays of parts, and add and scale part by part.
template <class Self>
struct Linear {
    DEVICE Real& operator[](int part) { return reinterpret_cast<Real*>(this)[part]; }
    DEVICE Real operator[](int part) const { return reinterpret_cast<const Real*>(this)[part]; }

    template <class PartAt>
    static DEVICE Self from_parts(const PartAt& part_at) {
        Self result;
        #pragma unroll
        for (int part = 0; part < int(sizeof(Self) / sizeof(Real)); ++part) result[part] = part_at(part);
        return result;
    }

    static DEVICE Self constant(Real value) { return from_parts([&](int i) { return i ? Real(0) : value; }); }

    friend DEVICE Self operator+(const Self& a, const Self& b) {
        return from_parts([&](int i) { return a[i] + b[i]; });
    }
    friend DEVICE Self operator-(const Self& a, const Self& b) {
        return from_parts([&](int i) { return a[i] - b[i]; });
    }
    friend DEVICE Self operator*(const Self& a, Real b) { return from_parts([&](int i) { return a[i] * b; }); }
    friend DEVICE Self operator+(Self a, Real b) { return a[0] += b, a; }
    friend DEVICE Self operator-(Real a, const Self& b) { return b * Real(-1) + a; }
    friend DEVICE void operator+=(Self& a, const Self& b) { a = a + b; }

    friend DEVICE Self select(bool first, const Self& a, const Self& b) {
        return from_parts([&](int i) { return first ? a[i] : b[i]; });
    }
};

// `compose(derivatives, x)` is f(x), given f, f', f'' ... at x's real part. The series ends after ORDER terms,
// because the rest of x is nilpotent.

struct Plain : Linear<Plain> {
    static constexpr int ORDER = 0;
    Real value;
};

DEVICE Plain operator*(const Plain& a, const Plain& b) { return a * b.value; }
DEVICE Plain compose(const Real* derivatives, const Plain&) { return Plain::constant(derivatives[0]); }

// value + Σ slopes[i] e_i + omega ω, where e_i e_j = δ_ij ω. Then omega carries half of a Laplacian.
template <int D>
struct Laplace : Linear<Laplace<D>> {
    static constexpr int ORDER = 2;
    Real value, slopes[D], omega;
};

template <int D>
DEVICE Laplace<D> operator*(const Laplace<D>& a, const Laplace<D>& b) {
    Laplace<D> product;
    product.value = a.value * b.value;
    product.omega = a.value * b.omega + a.omega * b.value;
    #pragma unroll
    for (int i = 0; i < D; ++i) {
        product.slopes[i] = a.value * b.slopes[i] + a.slopes[i] * b.value;
        product.omega += a.slopes[i] * b.slopes[i];
    }
    return product;
}

template <int D>
DEVICE Laplace<D> compose(const Real* derivatives, const Laplace<D>& x) {
    Real squares = x.slopes[0] * x.slopes[0];
    #pragma unroll
    for (int i = 1; i < D; ++i) squares += x.slopes[i] * x.slopes[i];
    Laplace<D> result = x * derivatives[1];
    result.value = derivatives[0];
    result.omega += Real(0.5) * derivatives[2] * squares;
    return result;
}

// real + epsilon ε, where ε² = 0.
template <class T>
struct Dual : Linear<Dual<T>> {
    static constexpr int ORDER = T::ORDER + 1;
    T real, epsilon;
};

template <class T>
DEVICE Dual<T> multiply(const Dual<T>& a, const Dual<T>& b) {
    return {{}, a.real * b.real, a.real * b.epsilon + a.epsilon * b.real};
}

template <class T>
DEVICE_CALL Dual<T> multiply_out_of_line(const Dual<T>& a, const Dual<T>& b) { return multiply(a, b); }

// Each ε triples the size of a product. The largest types spill anyway, and would take many seconds to compile inline.
template <class T>
DEVICE Dual<T> operator*(const Dual<T>& a, const Dual<T>& b) {
    if constexpr (sizeof(Dual<T>) > 10 * sizeof(Real)) return multiply_out_of_line(a, b);
    else return multiply(a, b);
}

template <class T>
DEVICE Dual<T> compose(const Real* derivatives, const Dual<T>& x) {
    return {{}, compose(derivatives, x.real), compose(derivatives + 1, x.real) * x.epsilon};
}

template <int K> struct WithDuals { using Type = Dual<typename WithDuals<K - 1>::Type>; };
template <> struct WithDuals<0> { using Type = Choose<SLOPES == 0, Plain, Laplace<larger(SLOPES, 1)>>; };

using Number = WithDuals<DUALS>::Type;

constexpr int ORDER = Number::ORDER;
constexpr int BASE_PARTS = SLOPES ? SLOPES + 2 : 1;
constexpr int PARTS = BASE_PARTS << DUALS;
constexpr int TOP = PARTS - 1;
static_assert(sizeof(Number) == PARTS * sizeof(Real));

// A set of parts is a bit mask.
constexpr uint32 ALL_PARTS = (1u << PARTS) - 1;
constexpr bool has_part(uint32 parts, int part) { return parts >> part & 1; }

// The part that, multiplied by `factor`, gives `product`; or -1. There is at most one.
constexpr int quotient(int product, int factor) {
    const int epsilons = product / BASE_PARTS, factor_epsilons = factor / BASE_PARTS;
    const int base = product % BASE_PARTS, factor_base = factor % BASE_PARTS;
    const int rest = factor_base == 0 ? base : factor_base == base ? 0 : base == SLOPES + 1 ? factor_base : -1;
    return rest < 0 || (factor_epsilons & ~epsilons) ? -1 : (epsilons ^ factor_epsilons) * BASE_PARTS + rest;
}

// One T for each part of a number.
template <class T>
struct Parts {
    T at[PARTS];
    constexpr T& operator[](int part) { return at[part]; }
    constexpr const T& operator[](int part) const { return at[part]; }
};

// The values in two adjacent columns.
struct NumberPair {
    Number at[2];
    constexpr Number& operator[](int column) { return at[column]; }
    constexpr const Number& operator[](int column) const { return at[column]; }
};

template <int LANES>
DEVICE Number sum_parts_across(const Number& number) {
    return Number::from_parts([&](int part) { return sum_across<LANES>(number[part]); });
}

// How many derivatives a part carries.
constexpr int degree(int part) {
    constexpr int BASE = SLOPES ? SLOPES + 2 : 1;
    int total = part % BASE > SLOPES ? 2 : part % BASE > 0;
    for (int duals = part / BASE; duals; duals /= 2) total += duals % 2;
    return total;
}
