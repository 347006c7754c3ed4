// Where a warp of the fused kernel keeps each hidden layer until the backward pass needs it.
//
// Generated: KEEP.
#pragma once
#include "fields/mlp/fused/shape.cuh"

enum class Keep {
    Nothing,    // There is no backward pass.
    Signs,      // One bit for each ReLU, in shared memory.
    Slopes,     // Those of slopes.cuh, in shared memory.
    AsInputs,   // Where the weight gradient will look for the next layer's input, which later takes its place.
    InShared,
    InScratch,  // The warp's own few tiles of global memory, which it reuses, so that they stay in L2.
};

constexpr int LAYER_BLOCKS = SLABS * HIDDEN_BLOCKS;  // Of one warp.

template <class T>  // Of 16 bits.
struct KeptSigns {
    unsigned char bits[DEPTH][HIDDEN_BLOCKS][ROW_TILES][THREADS];

    DEVICE void put(int layer, int r, int column, const FragmentOf<T>& values) {
        uint32 word = 0;
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) word |= where_nonzero(values.quarters[q], Packed<T>{BOTH << q}).bits;
        bits[layer][column][r][threadIdx.x] = word | word >> 12;
    }

    // Values that are zero just where the kept ones were.
    DEVICE Parts<FragmentOf<T>> get(int layer, int r, int column) const {
        const uint32 byte = bits[layer][column][r][threadIdx.x], word = byte | byte << 12;
        Parts<FragmentOf<T>> gates = {};
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) gates[0].quarters[q].bits = word & BOTH << q;
        return gates;
    }

private:
    static constexpr uint32 BOTH = 0x10001;  // A bit in each half of a pair.
};

struct KeptBlocks { Block blocks[WARPS][DEPTH * LAYER_BLOCKS]; };
struct NoStorage {};

constexpr bool is_in_shared_blocks(Keep keep) { return keep == Keep::InShared || keep == Keep::Slopes; }

template <Keep KEEP>
using KeptStorage =
    Choose<KEEP == Keep::Signs, KeptSigns<Operand>, Choose<is_in_shared_blocks(KEEP), KeptBlocks, NoStorage>>;
