// One layer of a network of any size, in any precision, in either direction: a tiled product with a fused ending.
// A warp owns ROW_TILES tiles (every part of them) by COLUMNS blocks; a block's warps form a grid WARPS_ACROSS wide.
//
// Generated: Ending, ROW_TILES, COLUMNS, WARPS_ACROSS, DEPTH_PER_STEP, STAGES, PARAMETER_PARTS, MIN_BLOCKS.
#include "generated.cuh"
#include "fields/mlp/layer_endings.cuh"
#include "fields/mlp/pipeline.cuh"

constexpr int SLABS = ROW_TILES * PARTS;  // A slab is one part of one tile.
constexpr int BLOCK_TILES = WARPS / WARPS_ACROSS * ROW_TILES, BLOCK_COLUMNS = WARPS_ACROSS * COLUMNS;

// Rows times a matrix. A layer with a skip connection has two.
struct Product {
    BlockMatrix rows;  // Its width is 0 if there is no such product.
    Parts<const Block*> weights;
};

struct Arguments {
    Product products[2];
    int64 width;  // Of the result, in blocks.
    Ending ending;
};

struct Stage {
    Block rows[BLOCK_TILES * PARTS * DEPTH_PER_STEP];
    Block weights[BLOCK_COLUMNS * DEPTH_PER_STEP];
};

using WarpSums = Parts<Sums>[ROW_TILES][COLUMNS];

template <class Left, class Right>
DEVICE void multiply_blocks(WarpSums& sums, const Left& left, const Right& right) {
    const auto sums_at = [&](int slab, int n) -> Sums& { return sums[slab / PARTS][n][slab % PARTS]; };
    if constexpr (SCALED) {
        using Loaded = decltype(load_left<false>(left(0)));
        Loaded weights[COLUMNS];
        #pragma unroll
        for (int n = 0; n < COLUMNS; ++n) weights[n] = load_right<Ending::BACKWARD>(right(n));
        #pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            const Loaded rows = load_left<false>(left(slab));
            #pragma unroll
            for (int n = 0; n < COLUMNS; ++n) multiply(sums_at(slab, n), rows, weights[n]);
        }
    } else {
        multiply_wide<SLABS, COLUMNS, false, Ending::BACKWARD>(sums_at, left, right);
    }
}

// Adds the rows times one part of the weights. Each part of the sums takes the part of the rows that leads to it.
DEVICE void add_product(WarpSums& sums, const Product& product, int weight_part, int width, int64 first_tile, int first_column) {
    const int depth = product.rows.width;
    const auto fetch = [&](int step, Stage& stage) {
        copy_blocks<BLOCK_TILES * PARTS * DEPTH_PER_STEP>(stage.rows, &product.rows.block(first_tile, 0, 0), [&](uint32 i) {
            const int slab = i / DEPTH_PER_STEP, k = step * DEPTH_PER_STEP + i % DEPTH_PER_STEP;
            const int part = PARAMETER_PARTS == 1 ? slab % PARTS : quotient(slab % PARTS, weight_part);
            return k < depth && part >= 0 ? (slab / PARTS * PARTS + part) * depth + k : -1;
        });
        copy_blocks<BLOCK_COLUMNS * DEPTH_PER_STEP>(stage.weights, product.weights[weight_part], [&](uint32 i) {
            const int n = first_column + i / DEPTH_PER_STEP, k = step * DEPTH_PER_STEP + i % DEPTH_PER_STEP;
            return k >= depth || n >= width ? -1 : Ending::BACKWARD ? k * width + n : n * depth + k;
        });
    };
    const auto use = [&](int, const Stage& stage) {
        const Block* own_rows = stage.rows + warp_id() / WARPS_ACROSS * SLABS * DEPTH_PER_STEP;
        const Block* own_weights = stage.weights + warp_id() % WARPS_ACROSS * COLUMNS * DEPTH_PER_STEP;
        #pragma unroll
        for (int k = 0; k < DEPTH_PER_STEP; ++k) {
            multiply_blocks(sums, [&](int slab) -> const Block& { return own_rows[slab * DEPTH_PER_STEP + k]; },
                            [&](int n) -> const Block& { return own_weights[n * DEPTH_PER_STEP + k]; });
        }
    };
    run_pipeline(shared_memory<Stage[STAGES]>(), ceil_div(depth, DEPTH_PER_STEP), fetch, use);
}

KERNEL(layer, Arguments, MIN_BLOCKS) {
    // Blocks with the same rows run side by side, so that all but the first find those rows in L2.
    const int across = ceil_div(int(args.width), BLOCK_COLUMNS), first_column = blockIdx.x % across * BLOCK_COLUMNS;
    const int64 first_tile = blockIdx.x / across * BLOCK_TILES;
    WarpSums sums = {};
    #pragma unroll 1
    for (int i = 0; i < 2 * PARTS; ++i) {
        const Product& product = args.products[i / PARTS];
        const int weight_part = PARAMETER_PARTS == 1 ? 0 : i % PARTS;
        if (product.rows.width && has_part(PARAMETER_PARTS, i % PARTS)) add_product(sums, product, weight_part, args.width, first_tile, first_column);
    }
    #pragma unroll
    for (int r = 0; r < ROW_TILES; ++r) {
        const int64 tile = first_tile + warp_id() / WARPS_ACROSS * ROW_TILES + r;
        const int column = first_column + warp_id() % WARPS_ACROSS * COLUMNS;
        const auto scales = args.ending.scales(tile);
        decltype(args.ending.recall(0, 0)) recalled[COLUMNS];
        #pragma unroll
        for (int n = 0; n < COLUMNS; ++n) recalled[n] = args.ending.recall(tile, smaller(column + n, int(args.width) - 1));
        #pragma unroll
        for (int n = 0; n < COLUMNS; ++n) {
            if (column + n < args.width) args.ending.finish(tile, column + n, sums[r][n], scales, recalled[n]);
        }
    }
}
