// What layer.cu does with a finished block of sums. `recall` is apart from `finish` so that all of a tile's loads
// are in flight together, rather than each waiting behind a store.
#pragma once
#include "fields/mlp/coordinates.cuh"
#include "fields/mlp/neurons.cuh"

struct Bias {
    Parameters<PARAMETER_PARTS> parameters;
    int64 offset, count;  // The count is 0 without a bias.

    // Parameters with several parts come only with operands that have no scales.
    DEVICE void add_to(Parts<Sums>& sums, int column, const Scales& scales) const {
        static_assert(PARAMETER_PARTS == 1 || !SCALED);
        #pragma unroll
        for (int i = 0; i < 2 * QUARTERS; ++i) {
            const int neuron = column * BLOCK + column_in_block(i / 2) + i % 2;
            const Number bias = neuron < count ? parameters.get(offset + neuron) : Number{};
            #pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                const Real stored = bias[part] * scales.inverse_of_real(i / 2 % 2);
                if (has_part(PARAMETER_PARTS, part)) sums[part].at(i / 2, i % 2) += stored;
            }
        }
    }
};

// What both forward epilogues add to a product: the bias, and the coordinates' low parts if the layer reads the
// features.
struct ForwardEpilogue {
    Bias bias;
    Matrix<Real> x;
    ChunkRows rows;
    int64 matrix, neurons, features;  // The matrix that multiplies the features is at -1 if there is none.
    RowValues forward;

    DEVICE Scales scales(int64 tile) const { return Scales::load<true>(forward, tile); }
    DEVICE int recall(int64, int) const { return 0; }

    DEVICE void complete(int64 tile, int column, Parts<Sums>& sums, const Scales& scales) const {
        bias.add_to(sums, column, scales);
        #pragma unroll
        for (int block = 0; block < COORDINATE_BLOCKS && matrix >= 0; ++block) {
            const Fragment weights = split_weights(bias.parameters.parts[0] + matrix, neurons, features, column, block);
            multiply(sums[0], split_coordinates(x, rows.get(), tile, block, scales), weights);
        }
    }
};

struct ToHiddenValues : ForwardEpilogue {
    BlockMatrix values, kept;  // `kept` is null if no backward pass follows, or if it can use `values`.

    DEVICE void finish(int64 tile, int column, Parts<Sums>& sums, const Scales& scales, int) const {
        complete(tile, column, sums, scales);
        const Forward result = activate(sums, scales);
        values.put(tile, column, result.values);
        if (!KEEPS_OUTPUT && kept.blocks) kept.put(tile, column, result.kept);
    }
};

struct ToOutputSums : ForwardEpilogue {
    BlockMatrixOf<Real> result;

    DEVICE void finish(int64 tile, int column, Parts<Sums>& sums, const Scales& scales, int) const {
        complete(tile, column, sums, scales);
        result.put(tile, column, rounded<Real>(sums));
    }
};

struct ToHiddenDeltas {
    RowValues forward, backward;
    BlockMatrix kept, deltas;

    struct BothScales { Scales forward, backward; };

    DEVICE BothScales scales(int64 tile) const {
        return {Scales::load<true>(forward, tile), Scales::load<false>(backward, tile)};
    }

    DEVICE Parts<Fragment> recall(int64 tile, int column) const { return kept.get(tile, column); }

    DEVICE void finish(int64 tile, int column, const Parts<Sums>& sums, const BothScales& scales,
                       const Parts<Fragment>& recalled) const {
        deltas.put(tile, column, pull_activation(sums, recalled, scales.forward, scales.backward).deltas);
    }
};

struct ToFeatureGradients {
    FeatureGradients gradients;
    int64 add;

    DEVICE int scales(int64) const { return 0; }
    DEVICE int recall(int64, int) const { return 0; }

    DEVICE void finish(int64 tile, int column, const Parts<Sums>& sums, int, int) const {
        put_feature_gradients(gradients, tile, column, sums, add);
    }
};
