// One layer of a network of any size, in any precision, in either direction: a tiled product with a fused epilogue.
// A warp owns ROW_TILES tiles (every part of them) by COLUMNS blocks; a block's warps form a grid WARPS_ACROSS wide.
//
// Generated: Epilogue, ROW_TILES, COLUMNS, WARPS_ACROSS, DEPTH_PER_STEP, STAGES, WARPGROUPS, PARAMETER_PARTS,
// MIN_BLOCKS.
#include "generated.cuh"
#include "fields/mlp/layered/epilogues.cuh"
#include "fields/mlp/pipeline.cuh"
#include "fields/mlp/products.cuh"

constexpr int SLABS = ROW_TILES * PARTS;  // A slab is one part of one tile.
constexpr int BLOCK_TILES = WARPS / WARPS_ACROSS * ROW_TILES, BLOCK_COLUMNS = WARPS_ACROSS * COLUMNS;
static_assert(LAYERED_TILES % BLOCK_TILES == 0);

// Rows times a matrix, which is stored with the result's columns across. A layer with a skip connection has two.
struct Product {
    BlockMatrix rows;  // Its width is 0 if there is no such product.
    Parts<const Block*> weights;
};

struct Arguments {
    Product products[2];
    ChunkRows rows;
    int64 width;  // Of the result, in blocks.
    Epilogue epilogue;
};

struct Stage {
    Block rows[BLOCK_TILES * PARTS * DEPTH_PER_STEP];
    Block weights[BLOCK_COLUMNS * DEPTH_PER_STEP];
};
static_assert(STAGES > 0 && STAGES * sizeof(Stage) <= SHARED_BYTES);

using WarpSums = Parts<Sums>[ROW_TILES][COLUMNS];

// Adds the rows times one part of the weights. Each part of the sums takes the part of the rows that leads to it.
DEVICE void add_product(WarpSums& sums, const Product& product, int weight_part, int width, int64 first_tile,
                        int first_column) {
    const int depth = product.rows.width;
    const auto fetch = [&](int step, Stage& stage) {
        copy_blocks<BLOCK_TILES * PARTS * DEPTH_PER_STEP>(
            stage.rows, &product.rows.block(first_tile, 0, 0), [&](uint32 i) {
                const int slab = i / DEPTH_PER_STEP, k = step * DEPTH_PER_STEP + i % DEPTH_PER_STEP;
                const int part = PARAMETER_PARTS == 1 ? slab % PARTS : quotient(slab % PARTS, weight_part);
                return k < depth && part >= 0 ? (slab / PARTS * PARTS + part) * depth + k : -1;
            });
        copy_blocks<BLOCK_COLUMNS * DEPTH_PER_STEP>(stage.weights, product.weights[weight_part], [&](uint32 i) {
            const int n = first_column + i % BLOCK_COLUMNS, k = step * DEPTH_PER_STEP + i / BLOCK_COLUMNS;
            return k < depth && n < width ? k * width + n : -1;
        });
    };
    const auto use = [&](int, const Stage& stage) {
        const Block* own_rows = stage.rows + warp_id() / WARPS_ACROSS * SLABS * DEPTH_PER_STEP;
        const Block* own_weights = stage.weights + warp_id() % WARPS_ACROSS * COLUMNS;
        Fragment rows[DEPTH_PER_STEP][SLABS];
        #pragma unroll
        for (int i = 0; i < SLABS * DEPTH_PER_STEP; ++i) {
            rows[i % DEPTH_PER_STEP][i / DEPTH_PER_STEP] = load_left<false>(own_rows[i]);
        }
        multiply_blocks<WARPGROUPS, COLUMNS>(
            [&](int slab, int n) -> Sums& { return sums[slab / PARTS][n][slab % PARTS]; }, rows,
            [&](int k, int n) -> const Block& { return own_weights[k * BLOCK_COLUMNS + n]; });
    };
    run_pipeline<WARPGROUPS>(shared_memory<Stage[STAGES]>(), ceil_div(depth, DEPTH_PER_STEP), fetch, use);
}

KERNEL(layer, Arguments, MIN_BLOCKS) {
    // Blocks with the same rows run side by side, so that all but the first find those rows in L2.
    const int across = ceil_div(int(args.width), BLOCK_COLUMNS), first_column = blockIdx.x % across * BLOCK_COLUMNS;
    const int64 first_tile = blockIdx.x / across * BLOCK_TILES;
    if (is_idle_tile(args.rows, first_tile)) return;
    WarpSums sums = {};
    #pragma unroll 1
    for (int i = 0; i < 2 * PARTS; ++i) {
        const Product& product = args.products[i / PARTS];
        const int weight_part = PARAMETER_PARTS == 1 ? 0 : i % PARTS;
        if (product.rows.width && has_part(PARAMETER_PARTS, i % PARTS)) {
            add_product(sums, product, weight_part, args.width, first_tile, first_column);
        }
    }
    #pragma unroll
    for (int r = 0; r < ROW_TILES; ++r) {
        const int64 tile = first_tile + warp_id() / WARPS_ACROSS * ROW_TILES + r;
        const int column = first_column + warp_id() % WARPS_ACROSS * COLUMNS;
        const auto scales = args.epilogue.scales(tile);
        decltype(args.epilogue.recall(0, 0)) recalled[COLUMNS];
        #pragma unroll
        for (int n = 0; n < COLUMNS; ++n) {
            recalled[n] = args.epilogue.recall(tile, smaller(column + n, int(args.width) - 1));
        }
        #pragma unroll
        for (int n = 0; n < COLUMNS; ++n) {
            if (column + n < args.width) args.epilogue.finish(tile, column + n, sums[r][n], scales, recalled[n]);
        }
    }
}
