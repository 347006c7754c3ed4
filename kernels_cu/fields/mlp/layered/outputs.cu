// The last layer's sums to y, and to scaled deltas. A warp owns a tile, since a scale depends on a whole row.
#include "generated.cuh"
#include "fields/mlp/outputs.cuh"

struct Arguments {
    Outputs outputs;
    ChunkRows rows;
    BlockMatrixOf<Real> sums;  // Overwritten with the true deltas.
    BlockMatrix deltas;
    RowValues forward, backward, term_scales;
    BlockMatrix last_deltas;  // For the last layer's gradient, with PARTS_APART.
    RowValues last_term_scales;
};

KERNEL(layer_outputs, Arguments, 1) {
    const int64 rows = args.rows.get(), tile = global_thread_id() / WARP_SIZE;
    if (is_idle_tile(args.rows, tile)) return;
    const Scales forward = Scales::load<true>(args.forward, tile);
    TileFinisher finisher{args.outputs, rows, tile, forward};
    #pragma unroll 1
    for (int column = 0; column < OUTPUT_BLOCKS; ++column) {
        const auto deltas = finisher.finish(column, args.sums.get(tile, column));
        if constexpr (HAS_COTANGENT) args.sums.put(tile, column, deltas);
    }
    if constexpr (HAS_COTANGENT) {
        finisher.choose_scales();
        finisher.backward.save(args.backward, tile);
        save_terms(args.term_scales, tile, term_scales(forward, finisher.backward), forward);
        if (PARTS_APART) save_terms(args.last_term_scales, tile, term_scales(forward, finisher.last), forward);
        #pragma unroll 1
        for (int column = 0; column < OUTPUT_BLOCKS; ++column) {
            const auto deltas = args.sums.get(tile, column);
            args.deltas.put(tile, column, finisher.stored(deltas, finisher.backward));
            if (PARTS_APART) args.last_deltas.put(tile, column, finisher.stored(deltas, finisher.last));
        }
        args.outputs.cotangents.report(finisher.loss);
    }
}
