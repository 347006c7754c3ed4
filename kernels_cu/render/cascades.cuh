// An occupancy grid. Each cascade covers twice the side of the one before, and a point belongs to the smallest that
// holds it. Points are from -1 to 1 across the first.
#pragma once
#include "render/samples.cuh"

// A cascade is also cut into this many bricks each way, whatever its resolution, so the next one ends at their walls.
constexpr int BRICKS = 32;

struct Cascades {
    const bool* occupied;
    bool* occupied_bricks;  // bricks.cu fills it.
    int64 levels, resolution[3];
    double centre[3], inverse_half_side[3];

    DEVICE int level_of(const Vector3& point) const {
        const float reach = fmaxf(fmaxf(fabs(point[0]), fabs(point[1])), fabs(point[2]));
        return smaller(larger((bit_cast<int>(reach) >> 23) - 126, 0), int(levels) - 1);
    }

    // Along one axis, among `count` cells or bricks.
    static DEVICE int index_of(float coordinate, int level, int count) {
        const float share = fma(coordinate, bit_cast<float>((126 - level) << 23), 0.5f);
        return smaller(larger(floor_to_int(share * count), 0), count - 1);
    }

    DEVICE bool is_occupied(const Vector3& point) const {
        const int level = level_of(point);
        int cell = level;
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            cell = cell * int(resolution[axis]) + index_of(point[axis], level, resolution[axis]);
        }
        return occupied[cell];
    }
};
