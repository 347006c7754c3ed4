// The three things that the fused kernel can do about the weight gradient. For each layer, from the last to the first,
// it calls begin_layer with the deltas, put_input with each block of the layer's input, and end_layer.
#pragma once
#include "fields/mlp/fused_shape.cuh"
#include "fields/mlp/gradient_slice.cuh"

struct NoGradient {
    struct Arguments { int64 unused; };
    struct Stage {};

    DEVICE NoGradient(const Arguments&, Stage&) {}
    DEVICE void begin_rows(int64, const RowScales&, const RowScales&) {}
    template <int WIDTH> DEVICE void begin_layer(int, const Rows<WIDTH>&) {}
    DEVICE void put_input(int, int, int, const Parts<Fragment>&) {}
    DEVICE void end_layer(int) {}
    DEVICE void finish() {}
};

// Writes inputs and deltas to global memory, for weight_gradient.cu.
struct StreamedGradient {
    struct Arguments {
        Block *inputs, *values, *deltas, *output_deltas;  // The middle two have a layer's tiles after another's.
        RowValues term_scales;
        int64 tiles;
    };
    struct Stage {};

    const Arguments& args;
    int64 first_tile;

    DEVICE StreamedGradient(const Arguments& args, Stage&) : args(args) {}

    DEVICE void begin_rows(int64 tile, const RowScales& forward, const RowScales& backward) {
        first_tile = tile;
        #pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) term_scales(forward[r], backward[r]).save(args.term_scales, tile + r);
    }

    template <int WIDTH>
    DEVICE void begin_layer(int layer, const Rows<WIDTH>& deltas) {
        const BlockMatrix matrix{layer == DEPTH ? args.output_deltas : args.deltas, WIDTH};
        #pragma unroll
        for (int i = 0; i < ROW_TILES * WIDTH; ++i) {
            matrix.put(layer % DEPTH * args.tiles + first_tile + i / WIDTH, i % WIDTH, deltas.at[i / WIDTH][i % WIDTH]);
        }
    }

    // `values` is also where the forward pass kept each layer, so a ReLU's are there already.
    DEVICE void put_input(int layer, int r, int column, const Parts<Fragment>& input) {
        if (layer == 0) BlockMatrix{args.inputs, INPUT_BLOCKS}.put(first_tile + r, column, input);
        else if (!KEEPS_OUTPUT) BlockMatrix{args.values, HIDDEN_BLOCKS}.put((layer - 1) * args.tiles + first_tile + r, column, input);
    }

    DEVICE void end_layer(int) {}
    DEVICE void finish() {}
};

// How a block's warps share a gradient of M x N blocks: in slices as square as can be, since a slice loads a fragment
// for each of its rows and columns. Warps that are left over take turns with the batch's rows.
struct Split {
    int down = 1, across = 1, turns = WARPS;

    constexpr Split(int m, int n) {
        for (; turns > 1 && ceil_div(m, down) * ceil_div(n, across) > 1; turns /= 2) {
            (ceil_div(m, down) >= ceil_div(n, across) ? down : across) *= 2;
        }
    }
};

// The warps stage their inputs and deltas in shared memory, and each sums one slice of every layer's gradient in
// registers, over all the rows that the block ever sees.
struct ResidentGradient {
    static constexpr int TERMS = WARPS * ROW_TILES * PARTS;

    struct Arguments { float* gradient; };

    struct Stage {
        Block deltas[TERMS][larger(HIDDEN_BLOCKS, OUTPUT_BLOCKS)];
        Block inputs[TERMS][larger(HIDDEN_BLOCKS, INPUT_BLOCKS)];
        float largest[WARPS];
    };

    template <int M, int N>
    struct LayerGradient {
        static constexpr int DOWN = Split(M, N).down, ACROSS = Split(M, N).across, TURNS = Split(M, N).turns;
        static constexpr int HEIGHT = ceil_div(M, DOWN), WIDTH = ceil_div(N, ACROSS);
        GradientSlice<HEIGHT, WIDTH> slice = {};

        static DEVICE int first_m() { return warp_id() % DOWN * HEIGHT; }
        static DEVICE int first_n() { return warp_id() / DOWN % ACROSS * WIDTH; }

        DEVICE void add(const Stage& stage) {
            constexpr int TILES = TERMS / PARTS / TURNS;
            #pragma unroll (PARTS > 2 ? 1 : 4 / PARTS)
            for (int tile = 0; tile < TILES; ++tile) {
                #pragma unroll
                for (int part = 0; part < PARTS; ++part) {
                    const int term = (warp_id() / (DOWN * ACROSS) * TILES + tile) * PARTS + part;
                    slice.add([&](int m) -> const Block& { return stage.deltas[term][M % DOWN ? smaller(first_m() + m, M - 1) : first_m() + m]; },
                              [&](int n) -> const Block& { return stage.inputs[term][N % ACROSS ? smaller(first_n() + n, N - 1) : first_n() + n]; },
                              HAS_BIAS && part == TOP, [](const Fragment& fragment) { return fragment; });
                }
            }
        }

        DEVICE void add_to(float* gradient, const Layer& layer, float scale) const {
            float* bias = HAS_BIAS && layer.bias >= 0 ? gradient + layer.bias : nullptr;
            slice.add_to({gradient + layer.weights, bias, layer.n_out, layer.n_in}, first_m(), first_n(), scale);
        }
    };

    const Arguments& args;
    Stage& stage;
    LayerGradient<HIDDEN_BLOCKS, INPUT_BLOCKS> first;
    LayerGradient<HIDDEN_BLOCKS, HIDDEN_BLOCKS> middle[larger(MIDDLE_LAYERS, 1)];
    LayerGradient<OUTPUT_BLOCKS, HIDDEN_BLOCKS> last;
    float scale = SMALLEST_TERM_SCALE;  // Of the sums: the largest of any term so far.
    Pair<Operand> factors[ROW_TILES][PARTS][2];  // From each row's scale to that one.

    DEVICE ResidentGradient(const Arguments& args, Stage& stage) : args(args), stage(stage) {}

    DEVICE void begin_rows(int64, const RowScales& forward, const RowScales& backward) {
        RowScales terms;
        float largest = scale;
        #pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) {
            terms[r] = term_scales(forward[r], backward[r]);
            #pragma unroll
            for (int part = 0; part < PARTS; ++part) largest = fmaxf(largest, fmaxf(terms[r].rows[0][part], terms[r].rows[1][part]));
        }
        raise_scale(largest_in_block(largest));
        #pragma unroll
        for (int i = 0; i < ROW_TILES * PARTS * 2; ++i) {
            const int r = i / (2 * PARTS), part = i / 2 % PARTS;
            const float factor = terms[r].rows[i % 2][part] * inverse_of_scale(scale);
            factors[r][part][i % 2] = to_pair<Operand>(factor, factor);
        }
    }

    template <int WIDTH>
    DEVICE void begin_layer(int layer, const Rows<WIDTH>& deltas) {
        if (layer < DEPTH) sync_block();  // The stage is free again. For the last layer, begin_rows has waited.
        #pragma unroll
        for (int i = 0; i < ROW_TILES * PARTS * WIDTH; ++i) {
            const int r = i / (PARTS * WIDTH), part = i / WIDTH % PARTS;
            Fragment fragment = deltas.at[r][i % WIDTH][part];
            #pragma unroll
            for (int q = 0; q < QUARTERS; ++q) fragment.quarters[q] = fragment.quarters[q] * factors[r][part][q % 2];
            stage.deltas[term(r, part)][i % WIDTH].put(fragment);
        }
    }

    DEVICE void put_input(int, int r, int column, const Parts<Fragment>& input) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) stage.inputs[term(r, quotient(TOP, part))][column].put(input[part]);
    }

    DEVICE void end_layer(int layer) {
        sync_block();
        if (layer == 0) first.add(stage);
        else if (layer == DEPTH) last.add(stage);
        else middle[layer - 1].add(stage);
    }

    DEVICE void finish() {
        for_each_layer([&](auto& gradient, int layer) { gradient.add_to(args.gradient, LAYERS[layer], scale); });
    }

private:
    static DEVICE int term(int r, int part) { return (warp_id() * ROW_TILES + r) * PARTS + part; }

    template <class Visit>
    DEVICE void for_each_layer(const Visit& visit) {
        visit(first, 0);
        #pragma unroll
        for (int l = 0; l < MIDDLE_LAYERS; ++l) visit(middle[l], l + 1);
        visit(last, DEPTH);
    }

    DEVICE float largest_in_block(float largest) {
        largest = max_across(largest);
        if (lane_id() == 0) stage.largest[warp_id()] = largest;
        sync_block();
        #pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) largest = fmaxf(largest, stage.largest[warp]);
        return largest;
    }

    DEVICE void raise_scale(float raised) {
        if (raised == scale) return;
        for_each_layer([&](auto& gradient, int) { gradient.slice.scale_by(scale * inverse_of_scale(raised)); });
        scale = raised;
    }
};
