// Rounds every matrix of a network into blocks. blockIdx.y is the matrix and blockIdx.z the part.
//
// Generated: MATRICES, GRID.
#include "generated.cuh"
#include "fields/mlp/blocks.cuh"

struct Arguments {
    Parts<const Real*> parameters;
    Parts<Block*> blocks;  // Null for a part that is zero. Parameters are null also where a model has none.
};

KERNEL(pack_weights, Arguments, 1) {
    if (!args.blocks[blockIdx.z]) return;
    const int warp = blockIdx.x * WARPS + warp_id();
    pack_matrix<GRID>(args.blocks[blockIdx.z], args.parameters[blockIdx.z], MATRICES[blockIdx.y], warp,
                      gridDim.x * WARPS);
}
