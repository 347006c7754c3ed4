// An axis-aligned box, as six numbers in memory.
#pragma once
#include "render/steps.cuh"

struct Line {
    Vector3 origin, direction;

    DEVICE Line(const Vector3& o, const Vector3& d) : origin{o[0], o[1], o[2]}, direction{d[0], d[1], d[2]} {}

    DEVICE bool is_finite() const {
        return fabs(origin[0] + origin[1] + origin[2] + direction[0] + direction[1] + direction[2]) < infinity();
    }
};

struct Box {
    Vector3 low, high;

    // Where the whole line enters and leaves. Returns whether it does.
    DEVICE bool cut(const Line& line, float& entry, float& exit) const {
        bool is_beside = !line.is_finite();
        entry = -infinity(), exit = infinity();
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            const float a = low[axis] - line.origin[axis], b = high[axis] - line.origin[axis], d = line.direction[axis];
            if (d == 0) {
                is_beside |= a > 0 || b < 0;
                continue;
            }
            entry = fmaxf(entry, fminf(a / d, b / d));
            exit = fminf(exit, fmaxf(a / d, b / d));
        }
        return !is_beside && entry <= exit;
    }

    // From 0 to 1 across the box. Returns whether the point is inside.
    DEVICE bool locate(const Vector3& point, Vector3& shares) const {
        bool is_inside = true;
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            shares[axis] = (point[axis] - low[axis]) / (high[axis] - low[axis]);
            is_inside &= shares[axis] >= 0 && shares[axis] <= 1;
        }
        return is_inside;
    }
};
