// Features to scaled blocks, for layer.cu. A warp owns a tile.
//
// Generated: Inputs (Features, or DirectFeatures), LAYERS, DEPTH.
#include "generated.cuh"
#include "fields/mlp/inputs.cuh"

struct Arguments {
    Inputs features;
    ChunkRows rows;
    const Real* parameters;
    RowValues forward;
    BlockMatrix inputs;
};

KERNEL(layer_inputs, Arguments, 1) {
    const int64 rows = args.rows.get(), tile = global_thread_id() / WARP_SIZE;
    if (is_idle_tile(args.rows, tile)) return;
    const float largest_bias = largest_hidden_bias(args.parameters, LAYERS, DEPTH);
    const Scales scales = input_scales(args.features, rows, tile, args.inputs.width, largest_bias);
    scales.save(args.forward, tile);
    #pragma unroll (PARTS == 1 ? 2 : 1)
    for (int column = 0; column < args.inputs.width; ++column) {
        args.inputs.put(tile, column, input_block(args.features, rows, tile, column, scales));
    }
}
