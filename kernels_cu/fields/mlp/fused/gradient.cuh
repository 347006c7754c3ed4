// The three things that the fused kernel can do about the weight gradient. A warp writes each layer's input to
// `inputs(layer)`. Going backward, it calls begin_backward for the last layer and begin_layer for each other, with its
// deltas, and end_layer once its input is written.
#pragma once
#include "fields/mlp/fused/shape.cuh"
#include "fields/mlp/weights/gradient_slice.cuh"

constexpr int input_blocks(int layer) { return layer ? HIDDEN_BLOCKS : INPUT_BLOCKS; }

struct BackwardStart {
    Rows<OUTPUT_BLOCKS> deltas;
    RowScales last_terms, hidden_terms;  // They differ only over several parts, and if the activation is curved.
};

struct NoGradient {
    static constexpr bool INDEXES_REGISTERS = false;
    static constexpr Access ACCESS = Access::Anywhere;
    struct Arguments { int64 unused; };
    struct Storage {};

    DEVICE NoGradient(const Arguments&, Storage&) {}
    DEVICE Block* inputs(int) const { return nullptr; }
    DEVICE void begin_tiles(int64) {}
    DEVICE void begin_backward(const BackwardStart&, const RowScales&) {}
    DEVICE void begin_layer(int, const Rows<HIDDEN_BLOCKS>&) {}
    DEVICE void end_layer(int) {}
    DEVICE void finish() {}
};

// Writes inputs and deltas to global memory, for weight_gradient.cu.
struct StreamedGradient {
    static constexpr bool INDEXES_REGISTERS = false;
    static constexpr Access ACCESS = Access::Anywhere;
    struct Arguments {
        Block *inputs, *values, *deltas, *output_deltas;  // The middle two have one layer's tiles after another's.
        RowValues hidden_terms, last_terms;  // One place, without PARTS_APART.
        int64 tiles;
    };
    struct Storage {};

    const Arguments& args;
    int64 tile;

    DEVICE StreamedGradient(const Arguments& args, Storage&) : args(args) {}

    DEVICE Block* inputs(int layer) const {
        return layer ? args.values + ((layer - 1) * args.tiles + tile) * PARTS * HIDDEN_BLOCKS
                     : args.inputs + tile * PARTS * INPUT_BLOCKS;
    }

    DEVICE void begin_tiles(int64 first_tile) { tile = first_tile; }

    DEVICE void begin_backward(const BackwardStart& start, const RowScales& forward) {
        #pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) {
            save_terms(args.hidden_terms, tile + r, start.hidden_terms[r], forward[r]);
            if (PARTS_APART) save_terms(args.last_terms, tile + r, start.last_terms[r], forward[r]);
        }
        start.deltas.write_to<ACCESS>(args.output_deltas + tile * PARTS * OUTPUT_BLOCKS);
    }

    DEVICE void begin_layer(int layer, const Rows<HIDDEN_BLOCKS>& deltas) {
        deltas.write_to<ACCESS>(args.deltas + (layer * args.tiles + tile) * PARTS * HIDDEN_BLOCKS);
    }

    DEVICE void end_layer(int) {}
    DEVICE void finish() {}
};

// How a block's warps share a gradient of M x N blocks: in slices as square as can be, since a slice loads a fragment
// for each of its rows and columns. Warps that are left over each take a share of the rows.
struct Split {
    int down = 1, across = 1, shares = WARPS;

    constexpr Split(int m, int n) {
        for (; shares > 1 && ceil_div(m, down) * ceil_div(n, across) > 1; shares /= 2) {
            (ceil_div(m, down) >= ceil_div(n, across) ? down : across) *= 2;
        }
    }
};

// The warps stage their inputs and deltas in shared memory, and each sums one slice of every layer's gradient in
// registers. With EVERY_LAYER, each layer's input has a stage of its own. With HOLDS_SUMS, the sums stay in registers
// over all the rows that the block ever sees; without, they go to global memory after each layer of each iteration.
template <bool EVERY_LAYER, bool HOLDS_SUMS>
struct ResidentGradient {
    static constexpr bool INDEXES_REGISTERS = HOLDS_SUMS;
    static constexpr Access ACCESS = Access::InShared;
    static constexpr int TERMS = WARPS * SLABS;
    static constexpr int INPUTS_WIDTH =
        EVERY_LAYER ? INPUT_BLOCKS + DEPTH * HIDDEN_BLOCKS : larger(HIDDEN_BLOCKS, INPUT_BLOCKS);

    // A curved activation mixes the parts, so one scale serves them all in its hidden layers. But the top part's deltas
    // would then be lost to the biases, in a row whose values are scaled.
    static constexpr bool CURVED_APART = PARTS_APART && CURVED && SCALES_BIASES;

    struct Arguments { GradientCopies gradient; };

    struct Storage {
        Block deltas[TERMS * larger(EVERY_LAYER ? 0 : HIDDEN_BLOCKS, OUTPUT_BLOCKS)];
        Block inputs[TERMS * INPUTS_WIDTH];
        float largest[1 + (PARTS_APART + CURVED_APART) * PARTS][WARPS];
        alignas(8) float ones[SCALES_BIASES ? WARPS * ROW_TILES * BLOCK : 1];  // Each row's input to the bias.

        DEVICE Block* inputs_of(int layer) {
            return inputs + (EVERY_LAYER && layer ? TERMS * (INPUT_BLOCKS + (layer - 1) * HIDDEN_BLOCKS) : 0);
        }

        // A hidden layer's values have been summed by the time that its deltas are known.
        DEVICE Block* deltas_of(int layer) { return EVERY_LAYER && layer < DEPTH ? inputs_of(layer + 1) : deltas; }
    };

    template <int M, int N>
    struct LayerGradient {
        static constexpr int DOWN = Split(M, N).down, ACROSS = Split(M, N).across, SHARES = Split(M, N).shares;
        static constexpr int HEIGHT = ceil_div(M, DOWN), WIDTH = ceil_div(N, ACROSS), TILES = TERMS / PARTS / SHARES;
        GradientSlice<HEIGHT, WIDTH> slice = {};

        static DEVICE int first_m() { return warp_id() % DOWN * HEIGHT; }
        static DEVICE int first_n() { return warp_id() / DOWN % ACROSS * WIDTH; }
        static DEVICE int share() { return warp_id() / (DOWN * ACROSS); }

        // Of a slice that starts at `first`. Blocks past the matrix's edge repeat the last, and are dropped in the end.
        template <int SIZE, int SLICES>
        static DEVICE int within(int first, int block) {
            return SIZE % SLICES ? smaller(block, SIZE - 1 - first) : block;
        }

        // Adds COUNT parts, from `first_part`, of all this warp's tiles.
        template <int COUNT>
        DEVICE void add_terms(Storage& stage, int layer, int first_part) {
            constexpr int AT_ONCE = smaller(TILES, PARTS > 2 ? larger(2 / COUNT, 1) : 4 / COUNT);
            #pragma unroll 1
            for (int first = 0; first < TILES; first += AT_ONCE) {
                const int tile = share() * TILES + first;
                const Block* deltas = as_base(stage.deltas_of(layer) + tile * PARTS * M + first_m());
                const Block* inputs = as_base(stage.inputs_of(layer) + tile * PARTS * N + first_n());
                #pragma unroll
                for (int i = 0; i < AT_ONCE * COUNT; ++i) {
                    const int later = i / COUNT, part = first_part + i % COUNT;
                    const Block* left = deltas + (later * PARTS + part) * M;
                    const Block* right = inputs + (later * PARTS + quotient(TOP, part)) * N;
                    slice.template add<1>(
                        [&](int, int m) { return load_left<true>(left[within<M, DOWN>(first_m(), m)]); },
                        [&](int, int n) -> const Block& { return right[within<N, ACROSS>(first_n(), n)]; },
                        [&](int) { return stage.ones + (tile + later) * BLOCK; }, HAS_BIAS && part == TOP);
                }
            }
        }

        DEVICE void add(Storage& stage, int layer) { add_terms<PARTS>(stage, layer, 0); }

        // The sums start and end at `scale`.
        DEVICE void add_by_part(Storage& stage, int layer, float scale, const Number& part_scales) {
            #pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                slice.change_scale(part ? part_scales[part - 1] : scale, part_scales[part]);
                add_terms<1>(stage, layer, part);
            }
            slice.change_scale(part_scales[TOP], scale);
        }

        DEVICE void add_to(const GradientCopies& gradient, const Layer& layer, float scale) const {
            const GradientTarget target = {layer.weights, HAS_BIAS ? layer.bias : -1, layer.n_out, layer.n_in};
            slice.add_to(gradient.copy(share() * gridDim.x + blockIdx.x), target, first_m(), first_n(), scale);
        }
    };

    const Arguments& args;
    Storage& stage;
    LayerGradient<HIDDEN_BLOCKS, INPUT_BLOCKS> first;
    LayerGradient<HIDDEN_BLOCKS, HIDDEN_BLOCKS> middle[HOLDS_SUMS ? larger(MIDDLE_LAYERS, 1) : 1];
    LayerGradient<OUTPUT_BLOCKS, HIDDEN_BLOCKS> last;
    float scale = SMALLEST_TERM_SCALE;  // Of the sums: the largest of any term so far.
    Number last_scales, hidden_scales;  // Of each part in this iteration, in the last layer and in the others.
    Pair<Operand> factors[ROW_TILES][PARTS][2];  // From each row's scale to the one in use.

    DEVICE ResidentGradient(const Arguments& args, Storage& stage) : args(args), stage(stage) {}

    DEVICE Block* inputs(int layer) const { return stage.inputs_of(layer) + warp_id() * SLABS * input_blocks(layer); }

    DEVICE void begin_tiles(int64) { sync_block(); }  // The last iteration's first layer has been summed.

    DEVICE void begin_backward(const BackwardStart& start, const RowScales& forward) {
        #pragma unroll
        for (int i = 0; SCALES_BIASES && i < 2 * ROW_TILES; ++i) {
            const int row = (warp_id() * ROW_TILES + i / 2) * BLOCK + row_in_block(i % 2);
            if (lane_id() % 4 == 0) stage.ones[row] = forward[i / 2].inverse_of_real(i % 2);
        }
        choose_scales(start);
        set_factors(start.last_terms, last_scales);
        stage_deltas(DEPTH, start.deltas);
        if (CURVED) set_factors(start.hidden_terms, hidden_scales);
    }

    DEVICE void begin_layer(int layer, const Rows<HIDDEN_BLOCKS>& deltas) {
        sync_block();  // The stage is free again.
        stage_deltas(layer, deltas);
    }

    DEVICE void end_layer(int layer) {
        sync_block();
        if (layer == 0) add_to<!CURVED || CURVED_APART>(first, layer, hidden_scales);
        else if (layer == DEPTH) add_to<true>(last, layer, last_scales);
        else add_to<!CURVED || CURVED_APART>(middle[HOLDS_SUMS ? layer - 1 : 0], layer, hidden_scales);
    }

    DEVICE void finish() {
        for_each_held([&](auto& gradient, int layer) { gradient.add_to(args.gradient, LAYERS[layer], scale); });
    }

private:
    DEVICE void set_factors(const RowScales& terms, const Number& scales) {
        #pragma unroll
        for (int i = 0; i < SLABS * 2; ++i) {
            const int r = i / (2 * PARTS), part = i / 2 % PARTS;
            const float factor = terms[r].rows[i % 2][part] * inverse_of_scale(scales[part]);
            factors[r][part][i % 2] = to_pair<Operand>(factor, factor);
        }
    }

    template <int WIDTH>
    DEVICE void stage_deltas(int layer, const Rows<WIDTH>& deltas) {
        #pragma unroll
        for (int i = 0; i < SLABS * WIDTH; ++i) {
            const int r = i / (PARTS * WIDTH), part = i / WIDTH % PARTS;
            const Fragment fragment =
                rescaled(deltas.at[r][i % WIDTH][part], [&](int q) { return factors[r][part][q % 2]; });
            stage.deltas_of(layer)[warp_id() * SLABS * WIDTH + i].template put<ACCESS>(fragment);
        }
    }

    template <bool BY_PART, class Sums>
    DEVICE void add_to(Sums& sums, int layer, const Number& part_scales) {
        if (!HOLDS_SUMS) sums = {};
        if constexpr (BY_PART && PARTS_APART) sums.add_by_part(stage, layer, scale, part_scales);
        else sums.add(stage, layer);
        if (!HOLDS_SUMS) sums.add_to(args.gradient, LAYERS[layer], scale);
    }

    template <class Visit>
    DEVICE void for_each_held(const Visit& visit) {
        if (!HOLDS_SUMS) return;
        visit(first, 0);
        #pragma unroll
        for (int l = 0; l < MIDDLE_LAYERS; ++l) visit(middle[l], l + 1);
        visit(last, DEPTH);
    }

    static DEVICE float largest_of(const RowScales& terms, int part) {
        float largest = 0;
        #pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i) largest = fmaxf(largest, terms[i / 2].rows[i % 2][part]);
        return largest;
    }

    DEVICE void choose_scales(const BackwardStart& start) {
        float largest = scale;
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            largest = fmaxf(largest, largest_of(start.hidden_terms, part));
            if (PARTS_APART) offer_largest(stage.largest[1 + part], largest_of(start.last_terms, part));
            if (CURVED_APART) offer_largest(stage.largest[1 + PARTS + part], largest_of(start.hidden_terms, part));
        }
        offer_largest(stage.largest[0], largest);
        sync_block();
        raise_scale(largest_offer(stage.largest[0]));
        const auto offered = [&](bool apart, int first) {
            return Number::from_parts([&](int part) {
                return apart ? part_scale(largest_offer(stage.largest[first + part]), scale) : scale;
            });
        };
        last_scales = offered(PARTS_APART, 1);
        hidden_scales = CURVED ? offered(CURVED_APART, 1 + PARTS) : last_scales;
    }

    DEVICE void raise_scale(float raised) {
        if (raised == scale) return;
        for_each_held([&](auto& gradient, int) { gradient.slice.change_scale(scale, raised); });
        scale = raised;
    }
};
