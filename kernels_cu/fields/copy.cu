// Moves a parameter vector that starts at an odd address to one where vector loads work.
#include "generated.cuh"
#include "common.cuh"

struct Arguments {
    const Real* source;
    Real* target;
    int64 count;
};

KERNEL(copy_parameters, Arguments, 1) {
    if (global_thread_id() < args.count) args.target[global_thread_id()] = args.source[global_thread_id()];
}
