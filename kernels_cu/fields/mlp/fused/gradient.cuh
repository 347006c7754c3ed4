// What the fused kernel does about the weight gradient: these two, or resident_gradient.cuh. A warp writes each layer's
// input to `inputs(layer)`. Going backward, it gives the last layer's deltas to begin_backward. It gives any other's
// twice: to note_deltas as each block is worked out, and whole to put_deltas, after make_room. It calls end_layer once
// a layer's deltas and input are there. A gradient that WORKS_BEHIND is then still at work, and make_room waits for it.
#pragma once
#include "fields/mlp/fused/shape.cuh"

constexpr int input_blocks(int layer) { return layer ? HIDDEN_BLOCKS : INPUT_BLOCKS; }

struct BackwardStart {
    Rows<OUTPUT_BLOCKS> deltas;
    RowScales last_terms, hidden_terms;  // They differ only over several parts, and if the activation is curved.
};

// The others replace the calls that they need.
struct IdleGradient {
    static constexpr bool INDEXES_REGISTERS = false, WORKS_BEHIND = false;
    static constexpr Access ACCESS = Access::Anywhere;
    struct Storage {};

    DEVICE Block* inputs(int) const { return nullptr; }
    DEVICE void begin_tiles(int64) {}
    DEVICE void begin_backward(const BackwardStart&, const RowScales&) {}
    DEVICE void note_deltas(int, int, int, const Parts<Fragment>&) const {}
    DEVICE void make_room() {}
    DEVICE void put_deltas(int, const Rows<HIDDEN_BLOCKS>&) {}
    DEVICE void end_layer(int) {}
    DEVICE void finish() {}
};

struct NoGradient : IdleGradient {
    struct Arguments { int64 unused; };

    DEVICE NoGradient(const Arguments&, Storage&) {}
};

// Writes inputs and deltas to global memory, for weight_gradient.cu.
struct StreamedGradient : IdleGradient {
    struct Arguments {
        Block *inputs, *values, *deltas, *output_deltas;  // The middle two have one layer's tiles after another's.
        RowValues hidden_terms, last_terms;  // One place, without PARTS_APART.
        int64 tiles;
    };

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

    // A whole layer's stores at once would fill the queue to memory, and the warp would stand still.
    DEVICE void note_deltas(int layer, int r, int column, const Parts<Fragment>& deltas) const {
        const BlockMatrix matrix{args.deltas + (layer * args.tiles + tile) * PARTS * HIDDEN_BLOCKS, HIDDEN_BLOCKS};
        matrix.put(r, column, deltas);
    }
};
