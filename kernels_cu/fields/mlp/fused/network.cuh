// A whole network, forward and backward, on tensor cores. A warp owns ROW_TILES tiles of 16 rows, and carries them
// through every layer in registers. Blocks stay resident until the batch is done.
//
// Generated: Inputs, Weights, Gradient, KEEP, BUFFERS_RESULTS, WALKS_INPUTS, GRADIENT_READS_X, WANTS_INPUT_GRADIENT,
// MIN_BLOCKS, TEAM_WARPS.
#pragma once
#include "generated.cuh"
#include "fields/mlp/fused/inputs.cuh"
#include "fields/mlp/fused/kept.cuh"
#include "fields/mlp/fused/resident_gradient.cuh"
#include "fields/mlp/fused/slopes.cuh"
#include "fields/mlp/fused/weights.cuh"

constexpr bool HAS_GRADIENT = !is_same<Gradient, NoGradient>;

// Whether the weight gradient has room for every layer's input at once, so that the forward pass can write them.
constexpr bool WRITES_EARLY = HAS_GRADIENT && KEEP != Keep::InScratch;
constexpr bool WRITES_INPUTS_EARLY = WRITES_EARLY && !GRADIENT_READS_X;
constexpr bool WRITES_VALUES_EARLY = WRITES_EARLY && (KEEPS_OUTPUT || KEEP == Keep::Slopes);
static_assert(KEEP != Keep::Slopes || PARTS <= 2);

// A gradient that works behind gets a layer's deltas late, so that it has time for the layer before. But a warpgroup's
// products take turns, so its own are best started just after one of ours, if the layer's input is there by then.
constexpr bool SUMS_BESIDE_ACTIVATIONS = Gradient::WORKS_BEHIND && WRITES_VALUES_EARLY && GROUP > 1;

// Registers can only be indexed by constants. Elsewhere a loop keeps the code small, and quick to compile.
constexpr int LAYER_UNROLL = Gradient::INDEXES_REGISTERS ? larger(MIDDLE_LAYERS, 1) : 1;
constexpr int COLUMN_UNROLL = BUFFERS_RESULTS ? 1 : HIDDEN_BLOCKS / GROUP;

struct Arguments {
    Inputs inputs;
    Outputs outputs;
    Matrix<Real> x;  // For its raw coordinates.
    ChunkRows rows;
    const Real* parameters;
    const Block* packed_weights;
    Block* scratch;
    Gradient::Arguments gradient;
};

// With BUFFERS_RESULTS, a layer's result waits in memory until its input is done with, so that a loop can compute it
// and only one of the two takes registers. Beside a resident gradient's stage there is no room, so it borrows other
// buffers.
constexpr bool BORROWS = BUFFERS_RESULTS && HAS_GRADIENT && !WRITES_EARLY;
struct ResultBuffer { Block blocks[WARPS][LAYER_BLOCKS]; };

struct Shared {
    Weights::Storage weights;
    Biases biases;
    SplitWeights<> split_weights;
    Gradient::Storage gradient;
    KeptStorage<KEEP> kept;
    Choose<BUFFERS_RESULTS && !BORROWS, ResultBuffer, NoStorage> result_buffer;
};
static_assert(sizeof(Shared) + Inputs::STAGED_BYTES <= SHARED_BYTES);

// One iteration of a warp: its tiles go through the whole network. It is a template only so that `if constexpr`
// discards what does not apply.
template <class Storage, class Gradient>
class WarpTiles {
public:
    DEVICE WarpTiles(const Arguments& args, Storage& shared, Weights& weights, Gradient& gradient, int64 rows,
                     int64 tile)
        : args(args), shared(shared), weights(weights), gradient(gradient), rows(rows), tile(tile) {}

    // Returns this lane's share of a named loss.
    DEVICE Real run() {
        args.inputs.stage(rows, tile);
        #pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) {
            const float largest_bias = SCALES_BIASES ? shared.biases.largest : 0;
            forward[r] = input_scales(args.inputs, rows, tile + r, INPUT_BLOCKS, largest_bias);
        }
        Rows<HIDDEN_BLOCKS> values;
        if constexpr (WALKS_INPUTS) values = first_layer_block_by_block();
        else values = first_layer();
        #pragma unroll (LAYER_UNROLL)
        for (int layer = 1; layer < DEPTH; ++layer) values = forward_layer(layer, values);
        const Rows<OUTPUT_BLOCKS> output_deltas = output_layer(values);
        if constexpr (HAS_COTANGENT) {
            Rows<HIDDEN_BLOCKS> deltas = backward_last_layer(output_deltas);
            #pragma unroll (LAYER_UNROLL)
            for (int layer = DEPTH - 1; layer > 0; --layer) deltas = backward_layer(layer, deltas);
            backward_first_layer(deltas);
        }
        weights.end_tiles();
        return loss;
    }

private:
    const Arguments& args;
    Storage& shared;
    Weights& weights;
    Gradient& gradient;
    const int64 rows, tile;
    RowScales forward, backward;
    Real loss = 0;

    template <int WIDTH = INPUT_BLOCKS>
    DEVICE Rows<WIDTH> load_inputs(int first = 0) const {
        Rows<WIDTH> inputs;
        #pragma unroll
        for (int i = 0; i < ROW_TILES * WIDTH; ++i) {
            const int r = i / WIDTH, column = i % WIDTH;
            inputs.at[r][column] = input_block(args.inputs, rows, tile + r, first + column, forward[r]);
        }
        return inputs;
    }

    // Few warps fit beside the backward pass, too few to hide a trip to memory.
    DEVICE void begin() {
        if constexpr (HAS_COTANGENT) {
            args.outputs.cotangents.prefetch_row(own_row(rows, tile));
            if constexpr (!WALKS_INPUTS) args.inputs.prefetch_tiles(rows, tile + gridDim.x * WARPS * ROW_TILES);
        }
        gradient.begin_tiles(tile);
    }

    struct SplitRows { Fragment at[ROW_TILES][larger(COORDINATE_BLOCKS, 1)]; };

    DEVICE SplitRows load_coordinates() const {
        SplitRows split;
        #pragma unroll
        for (int i = 0; i < ROW_TILES * COORDINATE_BLOCKS; ++i) {
            const int r = i % ROW_TILES, k = i / ROW_TILES;
            split.at[r][k] = split_coordinates(args.x, rows, tile + r, k, forward[r]);
        }
        return split;
    }

    template <int COLUMNS>
    DEVICE void add_low_parts(ColumnSums<COLUMNS>& sums, int first, const SplitRows& split) const {
        if constexpr (COORDINATE_BLOCKS > 0) {
            #pragma unroll
            for (int i = 0; i < COLUMNS * COORDINATE_BLOCKS; ++i) {
                const int column = i % COLUMNS, k = i / COLUMNS;
                const Fragment weights = shared.split_weights.blocks[first + column][k].get();
                #pragma unroll
                for (int r = 0; r < ROW_TILES; ++r) multiply(sums.at[column][r][0], split.at[r][k], weights);
            }
        }
    }

    DEVICE Rows<HIDDEN_BLOCKS> first_layer() {
        const Rows<INPUT_BLOCKS> inputs = load_inputs();
        const SplitRows coordinates = load_coordinates();
        begin();
        if constexpr (WRITES_INPUTS_EARLY) inputs.template write_to<Gradient::ACCESS>(gradient.inputs(0));
        return collect(result_buffer(gradient.inputs(1)), [&](int first, const auto& put) {
            auto sums = product<false, GROUP, Inputs::ALL_VARY>(0, first, inputs);
            add_low_parts(sums, first, coordinates);
            activate_all(0, first, sums, put);
        });
    }

    // For more inputs than registers can hold. All the layer's sums stay there instead, and each block of inputs loads
    // while the one before it is multiplied.
    DEVICE Rows<HIDDEN_BLOCKS> first_layer_block_by_block() {
        constexpr int BLOCKS_AHEAD = 2;  // One block for each warp is too little in flight to keep memory busy.
        Rows<1> inputs = load_inputs<1>();
        begin();
        ColumnSums<HIDDEN_BLOCKS> sums;
        sums.start_from(shared.biases.of(0), forward);
        add_low_parts(sums, 0, load_coordinates());
        #pragma unroll 1
        for (int k = 0; k < INPUT_BLOCKS; ++k) {
            const auto panel = weights.template panel<false, HIDDEN_BLOCKS, 1, INPUT_BLOCKS>(0, 0, k);
            const Rows<1> next = load_inputs<1>(smaller(k + 1, INPUT_BLOCKS - 1));
            args.inputs.prefetch_block(rows, tile, k + BLOCKS_AHEAD);
            if constexpr (WRITES_INPUTS_EARLY) {
                inputs.template write_to<Gradient::ACCESS>(gradient.inputs(0), k, INPUT_BLOCKS);
            }
            sums.template add_product<false, 1>(inputs, 0, panel);
            weights.end_panel();
            inputs = next;
        }
        Rows<HIDDEN_BLOCKS> values;
        activate_all(0, 0, sums, [&](int r, int column, const auto& block) { values.at[r][column] = block; });
        return values;
    }

    DEVICE BlockMatrixOf<Operand, Gradient::ACCESS> gradient_inputs(int layer) const {
        return {gradient.inputs(layer), HIDDEN_BLOCKS};
    }

    DEVICE auto kept(int layer) const {
        if constexpr (KEEP == Keep::AsInputs) {
            return gradient_inputs(layer + 1);
        } else {
            Block* own = args.scratch + (blockIdx.x * WARPS + warp_id()) * DEPTH * LAYER_BLOCKS;
            if constexpr (is_in_shared_blocks(KEEP)) own = shared.kept.blocks[warp_id()];
            return PrivateMatrix{own + layer * LAYER_BLOCKS, HIDDEN_BLOCKS};
        }
    }

    DEVICE void keep(int layer, int r, int column, const Forward& result) {
        if constexpr (KEEP == Keep::Signs) shared.kept.put(layer, r, column, result.values[0]);
        else if constexpr (KEEP != Keep::Nothing) kept(layer).put(r, column, result.kept);
        if (WRITES_VALUES_EARLY && KEEP != Keep::AsInputs) gradient_inputs(layer + 1).put(r, column, result.values);
    }

    DEVICE Parts<Fragment> recall(int layer, int r, int column) const {
        if constexpr (KEEP == Keep::Signs) return shared.kept.get(layer, r, column);
        else return kept(layer).get(r, column);
    }

    DEVICE Block* result_buffer(Block* borrowed) const {
        if constexpr (BUFFERS_RESULTS && !BORROWS) return shared.result_buffer.blocks[warp_id()];
        else return borrowed;
    }

    // Gathers a hidden layer from the blocks that produce(first column, put) gives to put(r, column, block).
    template <class Produce>
    DEVICE Rows<HIDDEN_BLOCKS> collect(Block* result_buffer, const Produce& produce) {
        Rows<HIDDEN_BLOCKS> layer;
        const PrivateMatrix waiting{result_buffer, HIDDEN_BLOCKS};  // NVRTC 12.1 cannot parse it as a temporary.
        #pragma unroll (COLUMN_UNROLL)
        for (int first = 0; first < HIDDEN_BLOCKS; first += GROUP) {
            produce(first, [&](int r, int column, const Parts<Fragment>& block) {
                if constexpr (BUFFERS_RESULTS) waiting.put(r, column, block);
                else layer.at[r][column] = block;
            });
        }
        if constexpr (BUFFERS_RESULTS) layer.read_from(result_buffer);
        return layer;
    }

    template <bool BACKWARD, int COLUMNS, bool ALL_VARY = true, int WIDTH>
    DEVICE ColumnSums<COLUMNS> product(int layer, int first, const Rows<WIDTH>& operands) const {
        ColumnSums<COLUMNS> sums;
        if (!BACKWARD) sums.start_from(shared.biases.of(layer) + first * BLOCK, forward);
        constexpr int DEEP = Weights::panel_depth(WIDTH);
        #pragma unroll
        for (int k = 0; k < WIDTH; k += DEEP) {
            const auto panel = weights.template panel<BACKWARD, COLUMNS, DEEP, WIDTH>(layer, first, k);
            sums.template add_product<ALL_VARY, DEEP>(operands, k, panel);
            weights.end_panel();
        }
        return sums;
    }

    DEVICE Forward activate_block(const Parts<Sums>& sums, int r) const {
        if constexpr (KEEP == Keep::Slopes) return activate_with_slopes(sums, forward[r]);
        else return activate(sums, forward[r]);
    }

    template <int COLUMNS, class Put>
    DEVICE void activate_all(int layer, int first, const ColumnSums<COLUMNS>& sums, const Put& put) {
        #pragma unroll
        for (int i = 0; i < COLUMNS * ROW_TILES; ++i) {
            const int r = i % ROW_TILES, column = first + i / ROW_TILES;
            const Forward result = activate_block(sums.at[i / ROW_TILES][r], r);
            put(r, column, result.values);
            keep(layer, r, column, result);
        }
    }

    DEVICE Rows<HIDDEN_BLOCKS> forward_layer(int layer, const Rows<HIDDEN_BLOCKS>& inputs) {
        return collect(result_buffer(gradient.inputs(1)), [&](int first, const auto& put) {
            activate_all(layer, first, product<false, GROUP>(layer, first, inputs), put);
        });
    }

    DEVICE Rows<OUTPUT_BLOCKS> output_layer(const Rows<HIDDEN_BLOCKS>& values) {
        ColumnSums<1> sums[OUTPUT_BLOCKS];
        #pragma unroll
        for (int column = 0; column < OUTPUT_BLOCKS; ++column) sums[column] = product<false, 1>(DEPTH, column, values);
        Rows<OUTPUT_BLOCKS> deltas;
        BackwardStart start;
        #pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) {
            TileFinisher finisher{args.outputs, rows, tile + r, forward[r]};
            Parts<FragmentOf<Real>> true_deltas[OUTPUT_BLOCKS];
            #pragma unroll
            for (int column = 0; column < OUTPUT_BLOCKS; ++column) {
                true_deltas[column] = finisher.finish(column, rounded<Real>(sums[column].at[0][r]));
            }
            if constexpr (HAS_COTANGENT) {
                finisher.choose_scales();
                #pragma unroll
                for (int column = 0; column < OUTPUT_BLOCKS; ++column) {
                    deltas.at[r][column] = finisher.stored(true_deltas[column], finisher.backward);
                    start.deltas.at[r][column] = finisher.stored(true_deltas[column], finisher.last);
                }
                start.last_terms[r] = term_scales(forward[r], finisher.last);
                start.hidden_terms[r] = term_scales(forward[r], finisher.backward);
                backward[r] = finisher.backward;
                loss += finisher.loss;
            }
        }
        if constexpr (HAS_COTANGENT) gradient.begin_backward(start, forward);
        return deltas;
    }

    // From one layer's deltas to those of the layer before. It calls `multiplied` after its last product.
    template <bool ALL_VARY, int WIDTH, class Multiplied>
    DEVICE Rows<HIDDEN_BLOCKS> pull(int layer, const Rows<WIDTH>& deltas, Block* buffer, const Multiplied& multiplied) {
        return collect(buffer, [&](int first, const auto& put) {
            Parts<Fragment> recalled[GROUP * ROW_TILES];  // Asked for first, so that the product hides the wait.
            #pragma unroll
            for (int i = 0; i < GROUP * ROW_TILES; ++i) {
                recalled[i] = recall(layer - 1, i % ROW_TILES, first + i / ROW_TILES);
            }
            const auto sums = product<true, GROUP, ALL_VARY>(layer, first, deltas);
            if (first + GROUP == HIDDEN_BLOCKS) multiplied();
            #pragma unroll
            for (int i = 0; i < GROUP * ROW_TILES; ++i) {
                const int r = i % ROW_TILES, column = first + i / ROW_TILES;
                const Backward result = pull_block(sums.at[i / ROW_TILES][r], recalled[i], r);
                put(r, column, result.deltas);
                gradient.note_deltas(layer - 1, r, column, result.deltas);
                if (HAS_GRADIENT && !WRITES_VALUES_EARLY) gradient_inputs(layer).put(r, column, result.values);
            }
        });
    }

    DEVICE Backward pull_block(const Parts<Sums>& sums, const Parts<Fragment>& recalled, int r) const {
        if constexpr (KEEP == Keep::Slopes) return pull_by_slopes(sums, recalled, forward[r], backward[r]);
        else return pull_activation(sums, recalled, forward[r], backward[r]);
    }

    // It calls `hand_over` once the layer's input is written.
    template <bool ALL_VARY, int WIDTH, class HandOver>
    DEVICE Rows<HIDDEN_BLOCKS> pull_and(int layer, const Rows<WIDTH>& deltas, const HandOver& hand_over) {
        Block* buffer = result_buffer(kept(layer - 1).blocks);
        if constexpr (SUMS_BESIDE_ACTIVATIONS) return pull<ALL_VARY>(layer, deltas, buffer, hand_over);
        const Rows<HIDDEN_BLOCKS> earlier = pull<ALL_VARY>(layer, deltas, buffer, [] {});
        hand_over();
        return earlier;
    }

    DEVICE void give_deltas(int layer, const Rows<HIDDEN_BLOCKS>& deltas) {
        gradient.make_room();
        gradient.put_deltas(layer, deltas);
    }

    DEVICE Rows<HIDDEN_BLOCKS> backward_last_layer(const Rows<OUTPUT_BLOCKS>& deltas) {
        return pull_and<false>(DEPTH, deltas, [&] { gradient.end_layer(Index<DEPTH>{}); });
    }

    DEVICE Rows<HIDDEN_BLOCKS> backward_layer(int layer, const Rows<HIDDEN_BLOCKS>& deltas) {
        if constexpr (BORROWS) {
            gradient.make_room();
            pull<true>(layer, deltas, gradient.own_deltas(layer), [] {});
            const Rows<HIDDEN_BLOCKS> earlier = gradient.swap_deltas(layer, deltas);
            gradient.end_layer(layer);
            return earlier;
        } else {
            if (!Gradient::WORKS_BEHIND) give_deltas(layer, deltas);
            return pull_and<true>(layer, deltas, [&] {
                if (Gradient::WORKS_BEHIND) give_deltas(layer, deltas);
                gradient.end_layer(layer);
            });
        }
    }

    DEVICE void backward_first_layer(const Rows<HIDDEN_BLOCKS>& deltas) {
        if (!Gradient::WORKS_BEHIND) give_deltas(0, deltas);
        if constexpr (HAS_GRADIENT && !WRITES_EARLY) {
            load_inputs().template write_to<Gradient::ACCESS>(gradient.inputs(0));
        }
        if constexpr (WANTS_INPUT_GRADIENT) {
            #pragma unroll (BUFFERS_RESULTS || WALKS_INPUTS ? 1 : INPUT_BLOCKS)
            for (int column = 0; column < INPUT_BLOCKS; ++column) {
                const auto sums = product<true, 1>(0, column, deltas);
                #pragma unroll
                for (int r = 0; r < ROW_TILES; ++r) {
                    args.inputs.put_gradient(rows, tile + r, column, sums.at[0][r], backward[r]);
                }
            }
        }
        if (Gradient::WORKS_BEHIND) give_deltas(0, deltas);
        gradient.end_layer(Index<0>{});
    }
};

// A team is the warps that must run the same number of iterations: the block, or a warpgroup in a forward pass with
// held weights. Rows go to the first team of every block before the second of any, so a small batch still spreads over
// the multiprocessors, and the teams that it leaves idle only help to load the weights.
constexpr int TEAM_TILES = TEAM_WARPS * ROW_TILES;
static_assert(TEAM_WARPS == WARPS || (TEAM_WARPS == 4 && !HAS_GRADIENT && is_same<Weights, HeldWeights>));

// The whole block must call it.
DEVICE void run_network(const Arguments& args) {
    if (args.rows.end_before(blockIdx.x * TEAM_TILES * BLOCK)) return;
    const int64 rows = args.rows.get();
    Shared& shared = shared_memory<Shared>();
    Weights weights(shared.weights, args.parameters, args.packed_weights);
    shared.biases.fill(args.parameters);
    shared.split_weights.fill(args.parameters);
    sync_block();
    Gradient gradient(args.gradient, shared.gradient);
    Real loss = 0;
    const int team = (TEAM_WARPS < WARPS ? warpgroup_id() : 0) * gridDim.x + blockIdx.x;
    for (int64 first = team * TEAM_TILES; first * BLOCK < rows; first += gridDim.x * BLOCK_TILES) {
        const int64 tile = first + (TEAM_WARPS < WARPS ? warp_id() % TEAM_WARPS : warp_id()) * ROW_TILES;
        loss += WarpTiles<Shared, Gradient>(args, shared, weights, gradient, rows, tile).run();
    }
    weights.finish();
    gradient.finish();
    args.outputs.cotangents.report(loss);
}
