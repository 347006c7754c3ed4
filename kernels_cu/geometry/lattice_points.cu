// Some consecutive points of a lattice, in C order, from the coordinates along each axis. A thread owns a point.
//
// Generated: Real.
#include "generated.cuh"

struct Arguments {
    const Real *x, *y, *z;
    int64 y_count, z_count;
    int64 first, count;  // Their sum is below 2^31, since 32-bit divisions are several times faster.
    Real* points;
};

KERNEL(lattice_points, Arguments, 1) {
    if (global_thread_id() >= args.count) return;
    const uint32 number = args.first + global_thread_id(), row = number / uint32(args.z_count);
    Real* point = args.points + 3 * global_thread_id();
    point[0] = args.x[row / uint32(args.y_count)];
    point[1] = args.y[row % uint32(args.y_count)];
    point[2] = args.z[number % uint32(args.z_count)];
}
