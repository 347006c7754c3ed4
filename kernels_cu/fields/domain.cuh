// The map from a field's bounds to the unit cube. It is applied where an input is read, so that it takes no pass of its
// own, and the number type carries it into every derivative. A generated `Domain` is one of these two.
#pragma once
#include "fields/numbers.cuh"

// For a field without bounds. It takes no instruction.
struct UnitCube {
    template <class T> static DEVICE T to_unit(int, const T& x) { return x; }
    template <class T> static DEVICE T gradient_to_given(int, const T& gradient) { return gradient; }
    template <class T> static DEVICE T gradient_to_unit(int, const T& gradient) { return gradient; }
};

struct BoxSide { Real origin, factor; };

// Settings::side(input) is a BoxSide. T is Real or Number.
template <class Settings>
struct BoundingBox {
    // Subtracting first keeps the digits of a box that is far from the origin, where one fma would lose them.
    template <class T>
    static DEVICE T to_unit(int input, const T& x) {
        const BoxSide side = Settings::side(input);
        return (x + -side.origin) * side.factor;
    }

    template <class T>
    static DEVICE T gradient_to_given(int input, const T& gradient) { return gradient * Settings::side(input).factor; }

    template <class T>
    static DEVICE T gradient_to_unit(int input, const T& gradient) {
        return gradient * (1 / Settings::side(input).factor);
    }
};
