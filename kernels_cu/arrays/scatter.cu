// Adds an expression to the target at computed offsets: the transpose of a gather.
#include "arrays/scattered.cuh"

KERNEL(scatter, MapArguments, 1) {
    for_each_value(args, [](Output* target, Result value) { atomic_add(target, Output(value)); });
}
