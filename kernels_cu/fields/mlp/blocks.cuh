// Every matrix in a network is cut into 16x16 blocks, which have one layout in global memory, in shared memory and in
// registers: four 8x8 quarters, down first and then across. A lane holds two adjacent values of each quarter. A warp
// thus moves a quarter as one contiguous line, with no padding and no bank conflict, and one layer's sums are, lane for
// lane, the next layer's operands.
#pragma once
#include "fields/buffers.cuh"
#include "fields/mlp/layer_shape.cuh"

constexpr int BLOCK = 16, QUARTERS = 4, QUARTER_VALUES = 64;

DEVICE int row_in_block(int quarter) { return quarter % 2 * 8 + lane_id() / 4; }
DEVICE int column_in_block(int quarter) { return quarter / 2 * 8 + lane_id() % 4 * 2; }

// Where a value is in its quarter. Only 16-bit values have a transposing load. Wider ones are read down columns, by
// lanes whose rows would meet in the same banks, so the pieces of each 128-byte line are shuffled by its number.
template <class T>
DEVICE int place_in_quarter(int row, int column) {
    const int shuffle = sizeof(T) == 8 ? row / 2 * 4 : sizeof(T) == 4 ? row / 4 * 8 : 0;
    return 8 * row + column ^ shuffle;
}

template <class T>
DEVICE int own_place() { return place_in_quarter<T>(row_in_block(0), column_in_block(0)); }

// A lane's share of a block.
template <class T>
struct FragmentOf { Pair<T> quarters[QUARTERS]; };

// A fragment of 16-bit values moves in four instructions, or in one where more is known about its block.
enum class Access {
    Anywhere,
    InShared,
    Private,  // A lane reads only what it wrote itself, so its values can lie together.
};

template <class T>
struct alignas(16) BlockOf {
    T values[QUARTERS][QUARTER_VALUES];

    template <Access ACCESS = Access::Anywhere>
    DEVICE FragmentOf<T> get() const {
        FragmentOf<T> fragment;
        if constexpr (is_half<T> && ACCESS == Access::Private) {
            fragment = bit_cast<FragmentOf<T>>(load<Line>(own_line()));
        } else if constexpr (is_half<T> && ACCESS == Access::InShared) {
            sync_warp();
            load_matrices<false>(fragment.quarters, own_line());
        } else {
            #pragma unroll
            for (int q = 0; q < QUARTERS; ++q) fragment.quarters[q] = load<Pair<T>>(values[q] + own_place<T>());
        }
        return fragment;
    }

    template <Access ACCESS = Access::Anywhere>
    DEVICE void put(const FragmentOf<T>& fragment) {
        if constexpr (is_half<T> && ACCESS == Access::Private) {
            store(own_line(), bit_cast<Line>(fragment));
        } else if constexpr (is_half<T> && ACCESS == Access::InShared && CAN_STORE_MATRICES) {
            store_matrices(fragment.quarters, own_line());
        } else {
            #pragma unroll
            for (int q = 0; q < QUARTERS; ++q) store(values[q] + own_place<T>(), fragment.quarters[q]);
        }
    }

private:
    using Line = Vector<uint32, QUARTERS>;

    DEVICE T* own_line() { return reinterpret_cast<T*>(this) + 8 * lane_id(); }
    DEVICE const T* own_line() const { return reinterpret_cast<const T*>(this) + 8 * lane_id(); }
};

using Fragment = FragmentOf<Operand>;
using Block = BlockOf<Operand>;

// A lane's share of a block of accumulators.
struct Sums {
    Real halves[2][4];  // Left and right, as mma has them.

    DEVICE Real& at(int quarter, int i) { return halves[quarter / 2][quarter % 2 * 2 + i]; }
    DEVICE Real at(int quarter, int i) const { return halves[quarter / 2][quarter % 2 * 2 + i]; }

    template <class T = Operand>
    DEVICE FragmentOf<T> rounded() const {
        FragmentOf<T> fragment;
        #pragma unroll
        for (int q = 0; q < QUARTERS; ++q) fragment.quarters[q] = to_pair<T>(at(q, 0), at(q, 1));
        return fragment;
    }
};

// ---- Numbers, which are the same place in each part's block.

template <class T>
DEVICE Parts<FragmentOf<T>> rounded(const Parts<Sums>& sums) {
    Parts<FragmentOf<T>> fragments;
    #pragma unroll
    for (int part = 0; part < PARTS; ++part) fragments[part] = sums[part].template rounded<T>();
    return fragments;
}

DEVICE NumberPair get_numbers(const Parts<Sums>& sums, int quarter) {
    return {Number::from_parts([&](int part) { return sums[part].at(quarter, 0); }),
            Number::from_parts([&](int part) { return sums[part].at(quarter, 1); })};
}

template <class T>
DEVICE NumberPair get_numbers(const Parts<FragmentOf<T>>& fragments, int quarter) {
    return {Number::from_parts([&](int part) { return unpack(fragments[part].quarters[quarter])[0]; }),
            Number::from_parts([&](int part) { return unpack(fragments[part].quarters[quarter])[1]; })};
}

template <class T>
DEVICE void put_numbers(Parts<FragmentOf<T>>& fragments, int quarter, const NumberPair& numbers) {
    #pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        fragments[part].quarters[quarter] = to_pair<T>(numbers[0][part], numbers[1][part]);
    }
}

// A matrix of numbers in memory. A tile is 16 rows; the blocks of each of its parts lie together.
template <class T, Access ACCESS = Access::Anywhere>
struct BlockMatrixOf {
    BlockOf<T>* blocks;
    int64 width;  // In blocks.

    DEVICE BlockOf<T>& block(int64 tile, int part, int column) const {
        return blocks[(tile * PARTS + part) * width + column];
    }

    DEVICE Parts<FragmentOf<T>> get(int64 tile, int column) const {
        Parts<FragmentOf<T>> fragments;
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) fragments[part] = block(tile, part, column).template get<ACCESS>();
        return fragments;
    }

    DEVICE void put(int64 tile, int column, const Parts<FragmentOf<T>>& fragments) const {
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) block(tile, part, column).template put<ACCESS>(fragments[part]);
    }
};

using BlockMatrix = BlockMatrixOf<Operand>;

// Rounds a matrix into blocks, with zeros past its edges. A warp does a block, and has several in flight.
// With GRID, each row of blocks has all its upper quarters and then all its lower ones. The matrix is then a plain grid
// of quarters, evenly spaced both ways, as a warpgroup product needs it.
template <bool GRID>
DEVICE void pack_matrix(Block* blocks, const Real* parameters, const StoredMatrix& matrix, int warp, int warps) {
    constexpr int IN_FLIGHT = 4;
    for (int first = warp; first < matrix.blocks; first += IN_FLIGHT * warps) {
        Sums values[IN_FLIGHT];
        #pragma unroll
        for (int i = 0; i < IN_FLIGHT * 2 * QUARTERS; ++i) {
            const int index = first + i / (2 * QUARTERS) * warps, q = i / 2 % QUARTERS;
            const int row = matrix.block_row(index) * BLOCK + row_in_block(q);
            const int column = matrix.block_column(index) * BLOCK + column_in_block(q) + i % 2;
            const Real* value = parameters + matrix.offset + (row * matrix.row_stride + column * matrix.column_stride);
            values[i / (2 * QUARTERS)].at(q, i % 2) = row < matrix.rows && column < matrix.columns ? *value : 0;
        }
        #pragma unroll
        for (int i = 0; i < IN_FLIGHT * QUARTERS; ++i) {
            const int index = first + i / QUARTERS * warps, q = i % QUARTERS, column = index % matrix.pitch;
            const int quarter = GRID ? QUARTERS * (index - column) + q % 2 * 2 * matrix.pitch + 2 * column + q / 2
                                     : QUARTERS * index + q;
            Operand* place = reinterpret_cast<Operand*>(blocks + matrix.first_block) + quarter * QUARTER_VALUES;
            if (index < matrix.blocks) store(place + own_place<Operand>(), values[i / QUARTERS].rounded().quarters[q]);
        }
    }
}
