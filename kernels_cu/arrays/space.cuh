// From a thread's number to its elements. The generated header gives RANK, OPERANDS and WIDE.
#pragma once
#include "arrays/functions.cuh"
#include "generated.cuh"

// 64 bits only where the arrays need them: that arithmetic takes several instructions, and its division dozens.
using Offset = Choose<WIDE, int64, int>;

struct Divisor {
    int64 size, multiplier, shift;

    DEVICE Offset divide(Offset number) const {
        if constexpr (WIDE) return number / size;
        else return (multiply_high(number, uint32(multiplier)) + uint32(number)) >> int(shift);
    }
};

// Where each operand has its first element, and how many elements are left in that row.
struct Position {
    Offset offsets[OPERANDS];
    Offset remaining;
};

// Points in C order, each a run of WIDTH elements along the last axis.
template <int WIDTH>
struct Space {
    int64 points;
    int64 row_length;
    Divisor inner_sizes[RANK - 1];
    int64 strides[RANK][OPERANDS];

    DEVICE Position position(Offset point, Position from = {}) const {
        #pragma unroll
        for (int axis = RANK - 1; axis >= 0; --axis) {
            Offset coordinate = point;
            if (axis > 0) {
                point = inner_sizes[axis - 1].divide(point);
                coordinate -= point * Offset(inner_sizes[axis - 1].size);
            }
            if (axis == RANK - 1) {
                coordinate *= WIDTH;
                from.remaining = Offset(row_length) - coordinate;
            }
            #pragma unroll
            for (int i = 0; i < OPERANDS; ++i) from.offsets[i] += coordinate * Offset(strides[axis][i]);
        }
        return from;
    }
};
