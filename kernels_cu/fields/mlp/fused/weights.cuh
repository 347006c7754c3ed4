// How the weights reach shared memory. Every launch rounds the parameters anew, so no 16-bit copy can be stale.
//
// Generated: WEIGHTS_ALIGNED, which says that every row of every matrix starts at a multiple of 16 bytes.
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
    static constexpr int BLOCKS = HIDDEN_BLOCKS * (INPUT_BLOCKS + MIDDLE_LAYERS * HIDDEN_BLOCKS + OUTPUT_BLOCKS);
    struct Storage { Block blocks[BLOCKS]; };
    Storage& storage;

    // A short pass spends most of its time here, waiting for memory. So each warp has many blocks in flight, of
    // whichever layers, and a lane takes a whole row of a quarter.
    DEVICE HeldWeights(Storage& storage, const Real* parameters, const Block*) : storage(storage) {
        constexpr int IN_FLIGHT = smaller<int>(ceil_div(BLOCKS, WARPS), 32 / sizeof(Real));
        #pragma unroll 1
        for (int first = warp_id(); first < BLOCKS; first += IN_FLIGHT * WARPS) {
            QuarterRow rows[IN_FLIGHT];
            #pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) rows[i].read(parameters, Place(smaller(first + i * WARPS, BLOCKS - 1)));
            #pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                if (first + i * WARPS < BLOCKS) rows[i].write(storage.blocks, Place(first + i * WARPS));
            }
        }
        if constexpr (GROUP > 1) publish_to_warpgroups();
    }

    static constexpr int panel_depth(int width) { return width; }

    // For COLUMNS blocks of results from `first`, and DEEP of the WIDTH blocks of operands, from `k`.
    template <bool BACKWARD, int COLUMNS, int DEEP, int WIDTH>
    DEVICE WeightColumns<BACKWARD> panel(int layer, int first, int k) const {
        return {matrix(layer), !BACKWARD ? WIDTH : layer ? HIDDEN_BLOCKS : INPUT_BLOCKS, first, k};
    }

    DEVICE void end_panel() {}
    DEVICE void end_tiles() {}
    DEVICE void finish() {}

private:
    // A lane's row of a quarter, for one of the blocks. Each layer is a plain grid of quarters.
    struct Place {
        int layer, row, column, quarter;

        DEVICE explicit Place(uint32 block) {
            const uint32 later = block - HIDDEN_BLOCKS * INPUT_BLOCKS;
            const bool is_first = block < HIDDEN_BLOCKS * INPUT_BLOCKS;
            const int pitch = is_first ? INPUT_BLOCKS : HIDDEN_BLOCKS;
            const int down = is_first ? block / INPUT_BLOCKS : later / HIDDEN_BLOCKS;  // From the top of layer 0 or 1.
            const int across = is_first ? block % INPUT_BLOCKS : later % HIDDEN_BLOCKS;
            const int middle = is_first ? 0 : smaller(down / HIDDEN_BLOCKS, MIDDLE_LAYERS);
            const int lower = lane_id() / 16, right = lane_id() / 8 % 2;
            layer = is_first ? 0 : 1 + middle;
            row = (down - middle * HIDDEN_BLOCKS) * BLOCK + 8 * lower + lane_id() % 8;
            column = across * BLOCK + 8 * right;
            quarter = QUARTERS * (block - across) + 2 * (lower * pitch + across) + right;
        }
    };

    struct QuarterRow {
        static constexpr int READ = WEIGHTS_ALIGNED ? 16 / sizeof(Real) : 1, WRITTEN = 8 / sizeof(Operand);  // Pairs.
        Vector<Real, READ> pieces[8 / READ];

        DEVICE void read(const Real* parameters, const Place& place) {
            const Layer& layer = LAYERS[place.layer];
            const Real* first = parameters + layer.weights + (place.row * layer.n_in + place.column);
            #pragma unroll
            for (int i = 0; i < 8; i += READ) {
                const bool exists = place.row < layer.n_out && place.column + i < layer.n_in;
                pieces[i / READ] = exists ? load<Vector<Real, READ>>(first + i) : Vector<Real, READ>{};
            }
        }

        DEVICE void write(Block* blocks, const Place& place) const {
            Operand* quarter = reinterpret_cast<Operand*>(blocks) + place.quarter * QUARTER_VALUES;
            #pragma unroll
            for (int first = 0; first < 8; first += 2 * WRITTEN) {
                Vector<Pair<Operand>, WRITTEN> pairs;
                #pragma unroll
                for (int i = 0; i < WRITTEN; ++i) pairs[i] = to_pair<Operand>(at(first + 2 * i), at(first + 2 * i + 1));
                store(quarter + place_in_quarter<Operand>(lane_id() % 8, first), pairs);
            }
        }

        DEVICE Real at(int i) const { return pieces[i / READ][i % READ]; }
    };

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
    const bool goes_early = warpgroup_id();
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

    // The second warpgroup goes on to the next step before its activations, and the first after its own. So one
    // multiplies while the other activates. In step with each other, they would leave the tensor cores idle meanwhile.
    DEVICE void end_panel() {
        if (goes_early && used == STEP_BLOCKS) advance();
    }

    DEVICE void end_tiles() { used = used ? STEP_BLOCKS : 0; }

    DEVICE void finish() {
        if (used) sync_block_from_anywhere();  // The other warpgroup may have gone on.
        wait_for_copies<0>();
    }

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
        sync_block_from_anywhere();
        fetch_into(stage);
        stage = (stage + 1) % RING;
        used = 0;
    }
};
