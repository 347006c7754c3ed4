// A block's rows of one layer in shared memory, and the products that read them. A piece is the 16 rows and 8 columns
// of one tensor core instruction, and a lane has four of its numbers.
//
// Generated: WIDEST, ROW_TILES.
#pragma once
#include "fields/mlp/blocks.cuh"

constexpr int PIECE = 8, ROWS = ROW_TILES * BLOCK, HIDDEN_PIECES = WARPS / ROW_TILES;

// A warp has the same piece of every hidden layer.
DEVICE int own_tile() { return warp_id() / HIDDEN_PIECES; }
DEVICE int own_piece() { return warp_id() % HIDDEN_PIECES; }

DEVICE int row_in_piece(int i) { return row_in_block(i / 2); }
DEVICE int column_in_piece(int i) { return column_in_block(0) + i % 2; }

// A lane's two values of the 8 x 8 from element(first, first_k).
template <class Element>
DEVICE Pair<Real> own_pair(const Element& element, int first, int first_k) {
    const int i = first + lane_id() / 4, k = first_k + lane_id() % 4;
    return {{element(i, k), element(i, k + 4)}};
}

struct Piece {
    Real at[PARTS][4];

    DEVICE Number get(int i) const { return Number::from_parts([&](int part) { return at[part][i]; }); }

    DEVICE void put(int i, const Number& number) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) at[part][i] = number[part];
    }

    // Adds left(row, k) times a matrix of which `right` has this lane's values, over eight k from `first`.
    template <class Left>
    DEVICE void add_product(int part, int first, const Left& left, const Pair<Real>& right) {
        mma_eight_deep(at[part], own_pair(left, 0, first), own_pair(left, 8, first), right);
    }
};

struct Stage {
    // Half a warp reads 4 x 4 values, along the rows or down the columns. This pitch gives each its own banks.
    Real at[PARTS][ROWS][WIDEST + 4];

    DEVICE void put(int row, int column, const Number& number) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) at[part][row][column] = number[part];
    }

    DEVICE void put_own(int piece, int i, const Number& number) {
        put(own_tile() * BLOCK + row_in_piece(i), piece * PIECE + column_in_piece(i), number);
    }
};

// A piece of the warp's rows times a layer's matrix, or its transpose. The stage is DEEP pieces wide. A weight is used
// once by each warp, so it comes straight from the cache.
template <bool BACKWARD, int DEEP>
DEVICE Piece times_weights(const Stage& stage, const Real* parameters, const Layer& layer, int piece) {
    const Real* const matrix = parameters + layer.weights;
    const int n_in = layer.n_in, n_out = layer.n_out;
    const auto weight = [&](int column, int k) {  // Padding loads a weight too, so that no load waits for a branch.
        const int out = BACKWARD ? k : column, in = BACKWARD ? column : k;
        const bool exists = out < n_out && in < n_in;
        const Real value = matrix[exists ? out * n_in + in : 0];
        return exists ? value : 0;
    };
    Pair<Real> weights[DEEP];
    #pragma unroll
    for (int k = 0; k < DEEP; ++k) weights[k] = own_pair(weight, piece * PIECE, k * PIECE);
    Piece sums = {};
    #pragma unroll
    for (int i = 0; HAS_BIAS && !BACKWARD && i < 4; ++i) {
        const int out = piece * PIECE + column_in_piece(i);
        const Real bias = parameters[layer.bias + smaller(out, n_out - 1)];
        sums.at[0][i] = out < n_out ? bias : 0;  // Padding must stay finite, or its weights of zero would give NaN.
    }
    #pragma unroll
    for (int i = 0; i < DEEP * PARTS; ++i) {
        const int k = i / PARTS, part = i % PARTS;
        const auto operand = [&](int row, int column) { return stage.at[part][own_tile() * BLOCK + row][column]; };
        sums.add_product(part, k * PIECE, operand, weights[k]);
    }
    return sums;
}

// The terms of one piece of deltasᵀ · inputs, by the part of the deltas. The bias is the weight of one more input, of 1.
DEVICE Piece gradient_terms(const Layer& layer, const Stage& deltas, const Stage& inputs, int first_out, int first_in) {
    Piece terms = {};
    #pragma unroll 2
    for (int first_row = 0; first_row < ROWS; first_row += PIECE) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const int partner = quotient(TOP, part);
            const auto delta = [&](int out, int row) {
                return deltas.at[part][row][smaller(first_out + out, layer.n_out - 1)];
            };
            const auto input = [&](int in, int row) {
                return in < layer.n_in ? inputs.at[partner][row][in] : Real(partner == 0);
            };
            terms.add_product(part, first_row, delta, own_pair(input, first_in, first_row));
        }
    }
    return terms;
}

// The warps take pieces of the matrix in turn, each over all of the block's rows, so a weight gets one atomic from it.
DEVICE void add_gradient(Real* gradient, const Layer& layer, const Stage& deltas, const Stage& inputs) {
    const int across = ceil_div(layer.n_in + HAS_BIAS, PIECE);
    for (int piece = warp_id(); piece < across * ceil_div(layer.n_out, BLOCK); piece += WARPS) {
        const int first_out = piece / across * BLOCK, first_in = piece % across * PIECE;
        const Piece terms = gradient_terms(layer, deltas, inputs, first_out, first_in);
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int out = first_out + row_in_piece(i), in = first_in + column_in_piece(i);
            Real sum = 0;
            #pragma unroll
            for (int part = 0; part < PARTS; ++part) sum += terms.at[part][i];
            const int64 place = in < layer.n_in ? layer.weights + out * layer.n_in + in : layer.bias + out;
            if (out < layer.n_out && in < layer.n_in + HAS_BIAS) atomic_add(gradient + place, sum);
        }
    }
}
