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

struct Piece {
    Real at[PARTS][4];

    DEVICE Number get(int i) const { return Number::from_parts([&](int part) { return at[part][i]; }); }

    DEVICE void put(int i, const Number& number) {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) at[part][i] = number[part];
    }

    // For each part, adds left(part, row, k) times right(part, column, k) over eight k from `first`.
    template <class Left, class Right>
    DEVICE void add_product(int first, const Left& left, const Right& right) {
        const int across = lane_id() / 4, k = first + lane_id() % 4;
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const auto pair = [&](const auto& of, int i) { return to_pair<Real>(of(part, i, k), of(part, i, k + 4)); };
            mma_eight_deep(at[part], pair(left, across), pair(left, across + 8), pair(right, across));
        }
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
    const auto operand = [&](int part, int row, int k) { return stage.at[part][own_tile() * BLOCK + row][k]; };
    const auto weight = [&](int, int column, int k) {
        const int n = piece * PIECE + column, out = BACKWARD ? k : n, in = BACKWARD ? n : k;
        return out < layer.n_out && in < layer.n_in ? parameters[layer.weights + out * layer.n_in + in] : Real(0);
    };
    Piece sums = {};
    #pragma unroll
    for (int i = 0; HAS_BIAS && !BACKWARD && i < 4; ++i) {
        const int out = piece * PIECE + column_in_piece(i);
        sums.at[0][i] = out < layer.n_out ? parameters[layer.bias + out] : 0;
    }
    #pragma unroll
    for (int k = 0; k < DEEP; ++k) sums.add_product(k * PIECE, operand, weight);
    return sums;
}

// Adds the top part of deltasᵀ · inputs. The bias is the weight of one more input, which is 1. The warps take pieces of
// the matrix in turn, each over all of the block's rows, so that a weight gets one atomic from the block.
DEVICE void add_gradient(Real* gradient, const Layer& layer, const Stage& deltas, const Stage& inputs) {
    const int across = ceil_div(layer.n_in + HAS_BIAS, PIECE);
    for (int piece = warp_id(); piece < across * ceil_div(layer.n_out, BLOCK); piece += WARPS) {
        const int first_out = piece / across * BLOCK, first_in = piece % across * PIECE;
        const auto delta = [&](int part, int out, int row) {
            return deltas.at[part][row][smaller(first_out + out, layer.n_out - 1)];
        };
        const auto input = [&](int part, int in, int row) {
            const int partner = quotient(TOP, part);
            return first_in + in < layer.n_in ? inputs.at[partner][row][first_in + in] : Real(partner == 0);
        };
        Piece terms = {};
        #pragma unroll 2
        for (int row = 0; row < ROWS; row += PIECE) terms.add_product(row, delta, input);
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
