// How the weights reach shared memory. Every launch rounds the parameters anew, so no 16-bit copy can be stale.
#pragma once
#include "fields/mlp/coordinates.cuh"
#include "fields/mlp/fused/shape.cuh"
#include "fields/mlp/pipeline.cuh"

struct alignas(16) Biases {
    Real values[(DEPTH * HIDDEN_BLOCKS + OUTPUT_BLOCKS) * BLOCK];
    float largest;

    DEVICE Real* of(int layer) { return values + layer * HIDDEN_BLOCKS * BLOCK; }

    DEVICE void fill(const Real* parameters) {
        for (int i = threadIdx.x; HAS_BIAS && i < int(sizeof(values) / sizeof(Real)); i += THREADS) {
            const int l = smaller(i / (HIDDEN_BLOCKS * BLOCK), DEPTH), neuron = i - l * HIDDEN_BLOCKS * BLOCK;
            values[i] = neuron < LAYERS[l].n_out && LAYERS[l].bias >= 0 ? parameters[LAYERS[l].bias + neuron] : 0;
        }
        if (SCALES_BIASES && warp_id() == WARPS - 1) {
            const float found = largest_hidden_bias(parameters, LAYERS, DEPTH);
            if (lane_id() == 0) largest = found;
        }
    }
};

// The first layer's weights of raw coordinates, as coordinates.cuh splits them.
template <int BLOCKS = COORDINATE_BLOCKS>
struct SplitWeights {
    Block blocks[HIDDEN_BLOCKS][BLOCKS];

    DEVICE void fill(const Real* parameters) {
        const Layer layer = LAYERS[0];
        for (int i = warp_id(); i < HIDDEN_BLOCKS * BLOCKS; i += WARPS) {
            const int column = i / BLOCKS, k = i % BLOCKS;
            blocks[column][k].put(split_weights(parameters + layer.weights, layer.n_out, layer.n_in, column, k));
        }
    }
};

template <>
struct SplitWeights<0> {
    DEVICE void fill(const Real*) {}
};

// The whole network, loaded once.
struct HeldWeights {
    struct Storage { Block blocks[HIDDEN_BLOCKS * (INPUT_BLOCKS + MIDDLE_LAYERS * HIDDEN_BLOCKS + OUTPUT_BLOCKS)]; };
    Storage& storage;

    DEVICE HeldWeights(Storage& storage, const Real* parameters, const Block*) : storage(storage) {
        #pragma unroll 1
        for (int l = 0; l <= DEPTH; ++l) {
            const Layer layer = LAYERS[l];
            const int pitch = l ? HIDDEN_BLOCKS : INPUT_BLOCKS;
            const int blocks = pitch * (l < DEPTH ? HIDDEN_BLOCKS : OUTPUT_BLOCKS);
            const StoredMatrix stored = {layer.n_out, layer.n_in, layer.n_in, 1, blocks, 1, pitch, 1, layer.weights, 0};
            pack_matrix<true>(matrix(l), parameters, stored, warp_id(), WARPS);
        }
        if constexpr (GROUP > 1) publish_to_warpgroups();
    }

    static constexpr int panel_depth(int width) { return width; }

    // For COLUMNS blocks of results from `first`, and DEEP of the WIDTH blocks of operands, from `k`.
    template <bool BACKWARD, int COLUMNS, int DEEP, int WIDTH>
    DEVICE WeightColumns<BACKWARD> panel(int layer, int first, int k) const {
        return {matrix(layer), !BACKWARD ? WIDTH : layer ? HIDDEN_BLOCKS : INPUT_BLOCKS, first, k};
    }

    DEVICE void end_tiles() {}
    DEVICE void finish() {}

private:
    DEVICE Block* matrix(int layer) const {
        return storage.blocks + (layer ? HIDDEN_BLOCKS * (INPUT_BLOCKS + (layer - 1) * HIDDEN_BLOCKS) : 0);
    }
};

// For a network too large to hold, the weights pass through a ring of stages, again in each iteration. pack_weights.cu
// has laid them out in STEPS steps, in the order of their use, with each panel at a multiple of its size.
template <int STEPS, int STEP_BLOCKS, int RING>
struct PassingWeights {
    struct Storage { Block stages[RING][STEP_BLOCKS]; };
    Storage& storage;
    const Block* packed;
    int next_step = 0, stage = RING - 1, used = STEP_BLOCKS;

    DEVICE PassingWeights(Storage& storage, const Real*, const Block* packed) : storage(storage), packed(packed) {
        for (int ahead = 0; ahead < RING - 1; ++ahead) fetch_into(ahead);
    }

    // A panel must fit a stage, so a deep product takes several. Their depth is a power of two, which leaves no gaps.
    static constexpr int panel_depth(int width) { return width <= 16 ? width : smaller(width & -width, 16); }

    template <bool BACKWARD, int COLUMNS, int DEEP, int WIDTH>
    DEVICE WeightColumns<false> panel(int, int, int) {
        constexpr int PITCH = power_of_two_from(DEEP), SIZE = power_of_two_from(COLUMNS) * PITCH;
        static_assert(SIZE <= STEP_BLOCKS);
        used = round_up(used, SIZE);
        if (used == STEP_BLOCKS) advance();
        used += SIZE;
        return {storage.stages[stage] + used - SIZE, PITCH, 0, 0};
    }

    DEVICE void end_tiles() { used = STEP_BLOCKS; }
    DEVICE void finish() { wait_for_copies<0>(); }

private:
    static constexpr int power_of_two_from(int least) { return least > 1 ? 2 * power_of_two_from((least + 1) / 2) : 1; }

    DEVICE void fetch_into(int target) {
        copy_blocks<STEP_BLOCKS>(storage.stages[target], packed + next_step * STEP_BLOCKS, [](int i) { return i; });
        commit_copies();
        next_step = next_step + 1 == STEPS ? 0 : next_step + 1;
    }

    DEVICE void advance() {
        wait_for_copies<RING - 2>();
        if constexpr (GROUP > 1) publish_to_warpgroups();
        sync_block();
        fetch_into(stage);
        stage = (stage + 1) % RING;
        used = 0;
    }
};
