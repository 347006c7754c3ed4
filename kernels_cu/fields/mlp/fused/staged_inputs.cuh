// Inputs that the fused kernel encodes itself, for a forward pass over the reals. A warp encodes its own rows into
// shared memory. That spares a launch and a trip through L2, and one warp's products fill another's wait for a table.
//
// Generated: Encoding, SLICES.
#pragma once
#include "fields/encodings/sample.cuh"
#include "fields/mlp/fused/shape.cuh"

struct StagedInputs {
    static constexpr bool ALL_VARY = true;
    static constexpr int ROWS = ROW_TILES * BLOCK;
    static constexpr int PITCH = ROWS + 8;  // The four planes of a quarter are then in different banks.

    struct Storage { Pair<Feature> pairs[WARPS][INPUT_BLOCKS * BLOCK / 2 * PITCH]; };
    static constexpr int STAGED_BYTES = sizeof(Storage);

    EncodingArguments encoding;

    DEVICE void stage(int64 rows, int64 tile) const {
        sync_warp();
        #pragma unroll 1
        for (int first = 0; first < ROWS; first += WARP_SIZE / LANES) {
            const int own = first + lane_id() / LANES;
            const Features staged = features();
            const RowOf<Features> sink{staged, own, own < ROWS};
            encode(smaller(tile * BLOCK + own, rows - 1), sink);
        }
        sync_warp();
    }

    // In a warp that is wholly past the end, `row` is another warp's, but every staged row is a copy of it.
    DEVICE NumberPair get_pair(int64 row, int column) const { return features().get_pair(uint32(row) % ROWS, column); }

    DEVICE void put_gradient(int64, int64, int, const Parts<Sums>&, const Scales&) const {}
    DEVICE void prefetch_tiles(int64, int64) const {}
    DEVICE void prefetch_block(int64, int64, int) const {}

private:
    // They are at the end of the block's shared memory.
    static DEVICE Features features() {
        struct Layout { char others[SHARED_BYTES - STAGED_BYTES]; Storage storage; };
        return {{shared_memory<Layout>().storage.pairs[warp_id()], PITCH}};
    }

    // With a slice for each level, every level's settings are constants, and several levels' loads are in flight.
    // That is only for a pass in which every level has the full weight.
    template <class Sink>
    DEVICE void encode(int64 row, const Sink& sink) const {
        if (SLICES > 1 && encoding.whole_levels() < SLICES) {
            return Encoding::template encode<0>(Sample(encoding, row, 0, 1), sink);
        }
        #pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            Sample sample(encoding, row, slice, SLICES);
            if (SLICES > 1) sample.whole_levels = SLICES;
            Encoding::template encode<0>(sample, sink);
        }
    }
};
