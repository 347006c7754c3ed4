// The entry point of network.cuh.
#include "fields/mlp/fused/network.cuh"

KERNEL(fused_network, Arguments, MIN_BLOCKS) { run_network(args); }
