// Where the backward pass starts: the caller's g, or the gradient of a named loss.
//
// Generated: Output, N_OUTPUTS, G_PARTS, G_PAIRED, Loss (void without one), HAS_PDF.
#pragma once
#include "fields/buffers.cuh"
#include "fields/losses.cuh"

constexpr bool HAS_LOSS = !is_same<Loss, void>, HAS_COTANGENT = HAS_LOSS || G_PARTS != 0;
constexpr bool USES_LUMINANCE = is_same<Loss, losses::RelativeL2Luminance>;

DEVICE Real share_of_luminance(int column, Real prediction) {
    const Real weight = losses::luminance_weight(column, N_OUTPUTS);
    return weight ? weight * prediction : 0;
}

// For an even column and the next. Those past the last output hold nothing of use.
struct Seeds {
    NumberPair g;
    Real losses[2];
};

struct GivenCotangents {
    InputMatrix<Output, G_PARTS, G_PAIRED> g;

    DEVICE Seeds get(int64 row, int column, const NumberPair&, Real) const {
        return {g.get_pair<N_OUTPUTS>(row, column), {}};
    }
    DEVICE void prefetch_row(int64 row) const { g.prefetch_row<N_OUTPUTS>(row); }
    DEVICE void report(Real) const {}
};

template <class Named>
struct LossCotangents {
    Matrix<Real> target, pdf;
    Real* total;
    double share;  // One over the number of elements in the whole batch.

    DEVICE Seeds get(int64 row, int column, const NumberPair& y, Real luminance) const {
        const Vector<Real, 2> targets = target.get_pair<N_OUTPUTS>(row, column, has_part(G_PAIRED, 0));
        const Vector<Real, 2> densities =
            HAS_PDF ? pdf.get_pair<N_OUTPUTS>(row, column, has_part(G_PAIRED, 1)) : Vector<Real, 2>{{1, 1}};
        Seeds seeds;
        #pragma unroll
        for (int i = 0; i < 2; ++i) {
            const losses::Result result = Named::of({y[i][0], targets[i], densities[i], luminance});
            const Real weight = HAS_PDF ? Real(share) / densities[i] : Real(share);
            seeds.g[i] = Number::constant(result.gradient * weight);
            seeds.losses[i] = result.value * weight;
        }
        return seeds;
    }

    DEVICE void prefetch_row(int64 row) const { target.prefetch_row<N_OUTPUTS>(row); }

    // Called by whole warps.
    DEVICE void report(Real loss) const {
        loss = sum_across(loss);
        if (lane_id() == 0) atomic_add(total, loss);
    }
};

using Cotangents = Choose<HAS_LOSS, LossCotangents<Loss>, GivenCotangents>;
