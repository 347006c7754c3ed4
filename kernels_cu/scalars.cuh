// Plain types and compile-time helpers. NVRTC has no standard library.
#pragma once

using int64 = long long;
using uint64 = unsigned long long;
using uint32 = unsigned int;

// The 16-bit floats are storage only: arithmetic happens in float or on tensor cores.
struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

// Two 16-bit floats in one register.
template <class T>
struct Packed { uint32 bits; };

// N values, aligned so that they move in as few instructions as possible. N is a power of two.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T values[N];
    constexpr T& operator[](int i) { return values[i]; }
    constexpr const T& operator[](int i) const { return values[i]; }
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_half = is_same<T, Half> || is_same<T, BFloat16>;

template <bool CONDITION, class IfTrue, class IfFalse> struct Choice { using Type = IfTrue; };
template <class IfTrue, class IfFalse> struct Choice<false, IfTrue, IfFalse> { using Type = IfFalse; };
template <bool CONDITION, class IfTrue, class IfFalse> using Choose = typename Choice<CONDITION, IfTrue, IfFalse>::Type;

template <class T> constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T larger(T a, T b) { return a > b ? a : b; }
template <class T> constexpr T ceil_div(T count, T step) { return (count + step - 1) / step; }
template <class T> constexpr T round_up(T count, T step) { return ceil_div(count, step) * step; }
