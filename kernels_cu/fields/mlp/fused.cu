// A whole network, forward and backward, on tensor cores. A warp owns ROW_TILES tiles of 16 rows, and carries them through
// every layer in registers. A block holds the weights in shared memory, and stays resident until the batch is done.
//
// Generated: Inputs, Gradient, WANTS_INPUT_GRADIENT, KEEPS_IN_REGISTERS, MIN_BLOCKS.
#include "generated.cuh"
#include "fields/mlp/fused_gradient.cuh"
#include "fields/mlp/fused_inputs.cuh"

constexpr bool RESIDENT = is_same<Gradient, ResidentGradient>, STREAMED = is_same<Gradient, StreamedGradient>;

// Registers can only be indexed by constants. Otherwise a loop keeps the code small, and quick to compile.
constexpr int LAYER_UNROLL = RESIDENT || (HAS_COTANGENT && KEEPS_IN_REGISTERS) ? larger(MIDDLE_LAYERS, 1) : 1;

struct Arguments {
    Inputs inputs;
    Outputs outputs;
    const float* parameters;
    int64 rows;
    Block* kept;
    int64 kept_tiles;  // For each layer.
    Gradient::Arguments gradient;
};

struct Shared {
    Weights weights;
    Gradient::Stage stage;
};

// One warp's trip through the network.
class Trip {
public:
    DEVICE Trip(const Arguments& args, Weights& weights, Gradient& gradient, int64 tile)
        : args(args), weights(weights), gradient(gradient), tile(tile) {}

    // Returns this lane's share of a named loss.
    DEVICE float run() {
        #pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) forward[r] = input_scales(args.inputs, args.rows, tile + r, INPUT_BLOCKS);
        const Rows<INPUT_BLOCKS> inputs = load_inputs();
        Rows<HIDDEN_BLOCKS> values = forward_layer(0, inputs);
        #pragma unroll (LAYER_UNROLL)
        for (int layer = 1; layer < DEPTH; ++layer) values = forward_layer(layer, values);
        const Rows<OUTPUT_BLOCKS> output_deltas = output_layer(values);
        if constexpr (HAS_COTANGENT) {
            gradient.begin_rows(tile, forward, backward);
            Rows<HIDDEN_BLOCKS> deltas = backward_layer(DEPTH, output_deltas);
            #pragma unroll (LAYER_UNROLL)
            for (int layer = DEPTH - 1; layer > 0; --layer) deltas = backward_layer(layer, deltas);
            backward_first_layer(deltas, KEEPS_IN_REGISTERS ? inputs : load_inputs());
        }
        return loss;
    }

private:
    const Arguments& args;
    Weights& weights;
    Gradient& gradient;
    const int64 tile;
    RowScales forward, backward;
    Rows<HIDDEN_BLOCKS> kept_in_registers[KEEPS_IN_REGISTERS ? DEPTH : 1];
    float loss = 0;

    DEVICE Rows<INPUT_BLOCKS> load_inputs() const {
        Rows<INPUT_BLOCKS> inputs;
        #pragma unroll
        for (int i = 0; i < ROW_TILES * INPUT_BLOCKS; ++i) {
            const int r = i / INPUT_BLOCKS, column = i % INPUT_BLOCKS;
            inputs.at[r][column] = input_block(args.inputs, args.rows, tile + r, column, forward[r]);
        }
        return inputs;
    }

    // Unless they are streamed, a warp reuses its own few tiles of scratch, which therefore stay in cache.
    DEVICE int64 kept_tile(int layer, int r) const {
        return layer * args.kept_tiles + (STREAMED ? tile : (blockIdx.x * WARPS + warp_id()) * ROW_TILES) + r;
    }

    DEVICE void keep(int layer, int r, int column, const Parts<Fragment>& kept) {
        if constexpr (KEEPS_IN_REGISTERS) kept_in_registers[layer].at[r][column] = kept;
        else BlockMatrix{args.kept, HIDDEN_BLOCKS}.put(kept_tile(layer, r), column, kept);
    }

    DEVICE Parts<Fragment> recall(int layer, int r, int column) const {
        if constexpr (KEEPS_IN_REGISTERS) return kept_in_registers[layer].at[r][column];
        else return BlockMatrix{args.kept, HIDDEN_BLOCKS}.get(kept_tile(layer, r), column);
    }

    template <int WIDTH>
    DEVICE ColumnSums forward_sums(int layer, int column, const Rows<WIDTH>& inputs) const {
        ColumnSums sums;
        sums.start_from(weights.bias(layer) + column * BLOCK);
        sums.add_product<false>(inputs, weights.matrix(layer) + column * WIDTH, 1);
        return sums;
    }

    template <int WIDTH>
    DEVICE Rows<HIDDEN_BLOCKS> forward_layer(int layer, const Rows<WIDTH>& inputs) {
        Rows<HIDDEN_BLOCKS> values;
        #pragma unroll
        for (int column = 0; column < HIDDEN_BLOCKS; ++column) {
            const ColumnSums sums = forward_sums(layer, column, inputs);
            #pragma unroll
            for (int r = 0; r < ROW_TILES; ++r) {
                const Forward result = activate(sums.at[r], forward[r]);
                values.at[r][column] = result.values;
                if constexpr (HAS_COTANGENT) keep(layer, r, column, result.kept);
            }
        }
        return values;
    }

    DEVICE Rows<OUTPUT_BLOCKS> output_layer(const Rows<HIDDEN_BLOCKS>& values) {
        ColumnSums sums[OUTPUT_BLOCKS];
        #pragma unroll
        for (int column = 0; column < OUTPUT_BLOCKS; ++column) sums[column] = forward_sums(DEPTH, column, values);
        Rows<OUTPUT_BLOCKS> deltas;
        #pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) {
            TileFinisher finisher{args.outputs, args.rows, tile + r, forward[r]};
            Parts<FragmentOf<Real>> true_deltas[OUTPUT_BLOCKS];
            #pragma unroll
            for (int column = 0; column < OUTPUT_BLOCKS; ++column) true_deltas[column] = finisher.finish(column, rounded<Real>(sums[column].at[r]));
            if constexpr (HAS_COTANGENT) {
                finisher.backward.choose_for_deltas(forward[r]);
                #pragma unroll
                for (int column = 0; column < OUTPUT_BLOCKS; ++column) deltas.at[r][column] = finisher.stored(true_deltas[column]);
                backward[r] = finisher.backward;
                loss += finisher.loss;
            }
        }
        return deltas;
    }

    // From one layer's deltas to those of the layer before.
    template <int WIDTH>
    DEVICE Rows<HIDDEN_BLOCKS> backward_layer(int layer, const Rows<WIDTH>& deltas) {
        gradient.begin_layer(layer, deltas);
        Rows<HIDDEN_BLOCKS> earlier;
        #pragma unroll
        for (int column = 0; column < HIDDEN_BLOCKS; ++column) {
            Parts<Fragment> kept[ROW_TILES];  // Asked for first, so that the product hides the wait.
            #pragma unroll
            for (int r = 0; r < ROW_TILES; ++r) kept[r] = recall(layer - 1, r, column);
            ColumnSums sums;
            sums.add_product<true>(deltas, weights.matrix(layer) + column, HIDDEN_BLOCKS);
            #pragma unroll
            for (int r = 0; r < ROW_TILES; ++r) {
                const Backward result = pull_activation(sums.at[r], kept[r], forward[r], backward[r]);
                earlier.at[r][column] = result.deltas;
                gradient.put_input(layer, r, column, result.values);
            }
        }
        gradient.end_layer(layer);
        return earlier;
    }

    DEVICE void backward_first_layer(const Rows<HIDDEN_BLOCKS>& deltas, const Rows<INPUT_BLOCKS>& inputs) {
        gradient.begin_layer(0, deltas);
        #pragma unroll
        for (int column = 0; column < INPUT_BLOCKS; ++column) {
            ColumnSums sums;
            if constexpr (WANTS_INPUT_GRADIENT) sums.add_product<true>(deltas, weights.matrix(0) + column, INPUT_BLOCKS);
            #pragma unroll
            for (int r = 0; r < ROW_TILES; ++r) {
                if constexpr (WANTS_INPUT_GRADIENT) args.inputs.put_gradient(args.rows, tile + r, column, sums.at[r], backward[r]);
                gradient.put_input(0, r, column, inputs.at[r][column]);
            }
        }
        gradient.end_layer(0);
    }
};

KERNEL(fused_network, Arguments, MIN_BLOCKS) {
    constexpr int BLOCK_TILES = WARPS * ROW_TILES;
    Shared& shared = shared_memory<Shared>();
    shared.weights.fill(args.parameters);
    Gradient gradient(args.gradient, shared.stage);
    float loss = 0;
    for (int64 first = blockIdx.x * BLOCK_TILES; first * BLOCK < args.rows; first += gridDim.x * BLOCK_TILES) {
        loss += Trip(args, shared.weights, gradient, first + warp_id() * ROW_TILES).run();
    }
    gradient.finish();
    args.outputs.cotangents.report(loss);
}
