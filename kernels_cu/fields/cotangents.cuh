// Where the backward pass starts: the caller's g, or the gradient of a named loss.
//
// Generated: Output, N_OUTPUTS, G_PARTS, Loss (void without one), HAS_PDF.
#pragma once
#include "fields/buffers.cuh"
#include "fields/losses.cuh"

constexpr bool HAS_LOSS = !is_same<Loss, void>, HAS_COTANGENT = HAS_LOSS || G_PARTS != 0;
constexpr bool USES_LUMINANCE = is_same<Loss, losses::RelativeL2Luminance>;

DEVICE Real share_of_luminance(int column, Real prediction) {
    const Real weight = losses::luminance_weight(column, N_OUTPUTS);
    return weight ? weight * prediction : 0;
}

struct Seed {
    Number g;
    Real loss;
};

struct GivenCotangents {
    InputMatrix<Output, G_PARTS> g;

    DEVICE Seed get(int64 row, int column, const Number&, Real) const { return {g.get(row, column), 0}; }
    DEVICE void report(Real) const {}
};

template <class Named>
struct LossCotangents {
    Matrix<Real> target, pdf;
    Real* total;
    double share;  // One over the number of elements in the whole batch.

    DEVICE Seed get(int64 row, int column, const Number& y, Real luminance) const {
        const Real density = HAS_PDF ? pdf.get(row, column) : 1, weight = Real(share) / density;
        const losses::Result result = Named::of({y[0], target.get(row, column), density, luminance});
        return {Number::constant(result.gradient * weight), result.value * weight};
    }

    // Called by whole warps.
    DEVICE void report(Real loss) const {
        loss = sum_across(loss);
        if (lane_id() == 0) atomic_add(total, loss);
    }
};

using Cotangents = Choose<HAS_LOSS, LossCotangents<Loss>, GivenCotangents>;
