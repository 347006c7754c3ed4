// One part of several matrices' gradients, Σ deltasᵀ·inputs, from blocks in global memory. blockIdx.x picks a region
// of a matrix and blockIdx.y a share of the batch. A warp owns HEIGHT x WIDTH blocks; the warps form a grid
// WARPS_ACROSS wide. The more matrices a launch has, the longer each share is, and the fewer atomics there are at the
// end.
//
// Generated: HEIGHT, WIDTH, WARPS_ACROSS, TERMS_PER_STEP, STAGES, WARPGROUPS, MOST_PROBLEMS, READS_X, MIN_BLOCKS.
#include "generated.cuh"
#include "fields/mlp/weights/gradient_slice.cuh"
#include "fields/mlp/inputs.cuh"
#include "fields/mlp/pipeline.cuh"

constexpr int REGION_HEIGHT = WARPS / WARPS_ACROSS * HEIGHT, REGION_WIDTH = WARPS_ACROSS * WIDTH;
constexpr int TERMS_AT_ONCE = WARPGROUPS ? TERMS_PER_STEP : 1;

struct Problem {
    BlockMatrix deltas, inputs;
    RowValues term_scales;
    GradientTarget target;
    int64 regions;
};

// With READS_X, the only problem's inputs are x itself, and padding. A copy as blocks would double the traffic.
struct PaddedX {
    Matrix<Real> x;  // Its pairs are aligned.
    int64 columns;
    double padding;

    DEVICE void start_copy(Block& block, int64 rows, int64 tile, int block_column) const {
        static_assert(!READS_X || (!SCALED && PARTS == 1 && TERMS_PER_STEP == 1));
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) {
            const int64 row = clamped_row(tile, q, rows);
            const int column = block_column * BLOCK + column_in_block(q);
            Operand* place = block.values[q] + own_place<Operand>();
            if (column < columns) copy_async<sizeof(Pair<Operand>)>(place, x.address(row, column), true);
            else store(place, to_pair<Operand>(padding, padding));
        }
    }
};

struct Arguments {
    GradientCopies gradient;
    int64 part;  // The top one, where there are scales.
    ChunkRows rows;
    int64 tiles_per_share;  // Of all the rows that the chunk may have.
    Problem problems[MOST_PROBLEMS];
    PaddedX x;
};

// A term is one part of one tile of the deltas, with the part of the inputs that completes it.
struct Stage {
    Block deltas[TERMS_PER_STEP * REGION_HEIGHT];
    Block inputs[TERMS_PER_STEP * REGION_WIDTH];
    float scales[TERMS_PER_STEP][1 + SCALES_BIASES][BLOCK];  // The term's, and then the bias's input.
};

struct Shared {
    Stage stages[STAGES];
    float largest[SCALED ? PARTS : 1][WARPS];
};
static_assert(STAGES > 0 && sizeof(Shared) <= SHARED_BYTES);

// Returns the largest of all, and leaves each part's own in `shared`.
DEVICE float largest_term_scale(const RowValues& scales, int64 first_row, int rows, Shared& shared) {
    float by_part[PARTS] = {};
    #pragma unroll 4
    for (int row = 4 * threadIdx.x; row < rows; row += 4 * THREADS) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const auto four = load<Vector<float, 4>>(&scales.at(first_row + row, part));
            by_part[part] = fmaxf(fmaxf(by_part[part], fmaxf(four[0], four[1])), fmaxf(four[2], four[3]));
        }
    }
    #pragma unroll
    for (int part = 0; SCALED && part < PARTS; ++part) offer_largest(shared.largest[part], by_part[part]);
    sync_block();
    float largest = SMALLEST_TERM_SCALE;
    for (int part = 0; SCALED && part < PARTS; ++part) largest = fmaxf(largest, largest_offer(shared.largest[part]));
    return largest;
}

KERNEL(weight_gradient, Arguments, MIN_BLOCKS) {
    Shared& shared = shared_memory<Shared>();
    int index = 0, region = blockIdx.x;
    while (region >= args.problems[index].regions) region -= args.problems[index++].regions;
    const Problem problem = args.problems[index];
    const int height = problem.deltas.width, width = problem.inputs.width, across = ceil_div(width, REGION_WIDTH);
    const int region_m = region / across * REGION_HEIGHT, region_n = region % across * REGION_WIDTH;
    const int own_m = warp_id() % (WARPS / WARPS_ACROSS) * HEIGHT, own_n = warp_id() / (WARPS / WARPS_ACROSS) * WIDTH;
    const int64 rows = args.rows.get(), all_tiles = ceil_div<int64>(rows, BLOCK);
    const int64 tiles_per_share = HAS_COUNT ? ceil_div<int64>(all_tiles, gridDim.y) : args.tiles_per_share;
    const int64 first_tile = blockIdx.y * tiles_per_share;
    if (args.rows.end_before(first_tile * BLOCK)) return;
    const int tiles = smaller(tiles_per_share, all_tiles - first_tile);
    const float largest =
        SCALED ? largest_term_scale(problem.term_scales, first_tile * BLOCK, tiles * BLOCK, shared) : 1;
    const int wanted = SCALED ? TOP : args.part;
    int part;  // Of the deltas.
    float scale = largest;  // Of the sums.

    const auto fetch_inputs = [&](int step, Stage& stage) {
        if constexpr (READS_X) {
            #pragma unroll
            for (int n = warp_id(); n < REGION_WIDTH; n += WARPS) {
                args.x.start_copy(stage.inputs[n], rows, first_tile + step, region_n + n);
            }
            return;
        }
        const Block* inputs = &problem.inputs.block(first_tile, quotient(wanted, part), 0);
        copy_blocks<TERMS_PER_STEP * REGION_WIDTH>(stage.inputs, inputs, [&](uint32 i) {
            const int tile = step * TERMS_PER_STEP + i / REGION_WIDTH, n = region_n + i % REGION_WIDTH;
            return tile < tiles && n < width ? tile * PARTS * width + n : -1;
        });
    };
    const auto fetch = [&](int step, Stage& stage) {
        const Block* deltas = &problem.deltas.block(first_tile, part, 0);
        copy_blocks<TERMS_PER_STEP * REGION_HEIGHT>(stage.deltas, deltas, [&](uint32 i) {
            const int tile = step * TERMS_PER_STEP + i / REGION_HEIGHT, m = region_m + i % REGION_HEIGHT;
            return tile < tiles && m < height ? tile * PARTS * height + m : -1;
        });
        fetch_inputs(step, stage);
        if (SCALED && threadIdx.x < TERMS_PER_STEP * 4) {
            const int tile = step * TERMS_PER_STEP + threadIdx.x / 4, row = threadIdx.x % 4 * 4;
            const int64 first_row = (first_tile + smaller(tile, tiles - 1)) * BLOCK;
            #pragma unroll
            for (int i = 0; i <= SCALES_BIASES; ++i) {
                const float* scales = &problem.term_scales.at(first_row + row, i ? PARTS : part);
                copy_async(&stage.scales[threadIdx.x / 4][i][row], scales, tile < tiles);
            }
        }
    };

    GradientSlice<HEIGHT, WIDTH> slice = {};
    const bool has_bias = problem.target.bias >= 0 && region_n + own_n == 0;
    const bool has_work = (WARPGROUPS || region_m + own_m < height) && region_n + own_n < width;
    const auto use = [&](int, const Stage& stage) {
        if (!has_work) return;
        #pragma unroll
        for (int first = 0; first < TERMS_PER_STEP; first += TERMS_AT_ONCE) {
            const auto deltas = [&](int k, int m) {
                const Fragment stored = load_left<true>(stage.deltas[(first + k) * REGION_HEIGHT + own_m + m]);
                return rescaled(stored, [&](int q) {  // Transposed, so a lane's two values are of different rows.
                    const auto pair = load<Vector<float, 2>>(stage.scales[first + k][0] + column_in_block(q));
                    return to_pair<Operand>(pair[0] * inverse_of_scale(scale), pair[1] * inverse_of_scale(scale));
                });
            };
            const auto inputs = [&](int k, int n) -> const Block& {
                return stage.inputs[(first + k) * REGION_WIDTH + own_n + n];
            };
            const auto ones = [&](int k, int row) {
                const auto pair = load<Vector<float, 2>>(stage.scales[first + k][SCALES_BIASES] + row);
                return to_pair<Operand>(pair[0], pair[1]);
            };
            slice.add<TERMS_AT_ONCE, WARPGROUPS>(deltas, inputs, ones, has_bias && part == wanted);
        }
    };

    #pragma unroll 1
    for (part = 0; part < PARTS; ++part) {
        if (quotient(wanted, part) < 0) continue;
        if constexpr (PARTS_APART) {
            const float own = part_scale(largest_offer(shared.largest[part]), largest);
            slice.change_scale(scale, own);
            scale = own;
        }
        run_pipeline<WARPGROUPS>(shared.stages, ceil_div(tiles, TERMS_PER_STEP), fetch, use);
    }
    slice.add_to(args.gradient.copy(blockIdx.y), problem.target, region_m + own_m, region_n + own_n, scale);
}
