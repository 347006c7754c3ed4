// A whole narrow network in float64, forward and backward. An activation there is a long chain of dependent
// instructions, and an equation's batch has only about 64 rows for each multiprocessor. So where fused/network.cu gives
// a warp whole layers, this gives it one piece of each: more warps, with a quarter of the chains, and less padding.
//
// Generated: LAYERS, DEPTH, N_FEATURES, WANTS_INPUT_GRADIENT, WANTS_WEIGHT_GRADIENT, MIN_BLOCKS.
#include "generated.cuh"
#include "fields/mlp/narrow/stage.cuh"
#include "fields/mlp/outputs.cuh"
#include "fields/mlp/weights/gradient_slice.cuh"

constexpr int FEATURE_PIECES = N_FEATURES / PIECE, OUTPUT_PIECES = ceil_div(N_OUTPUTS, PIECE);

using Neuron = Activated<Activation, ExactMath>;

struct Arguments {
    Features features;
    FeatureGradients feature_gradients;
    Outputs outputs;
    ChunkRows rows;
    const Real* parameters;
    GradientCopies gradient;
};

// Going forward, the layers write to the two in turn. Going backward, one has the deltas and the other the inputs.
struct Shared { Stage stages[2]; };
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One iteration of a block.
class BlockRows {
public:
    DEVICE BlockRows(const Arguments& args, int64 rows, int64 first) : args(args), rows(rows), first(first) {}

    // Returns this lane's share of a named loss.
    DEVICE Real run() const {
        Piece kept[DEPTH];  // Each layer's sums. They are in local memory, since unrolling would outgrow the cache.
        stage_features(stage(0));
        sync_block();
        #pragma unroll 1
        for (int layer = 0; layer < DEPTH; ++layer) {
            const Piece sums = forward_layer(layer);
            if (HAS_COTANGENT) kept[layer] = sums;
            sync_block();
        }
        const Real loss = own_piece() == 0 ? output_layer() : 0;
        sync_block();
        if (!HAS_COTANGENT) return 0;
        #pragma unroll 1
        for (int layer = DEPTH; layer > 0; --layer) backward_layer(layer, kept[layer - 1]);
        backward_first_layer();
        return loss;
    }

private:
    const Arguments& args;
    const int64 rows, first;

    static DEVICE Stage& stage(int layer) { return shared_memory<Shared>().stages[layer % 2]; }
    static DEVICE Stage& inputs() { return stage(DEPTH); }
    static DEVICE Stage& deltas() { return stage(DEPTH + 1); }

    // Rows past the end repeat the last one, and get deltas of zero.
    DEVICE void stage_features(Stage& target) const {
        for (int i = threadIdx.x; i < ROWS * N_FEATURES / 2; i += THREADS) {
            const int row = i % ROWS, column = i / ROWS * 2;
            const NumberPair pair = args.features.get_pair(smaller(first + row, rows - 1), column);
            target.put(row, column, pair[0]);
            target.put(row, column + 1, pair[1]);
        }
    }

    template <bool BACKWARD, int DEEP>
    DEVICE Piece product(int layer, int piece) const {
        return times_weights<BACKWARD, DEEP>(BACKWARD ? deltas() : stage(layer), args.parameters, LAYERS[layer], piece);
    }

    DEVICE Piece forward_layer(int layer) const {
        const int piece = own_piece();
        const Piece sums =
            layer ? product<false, HIDDEN_PIECES>(layer, piece) : product<false, FEATURE_PIECES>(0, piece);
        #pragma unroll
        for (int i = 0; i < 4; ++i) stage(layer + 1).put_own(piece, i, Neuron(sums.get(i)).value);
        return sums;
    }

    // One warp takes all of a tile's outputs, because a loss may need several of them at once.
    DEVICE Real output_layer() const {
        const Scales unscaled{};
        TileFinisher finisher{args.outputs, rows, first / BLOCK + own_tile(), unscaled};
        #pragma unroll
        for (int piece = 0; piece < OUTPUT_PIECES; ++piece) {
            const Piece sums = product<false, HIDDEN_PIECES>(DEPTH, piece);
            #pragma unroll
            for (int i = 0; i < 4; i += 2) {
                const NumberPair z = {sums.get(i), sums.get(i + 1)};
                const NumberPair pair = finisher.finish_pair(piece / 2, piece % 2 * 2 + i / 2, z);
                #pragma unroll
                for (int j = 0; HAS_COTANGENT && j < 2; ++j) deltas().put_own(piece, i + j, pair[j]);
            }
        }
        return finisher.loss;
    }

    // From one layer's deltas to those of the layer before, whose sums were `kept`.
    DEVICE void backward_layer(int layer, const Piece& kept) const {
        const int piece = own_piece();
        Piece pulled = layer < DEPTH ? product<true, HIDDEN_PIECES>(layer, piece)
                                     : product<true, OUTPUT_PIECES>(DEPTH, piece);
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
            const Neuron neuron(kept.get(i));
            pulled.put(i, neuron.pull(pulled.get(i)));
            if (WANTS_WEIGHT_GRADIENT) inputs().put_own(piece, i, neuron.value);
        }
        end_layer(layer);
        #pragma unroll
        for (int i = 0; i < 4; ++i) deltas().put_own(piece, i, pulled.get(i));
        sync_block();
    }

    DEVICE void backward_first_layer() const {
        if (WANTS_WEIGHT_GRADIENT) stage_features(inputs());
        for (int piece = own_piece(); WANTS_INPUT_GRADIENT && piece < FEATURE_PIECES; piece += HIDDEN_PIECES) {
            const Piece pulled = product<true, HIDDEN_PIECES>(0, piece);
            #pragma unroll
            for (int i = 0; i < 2 * PARTS; ++i) {
                const int part = i / 2, half = i % 2 * 2;
                const int64 row = first + own_tile() * BLOCK + row_in_piece(half);
                args.feature_gradients.parts[part].pair(row, piece * PIECE + column_in_piece(0)) =
                    to_pair<Real>(pulled.at[part][half], pulled.at[part][half + 1]);
            }
        }
        end_layer(0);
    }

    // Afterwards, both stages are free.
    DEVICE void end_layer(int layer) const {
        if (WANTS_WEIGHT_GRADIENT) {
            sync_block();
            add_gradient(args.gradient.copy(blockIdx.x), LAYERS[layer], deltas(), inputs());
        }
        sync_block();
    }
};

KERNEL(narrow_network, Arguments, MIN_BLOCKS) {
    const int64 rows = args.rows.get();
    Real loss = 0;
    for (int64 first = blockIdx.x * ROWS; first < rows; first += gridDim.x * ROWS) {
        loss += BlockRows(args, rows, first).run();
    }
    args.outputs.cotangents.report(loss);
}
