// The steps of a ray, and its way through an occupancy grid.
#pragma once
#include "render/cascades.cuh"

constexpr float LOG2_E = 1.4426950409f;

DEVICE float infinity() { return bit_cast<float>(0x7f800000); }

// A step at distance t is max(least, growth * t) long.
struct Steps {
    float least, growth, jitter;

    DEVICE float distance(float number) const {
        const float place = number + jitter, bend = place * growth - 1;
        return bend <= 0 ? place * least : least / growth * approximate_exp2(bend * LOG2_E);
    }

    DEVICE float length(float t) const { return fmaxf(least, growth * t); }

    DEVICE float first_number_from(float t) const {
        const float ratio = t * (growth / least);  // Written so that a loop divides only once.
        const float place = ratio <= 1 ? t * (1 / least) : (1 + approximate_log2(ratio) * (1 / LOG2_E)) * (1 / growth);
        return ceil(place - jitter);
    }
};

struct Ray {
    Vector3 origin, direction;
    Steps steps;
    int first, end;  // The numbers of the steps to test.
    int most;        // Of its samples, or LEFT_OUT.

    DEVICE bool has_steps() const { return most > 0 && first < end; }

    DEVICE Ray of_lane(int lane) const {
        return {{shuffle(origin[0], lane), shuffle(origin[1], lane), shuffle(origin[2], lane)},
                {shuffle(direction[0], lane), shuffle(direction[1], lane), shuffle(direction[2], lane)},
                {shuffle(steps.least, lane), steps.growth, shuffle(steps.jitter, lane)},
                shuffle(first, lane), shuffle(end, lane), shuffle(most, lane)};
    }
};

// A ray in the coordinates of the first cascade.
struct GridLine {
    Vector3 origin, direction;

    DEVICE GridLine(const Cascades& grid, const Ray& ray) {
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            origin[axis] = (ray.origin[axis] - float(grid.centre[axis])) * float(grid.inverse_half_side[axis]);
            direction[axis] = ray.direction[axis] * float(grid.inverse_half_side[axis]);
        }
    }

    DEVICE void point_at(float t, Vector3& point) const {
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) point[axis] = fma(t, direction[axis], origin[axis]);
    }

    // Narrows a range of distances to where the line is within `reach` of the centre on every axis.
    DEVICE void clip(float reach, float& near, float& far) const {
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            if (direction[axis] == 0) {
                if (fabs(origin[axis]) > reach) far = 0;
                continue;
            }
            const float a = (-reach - origin[axis]) / direction[axis], b = (reach - origin[axis]) / direction[axis];
            near = fmaxf(near, fminf(a, b));
            far = fminf(far, fmaxf(a, b));
        }
    }
};

// Goes from step `number` toward `end`, forward if SIGN is 1 and backward if it is -1, across each empty brick at once.
// Returns the first step in a brick that is not empty, or else `end`. One lane does this for its own ray.
template <int SIGN>
DEVICE int skip_empty_bricks(const Cascades& grid, const GridLine& line, const Steps& steps, int number, int end) {
    constexpr float MARGIN = 1e-5f;  // Of a distance, so that rounding skips no step past the brick's wall.
    Vector3 slowness, point;
    #pragma unroll
    for (int axis = 0; axis < 3; ++axis) slowness[axis] = 1 / line.direction[axis];
    while (SIGN * (end - number) > 0) {
        line.point_at(steps.distance(number), point);
        const int level = grid.level_of(point);
        int brick = level;
        float leaves = infinity();  // The distance at which the ray does, times SIGN.
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            const int index = Cascades::index_of(point[axis], level, BRICKS);
            const float wall = (index + (SIGN * line.direction[axis] > 0) - BRICKS / 2) * (1 << level) * (2.f / BRICKS);
            if (line.direction[axis] != 0) leaves = fminf(leaves, SIGN * (wall - line.origin[axis]) * slowness[axis]);
            brick = brick * BRICKS + index;
        }
        if (grid.occupied_bricks[brick]) return number;
        const int next = floor_to_int(steps.first_number_from(fmaxf(SIGN * leaves * (1 - SIGN * MARGIN), 0)));
        number = SIGN > 0 ? larger(number + 1, next) : smaller(number, next) - 1;
    }
    return end;
}
