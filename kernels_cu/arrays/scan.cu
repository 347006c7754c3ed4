// Running sums or products along contiguous rows, in a fixed order.
//
// `lanes` adjacent lanes own one segment of a row, so that their loads coalesce and short rows waste few of them.
// A row of several segments takes two launches: one for the segments' totals, and one that starts from their scan.
//
// Generated: Input, Output, SEGMENT, MULTIPLIES.
#include "arrays/functions.cuh"
#include "generated.cuh"

// Double keeps a long run accurate, and unsigned integers wrap around as NumPy's do.
using Total = Choose<is_float<Input>, double, uint64>;

struct Arguments {
    const Input* input;
    Output* output;        // Null when only the totals are wanted.
    Total* totals;         // [rows][segments], or null.
    const Total* carries;  // The scan of the totals, or null.
    int64 rows, length, lanes;
};

DEVICE Total combine(Total a, Total b) { return MULTIPLIES ? a * b : a + b; }

DEVICE Total scan_lanes(Total value, int lane, int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
        const Total earlier = shuffle(value, lane_id() - distance);
        if (lane >= distance) value = combine(earlier, value);
    }
    return value;
}

KERNEL(scan, Arguments, 1) {
    const Total identity = MULTIPLIES;
    const int lanes = args.lanes, lane = lane_id() & (lanes - 1);
    const int64 segments = ceil_div<int64>(args.length, SEGMENT), segment = global_thread_id() / lanes;
    const int64 row = segment / segments, begin = segment % segments * SEGMENT;
    const bool exists = row < args.rows;
    Total carry = exists && begin && args.carries ? args.carries[segment - 1] : identity;
    for (int step = 0; step < smaller<int64>(args.length, SEGMENT); step += lanes) {  // The same for the whole warp.
        const int64 column = begin + step + lane, at = row * args.length + column;
        const bool inside = exists && column < args.length;
        const Total value = inside ? Total(convert<Value<Input>>(args.input[at])) : identity;
        const Total total = combine(carry, scan_lanes(value, lane, lanes));
        if (inside && args.output) args.output[at] = convert<Output>(total);
        carry = shuffle(total, lane_id() | (lanes - 1));
    }
    if (exists && args.totals && lane == 0) args.totals[segment] = carry;
}
