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
    // whichever layers.
    DEVICE HeldWeights(Storage& storage, const Real* parameters, const Block*) : storage(storage) {
        constexpr int IN_FLIGHT = smaller<int>(ceil_div(BLOCKS, WARPS), 32 / sizeof(Real));
        #pragma unroll 1
        for (int first = warp_id(); first < BLOCKS; first += IN_FLIGHT * WARPS) {
            Pieces own[IN_FLIGHT];
            #pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) own[i].read(parameters, Place(smaller(first + i * WARPS, BLOCKS - 1)));
            #pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                if (first + i * WARPS < BLOCKS) own[i].write(storage.blocks, Place(first + i * WARPS));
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
    // Of one of the blocks. Each layer is a plain grid of quarters.
    struct Place {
        int layer, row, column, quarter, pitch;

        DEVICE explicit Place(uint32 block) {
            const uint32 later = block - HIDDEN_BLOCKS * INPUT_BLOCKS;
            const bool is_first = block < HIDDEN_BLOCKS * INPUT_BLOCKS;
            const int down = is_first ? block / INPUT_BLOCKS : later / HIDDEN_BLOCKS;  // From the top of layer 0 or 1.
            const int across = is_first ? block % INPUT_BLOCKS : later % HIDDEN_BLOCKS;
            const int middle = is_first ? 0 : smaller(down / HIDDEN_BLOCKS, MIDDLE_LAYERS);
            layer = is_first ? 0 : 1 + middle;
            row = (down - middle * HIDDEN_BLOCKS) * BLOCK;
            column = across * BLOCK;
            quarter = QUARTERS * (block - across) + 2 * across;
            pitch = is_first ? INPUT_BLOCKS : HIDDEN_BLOCKS;
        }
    };

    // A lane's share of a block, in pieces of 16 bytes. Neighbouring lanes go along a row, since a load costs L2 one
    // request for each line that eight lanes touch.
    struct Pieces {
        static constexpr int SIZE = 16 / sizeof(Real), ACROSS = BLOCK / SIZE, COUNT = BLOCK * ACROSS / WARP_SIZE;
        static constexpr int READ = WEIGHTS_ALIGNED ? SIZE : 1;
        Vector<Real, READ> values[COUNT][SIZE / READ];

        DEVICE void read(const Real* parameters, const Place& place) {
            const Layer& layer = LAYERS[place.layer];
            #pragma unroll
            for (int i = 0; i < COUNT * SIZE; i += READ) {
                const int row = place.row + row_of(i / SIZE), column = place.column + first_column() + i % SIZE;
                const Real* address = parameters + layer.weights + (row * layer.n_in + column);
                const bool exists = row < layer.n_out && column < layer.n_in;
                values[i / SIZE][i % SIZE / READ] = exists ? load<Vector<Real, READ>>(address) : Vector<Real, READ>{};
            }
        }

        DEVICE void write(Block* blocks, const Place& place) const {
            #pragma unroll
            for (int piece = 0; piece < COUNT; ++piece) {
                const auto at = [&](int i) { return values[piece][i / READ][i % READ]; };
                Vector<Pair<Operand>, SIZE / 2> pairs;
                #pragma unroll
                for (int i = 0; i < SIZE / 2; ++i) pairs[i] = to_pair<Operand>(at(2 * i), at(2 * i + 1));
                const uint32 row = row_of(piece), column = first_column();
                const int quarter = place.quarter + row / 8 * 2 * place.pitch + column / 8;
                Operand* first = reinterpret_cast<Operand*>(blocks) + quarter * QUARTER_VALUES;
                store(first + place_in_quarter<Operand>(row % 8, column % 8), pairs);
            }
        }

        static DEVICE int row_of(int piece) { return piece * (WARP_SIZE / ACROSS) + lane_id() / ACROSS; }
        static DEVICE int first_column() { return lane_id() % ACROSS * SIZE; }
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
