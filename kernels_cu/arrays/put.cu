// Stores an expression in the target at computed offsets.
#include "arrays/scattered.cuh"

KERNEL(put, MapArguments, 1) {
    for_each_value(args, [](Output* target, Result value) { *target = convert<Output>(value); });
}
