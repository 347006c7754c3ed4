// Notes whether any value in a column of points lies outside an interval. Threads stride over the rows.
//
// Generated: Real.
#include "generated.cuh"
#include "common.cuh"

struct Arguments {
    const Real* column;
    int64 stride, rows;
    double low, high;
    int* found;
};

KERNEL(find_strays, Arguments, 1) {
    bool outside = false;
    for (int64 row = global_thread_id(); row < args.rows; row += int64(gridDim.x) * THREADS) {
        const Real x = args.column[row * args.stride];
        outside |= x < Real(args.low) || x > Real(args.high);
    }
    if (outside) *args.found = 1;  // Every writer stores the same value, so this needs no atomic.
}
