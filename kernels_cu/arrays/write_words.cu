// Stores a few numbers from the host. They travel as the launch's arguments, so unlike an upload it never waits.
#include "common.cuh"
#include "generated.cuh"

struct Arguments {
    int64* target;
    int64 count;
    int64 words[MAX_WORDS];
};

KERNEL(write_words, Arguments, 1) {
    if (threadIdx.x < args.count) args.target[threadIdx.x] = args.words[threadIdx.x];
}
