// A buffer of samples. Those of a ray are consecutive, from near to far, and the rays are in order.
#pragma once
#include "common.cuh"

using Vector3 = float[3];

constexpr int LEFT_OUT = -1;  // In place of the number of samples that a ray wants.

// Where each ray's samples are.
struct Packing {
    int *starts, *counts;
    int* count;  // Of all the samples.
    int64 rays, capacity;

    // The whole grid shares the rows past the count.
    template <class Visit>
    DEVICE void for_each_unused_row(const Visit& visit) const {
        const int64 first = larger(*count, 0) + global_thread_id();
        for (int64 row = first; row < capacity; row += global_thread_count()) visit(row);
    }
};

struct SampleRows {
    Vector3* positions;
    float *t, *step;
    int* ray_indices;

    DEVICE void put(int64 row, const Vector3& position, float distance, float length, int ray) const {
        #pragma unroll
        for (int axis = 0; axis < 3; ++axis) positions[row][axis] = position[axis];
        t[row] = distance;
        step[row] = length;
        ray_indices[row] = ray;
    }

    DEVICE void clear_unused(const Packing& packing) const {
        packing.for_each_unused_row([&](int64 row) { put(row, {0, 0, 0}, 0, 0, 0); });
    }
};
