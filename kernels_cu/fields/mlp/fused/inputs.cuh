// Where the fused kernel's inputs come from, and where their gradient goes.
//
// Generated: N_INPUTS, WANTED_DX.
#pragma once
#include "fields/encodings/bases.cuh"
#include "fields/mlp/fused/shape.cuh"

struct WithoutStage {
    static constexpr int STAGED_BYTES = 0;
    DEVICE void stage(int64, int64) const {}
};

// From an encoding's own kernels.
struct EncodedInputs : WithoutStage {
    static constexpr bool ALL_VARY = true;
    Features features;
    FeatureGradients gradients;

    DEVICE NumberPair get_pair(int64 row, int column) const { return features.get_pair(row, column); }

    // A tile of a plane is one line or half of one, so a lane takes a plane.
    DEVICE void prefetch_tiles(int64 rows, int64 tile) const {
        #pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) {
            const int64 row = smaller((tile + r) * BLOCK, rows - 1);
            for (int column = 2 * lane_id(); column < INPUT_BLOCKS * BLOCK; column += 2 * WARP_SIZE) {
                prefetch(&features.real.pair(row, column));
                #pragma unroll
                for (int i = 2; i < 2 * PARTS; ++i) {
                    prefetch(&features.rest[i / 2].pair(smaller(row + i % 2 * 8, rows - 1), column));
                }
            }
        }
    }

    DEVICE void prefetch_block(int64, int64, int) const {}

    DEVICE void put_gradient(int64, int64 tile, int column, const Parts<Sums>& sums, const Scales& scales) const {
        if (column == 0) scales.save(gradients.scales, tile);
        put_feature_gradients(gradients, tile, column, sums, false);
    }
};

// From DirectFeatures. Only a basis of one column can give its gradient here: other columns of the same input would be
// in other lanes.
template <class Direct>
struct DirectInputs : Direct, WithoutStage {
    static_assert(Direct::COUNT == 1 || !WANTED_DX);
    static constexpr bool ALL_VARY = Direct::WIDTH % BLOCK == 0 && PARTS == 1;
    OutputMatrix<Real, WANTED_DX, N_INPUTS> dx;

    DEVICE void prefetch_tiles(int64 rows, int64 tile) const {
        this->x.template prefetch_row<N_INPUTS>(own_row(rows, tile));
    }

    DEVICE void prefetch_block(int64 rows, int64 tile, int block) const {
        if (Direct::COUNT == 1 && (block + 1) * BLOCK <= N_INPUTS) {
            this->x.template prefetch_row<BLOCK>(own_row(rows, tile), block * BLOCK);
        }
    }

    DEVICE void put_gradient(int64 rows, int64 tile, int block, const Parts<Sums>& sums, const Scales& scales) const {
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) {
            const int64 row = tile * BLOCK + row_in_block(q);
            const int column = block * BLOCK + column_in_block(q);
            if (row >= rows) continue;
            const NumberPair g = scales.true_values(get_numbers(sums, q), q), x = this->inputs_of(row, column);
            const auto pulled = [&](int i) { return g[i] * basis_function<typename Direct::Basis, 1>(0, x[i]); };
            dx.put_pair(row, column, {pulled(0), pulled(1)});
        }
    }
};
