// The weight gradient of a fused kernel that sums it itself. gradient.cuh says how a warp calls it.
//
// Generated: SUMS_ON_WARPGROUPS.
#pragma once
#include "fields/mlp/fused/gradient.cuh"
#include "fields/mlp/fused/layer_sums.cuh"

// The warps stage their inputs and deltas in shared memory, and each sums one slice of every layer's gradient in
// registers. With EVERY_LAYER, each layer's input has a stage of its own. With HOLDS_SUMS, the sums stay in registers
// over all the rows that the block ever sees; without, they go to global memory after each layer of each iteration.
template <bool EVERY_LAYER, bool HOLDS_SUMS>
struct ResidentGradient : IdleGradient {
    static constexpr bool INDEXES_REGISTERS = HOLDS_SUMS;
    static constexpr bool WORKS_BEHIND = SUMS_ON_WARPGROUPS && EVERY_LAYER && HOLDS_SUMS;
    static constexpr Access ACCESS = Access::InShared;
    static constexpr int TERMS = WARPS * SLABS;
    static constexpr int INPUTS_WIDTH =
        EVERY_LAYER ? INPUT_BLOCKS + DEPTH * HIDDEN_BLOCKS : larger(HIDDEN_BLOCKS, INPUT_BLOCKS);

    // A curved activation mixes the parts, so one scale serves them all in its hidden layers. But the top part's deltas
    // would then be lost to the biases, in a row whose values are scaled.
    static constexpr bool CURVED_APART = PARTS_APART && CURVED && SCALES_BIASES;
    static constexpr bool HIDDEN_APART = !CURVED || CURVED_APART;

    // A warpgroup product reads up to four tiles past the last.
    static constexpr bool STAGES_ONES = SCALES_BIASES || (HAS_BIAS && SUMS_ON_WARPGROUPS);
    static constexpr int ONES = STAGES_ONES ? (BLOCK_TILES + 4) * BLOCK : 1;

    struct Arguments { GradientCopies gradient; };

    struct Storage {
        // Each row's input to the bias. They come first because compute-sanitizer takes any left operand of a warpgroup
        // product for 2 KiB, although this one repeats a single matrix.
        alignas(16) Operand ones[ONES];
        Block deltas[TERMS * larger(EVERY_LAYER ? 0 : HIDDEN_BLOCKS, OUTPUT_BLOCKS)];
        Block inputs[TERMS * INPUTS_WIDTH];
        float largest[1 + (PARTS_APART + CURVED_APART) * PARTS][WARPS];

        DEVICE Block* inputs_of(int layer) {
            return inputs + (EVERY_LAYER && layer ? TERMS * (INPUT_BLOCKS + (layer - 1) * HIDDEN_BLOCKS) : 0);
        }

        // A hidden layer's values have been summed by the time that its deltas are known.
        DEVICE Block* deltas_of(int layer) { return EVERY_LAYER && layer < DEPTH ? inputs_of(layer + 1) : deltas; }
    };

    template <int M, int N, bool IS_LAST = false>
    using LayerSums = Choose<SUMS_ON_WARPGROUPS, WarpgroupSums<M, N, IS_LAST>, WarpSums<M, N>>;

    const Arguments& args;
    Storage& stage;
    LayerSums<HIDDEN_BLOCKS, INPUT_BLOCKS> first;
    LayerSums<HIDDEN_BLOCKS, HIDDEN_BLOCKS> middle[HOLDS_SUMS ? larger(MIDDLE_LAYERS, 1) : 1];
    LayerSums<OUTPUT_BLOCKS, HIDDEN_BLOCKS, true> last;
    float scale = SMALLEST_TERM_SCALE;  // Of the sums: the largest of any term so far.
    Number last_scales, hidden_scales;  // Of each part in this iteration, in the last layer and in the others.
    Pair<Operand> factors[ROW_TILES][PARTS][2];  // From each row's scale to the one in use.

    DEVICE ResidentGradient(const Arguments& args, Storage& stage) : args(args), stage(stage) {}

    DEVICE Block* inputs(int layer) const { return stage.inputs_of(layer) + warp_id() * SLABS * input_blocks(layer); }

    DEVICE void begin_tiles(int64) { sync_block(); }  // The last iteration's first layer has been summed.

    DEVICE void begin_backward(const BackwardStart& start, const RowScales& forward) {
        #pragma unroll
        for (int i = 0; STAGES_ONES && i < 2 * ROW_TILES; ++i) {
            const int row = (warp_id() * ROW_TILES + i / 2) * BLOCK + row_in_block(i % 2);
            if (lane_id() % 4 == 0) stage.ones[row] = convert<Operand>(forward[i / 2].inverse_of_real(i % 2));
        }
        choose_scales(start);
        set_factors(start.last_terms, last_scales);
        put_deltas(DEPTH, start.deltas);
        if (CURVED) set_factors(start.hidden_terms, hidden_scales);
    }

    DEVICE void make_room() {
        wait_for_sums();
        sync_block();
    }

    template <int WIDTH>
    DEVICE void put_deltas(int layer, const Rows<WIDTH>& deltas) {
        #pragma unroll
        for (int column = 0; column < WIDTH; ++column) put_column(layer, deltas, column);
    }

    // After make_room, the warp may leave a PrivateMatrix here, if it then calls swap_deltas in place of put_deltas.
    DEVICE Block* own_deltas(int layer, int width = HIDDEN_BLOCKS) const {
        return stage.deltas_of(layer) + warp_id() * SLABS * width;
    }

    // Returns what was left. It goes column by column, since registers have no room for both.
    DEVICE Rows<HIDDEN_BLOCKS> swap_deltas(int layer, const Rows<HIDDEN_BLOCKS>& deltas) {
        Rows<HIDDEN_BLOCKS> left;
        const PrivateMatrix waiting{own_deltas(layer), HIDDEN_BLOCKS};
        #pragma unroll
        for (int column = 0; column < HIDDEN_BLOCKS; ++column) {
            #pragma unroll
            for (int r = 0; r < ROW_TILES; ++r) left.at[r][column] = waiting.get(r, column);
            sync_warp();
            put_column(layer, deltas, column);
        }
        return left;
    }

    DEVICE void end_layer(Index<DEPTH>) { add_to<true>(last, DEPTH, last_scales); }
    DEVICE void end_layer(int layer) { add_to<HIDDEN_APART>(middle[HOLDS_SUMS ? layer - 1 : 0], layer, hidden_scales); }

    DEVICE void end_layer(Index<0>) {
        add_to<HIDDEN_APART>(first, 0, hidden_scales);
        wait_for_sums();  // ptxas runs every product alone if one is still under way when a loop repeats.
    }

    DEVICE void finish() {
        for_each_held([&](auto& sums, int layer) { add_to_gradient(sums, layer); });
    }

private:
    DEVICE void wait_for_sums() {
        for_each_held([](auto& sums, int) { sums.wait(); });
    }

    DEVICE void set_factors(const RowScales& terms, const Number& scales) {
        #pragma unroll
        for (int i = 0; i < SLABS * 2; ++i) {
            const int r = i / (2 * PARTS), part = i / 2 % PARTS;
            const float factor = terms[r].rows[i % 2][part] * inverse_of_scale(scales[part]);
            factors[r][part][i % 2] = to_pair<Operand>(factor, factor);
        }
    }

    template <int WIDTH>
    DEVICE void put_column(int layer, const Rows<WIDTH>& deltas, int column) {
        #pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            const int r = slab / PARTS, part = slab % PARTS;
            const auto factor = [&](int q) { return factors[r][part][q % 2]; };
            Block& block = own_deltas(layer, WIDTH)[slab * WIDTH + column];
            block.template put<ACCESS>(rescaled(deltas.at[r][column][part], factor));
        }
    }

    template <bool BY_PART, class Sums>
    DEVICE void add_to(Sums& sums, int layer, const Number& part_scales) {
        if constexpr (SUMS_ON_WARPGROUPS) publish_to_warpgroups();
        sync_block();
        const StagedTerms terms = {stage.deltas_of(layer), stage.inputs_of(layer), stage.ones};
        if (!HOLDS_SUMS) sums = {};
        if constexpr (BY_PART && PARTS_APART) add_by_part(sums, terms, part_scales);
        else sums.template add_terms<PARTS>(terms, 0);
        if (HOLDS_SUMS) return;
        sums.wait();
        add_to_gradient(sums, layer);
    }

    // The sums start and end at `scale`.
    template <class Sums>
    DEVICE void add_by_part(Sums& sums, const StagedTerms& terms, const Number& part_scales) const {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            sums.change_scale(part ? part_scales[part - 1] : scale, part_scales[part]);
            sums.template add_terms<1>(terms, part);
            sums.wait();
        }
        sums.change_scale(part_scales[TOP], scale);
    }

    template <class Sums>
    DEVICE void add_to_gradient(const Sums& sums, int index) const {
        const Layer layer = LAYERS[index];
        sums.add_to(args.gradient, {layer.weights, HAS_BIAS ? layer.bias : -1, layer.n_out, layer.n_in}, scale);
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
        for_each_held([&](auto& sums, int) { sums.change_scale(scale, raised); });
        scale = raised;
    }
};
