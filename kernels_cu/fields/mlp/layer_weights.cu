// Rounds every matrix of a network into blocks, for layer.cu. blockIdx.y is the matrix and blockIdx.z the part.
//
// Generated: MATRICES.
#include "generated.cuh"
#include "fields/mlp/blocks.cuh"

struct Arguments {
    Parts<const Real*> parameters;  // Null for a part that is zero.
    Parts<Block*> blocks;
};

KERNEL(layer_weights, Arguments, 1) {
    const StoredMatrix matrix = MATRICES[blockIdx.y];
    if (!args.parameters[blockIdx.z]) return;
    pack_matrix(args.blocks[blockIdx.z] + matrix.first_block, args.parameters[blockIdx.z] + matrix.offset, matrix.rows,
                matrix.columns, blockIdx.x * WARPS + warp_id(), gridDim.x * WARPS);
}
