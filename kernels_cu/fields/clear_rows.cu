// Zeroes the rows of an output that lie past the count, which no other kernel writes.
#include "generated.cuh"
#include "common.cuh"

struct Arguments {
    Value* values;
    int64 rows, width;
    const int* count;
};

KERNEL(clear_rows, Arguments, 1) {
    const int64 first = larger(*args.count, 0) * args.width, end = args.rows * args.width;
    for (int64 i = first + global_thread_id(); i < end; i += global_thread_count()) args.values[i] = Value{};
}
