// The scalar functions that generated expressions call. Each agrees with its NumPy twin, special values included.
#pragma once
#include "common.cuh"

// The type that arithmetic on a stored T happens in.
template <class T> using Value = Choose<is_half<T>, float, T>;
template <class T> constexpr bool is_float = is_same<Value<T>, float> || is_same<T, double>;

// A thread's share of an array: neighbours along the last axis, which in float32 move as 16 bytes.
constexpr int QUAD = 4;
template <class T> using Quad = Vector<T, QUAD>;

// Rounds as if the value were stored as a T, so that fusing two operations does not change their result.
template <class T, class From>
DEVICE Value<T> as(From value) { return convert<Value<T>>(convert<T>(value)); }

// A pending value may be evaluated by several kernels, which must agree: think of a cell's index and the weight within
// it. So for floats, the hardware header has forms of these that never become a fused multiply-add.
template <class T> DEVICE T plus(T a, T b) { return a + b; }
template <class T> DEVICE T minus(T a, T b) { return a - b; }
template <class T> DEVICE T times(T a, T b) { return a * b; }

// Both keep a NaN.
template <class T> DEVICE T largest(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T smallest(T a, T b) { return a < b || a != a ? a : b; }

template <class T>
DEVICE T magnitude(T x) {
    if constexpr (is_float<T>) return fabs(x);
    else return x > 0 ? x : T(0 - x);
}

template <class T, class Rounding>
DEVICE T rounded(T x, Rounding rounding) {
    if constexpr (is_float<T>) return rounding(x);
    else return x;
}

template <class T>
DEVICE T log_add_exp(T a, T b) { return fmax(a, b) + log1p(exp(a == b ? T(0) : -fabs(a - b))); }

template <class T>
DEVICE T power(T base, T exponent) {
    if constexpr (is_float<T>) {
        return pow(base, exponent);
    } else {
        uint64 result = 1, square = base;
        for (uint64 bits = exponent; bits; bits >>= 1, square *= square) result *= bits & 1 ? square : 1;
        return exponent > 0 || exponent == 0 || magnitude(base) == 1 ? T(result) : T(0);
    }
}

template <class T>
struct Division { T quotient, remainder; };

// Python's division: the quotient rounds down, and the remainder has the divisor's sign.
template <class T>
DEVICE Division<T> floored(T a, T b) {
    Division<T> result;
    if constexpr (is_float<T>) {
        const T remainder = fmod(a, b);
        const T quotient = b == 0 ? a / b : rint((a - remainder) / b);
        result = {quotient == 0 ? copysign(T(0), a / b) : quotient, remainder == 0 ? copysign(T(0), b) : remainder};
    } else {
        if (b == 0) return {0, 0};
        if (T(-1) < T(0) && b == T(-1)) return {T(0 - uint64(a)), 0};  // The most negative number would overflow.
        result = {T(a / b), T(a % b)};
    }
    if (result.remainder != 0 && b != 0 && (result.remainder > 0) != (b > 0)) {
        return {T(result.quotient - 1), T(result.remainder + b)};
    }
    return result;
}

template <class T>
DEVICE T inverted(T x) {
    if constexpr (is_same<T, bool>) return !x;
    else return ~x;
}

// C++ leaves a shift by the type's width or more undefined.
template <class T>
DEVICE T shifted_left(T x, T bits) { return uint64(bits) < 8 * sizeof(T) ? T(uint64(x) << bits) : T(0); }

template <class T>
DEVICE T shifted_right(T x, T bits) {
    return uint64(bits) < 8 * sizeof(T) ? T(x >> bits) : T(x > 0 || x == 0 ? 0 : -1);
}

// `nextafter` among the 16-bit floats, whose bits count up with their size.
DEVICE float next_half(float from, float to) {
    if (from != from || to != to || from == to) return from == to ? to : from + to;
    if (from == 0) return copysign(0x1p-24f, to);
    const int step = (to > from) == (from > 0) ? 1 : -1;
    return widen(Half{static_cast<unsigned short>(convert<Half>(from).bits + step)});
}
