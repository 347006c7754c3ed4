// How numbers lie in global memory. A part outside a compile-time set is never stored, and loads as zero.
//
// Generated: Operand, Feature, FEATURE_GAIN, HAS_COUNT.
#pragma once
#include "fields/numbers.cuh"

constexpr int PREFETCH_BYTES = 64;  // What L2 fetches from memory at a time.

// Two adjacent values that move as one.
template <class T>
using Pair = Choose<is_half<T>, Packed<T>, Vector<T, 2>>;

template <class T>
DEVICE Pair<T> to_pair(Real first, Real second) {
    if constexpr (is_half<T>) return pack<T>(first, second);
    else return {{T(first), T(second)}};
}

template <class T>
DEVICE Vector<T, 2> unpack(const Vector<T, 2>& pair) { return pair; }

// The rows of a chunk. With HAS_COUNT, the batch ends at a row that only the device knows, perhaps before this chunk.
struct ChunkRows {
    int64 first, most;
    const int* count;

    DEVICE int64 get() const { return HAS_COUNT ? larger(smaller(*count - first, most), 0LL) : most; }

    // Whether a block or a warp that would start at `row` has nothing to do. Without a count, none is launched.
    DEVICE bool end_before(int64 row) const { return HAS_COUNT && row >= get(); }
};

// A caller's array, with any strides.
template <class T>
struct Matrix {
    const T* data;
    int64 row_stride, column_stride;

    DEVICE const T* address(int64 row, int column) const { return data + row * row_stride + column * column_stride; }
    DEVICE Real get(int64 row, int column) const { return convert<Real>(*address(row, column)); }

    // `column` is even, and those past the width repeat earlier ones. `paired` promises that one load can get both.
    template <int WIDTH>
    DEVICE Vector<Real, 2> get_pair(int64 row, int column, bool paired) const {
        if (!paired) return {{get(row, smaller(column, WIDTH - 1)), get(row, smaller(column + 1, WIDTH - 1))}};
        const auto pair = unpack(load<Pair<T>>(data + row * row_stride + smaller(column, WIDTH - 2)));
        return {{pair[0], pair[1]}};
    }

    template <int WIDTH>
    DEVICE void prefetch_row(int64 row, int first = 0) const {
        #pragma unroll
        for (int i = 0; i < WIDTH; i += PREFETCH_BYTES / sizeof(T)) prefetch(address(row, first + i));
    }
};

template <class T, uint32 PRESENT, uint32 PAIRED = 0>
struct InputMatrix {
    Parts<Matrix<T>> parts;

    DEVICE Number get(int64 row, int column) const {
        return Number::from_parts([&](int i) { return has_part(PRESENT, i) ? parts[i].get(row, column) : Real(0); });
    }

    template <int WIDTH>
    DEVICE NumberPair get_pair(int64 row, int column) const {
        NumberPair values{};
        #pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            if (!has_part(PRESENT, i)) continue;
            const auto pair = parts[i].template get_pair<WIDTH>(row, column, has_part(PAIRED, i));
            values[0][i] = pair[0];
            values[1][i] = pair[1];
        }
        return values;
    }

    template <int WIDTH>
    DEVICE void prefetch_row(int64 row, int first = 0) const {
        #pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            if (has_part(PRESENT, i)) parts[i].template prefetch_row<WIDTH>(row, first);
        }
    }
};

// A contiguous array of our own making.
template <class T, uint32 WANTED, int WIDTH>
struct OutputMatrix {
    Parts<T*> parts;

    DEVICE void put(int64 row, int column, const Number& value) const {
        #pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            if (has_part(WANTED, i)) parts[i][row * WIDTH + column] = convert<T>(value[i]);
        }
    }

    // `column` is even. Columns past the width are dropped.
    DEVICE void put_pair(int64 row, int column, const NumberPair& values) const {
        if (column >= WIDTH) return;
        if constexpr (WIDTH % 2) {
            put(row, column, values[0]);
            if (column + 1 < WIDTH) put(row, column + 1, values[1]);
        } else {
            #pragma unroll
            for (int i = 0; i < PARTS; ++i) {
                if (has_part(WANTED, i)) store(parts[i] + row * WIDTH + column, to_pair<T>(values[0][i], values[1][i]));
            }
        }
    }
};

// The flat parameter vector. Real parameters stay `Real`, so that products with them stay cheap.
template <uint32 PRESENT>
struct Parameters {
    using Value = Choose<PRESENT == 1, Real, Number>;
    Parts<const Real*> parts;

    DEVICE Number get(int64 index) const {
        return Number::from_parts([&](int i) { return has_part(PRESENT, i) ? parts[i][index] : Real(0); });
    }

    // Those from an entry on, in the table at `offset`.
    template <int FEATURES>
    DEVICE Parameters from_entry(int64 offset, uint32 entry) const {
        Parameters later = *this;
        #pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            if (has_part(PRESENT, i)) later.parts[i] = step_to<FEATURES>(parts[i] + offset, entry);
        }
        return later;
    }

    // N consecutive values from `index`, which is a multiple of ALIGNMENT.
    template <int ALIGNMENT, int N>
    DEVICE void get(int64 index, Value (&values)[N]) const {
        #pragma unroll
        for (int first = 0; first < N; first += ALIGNMENT) {
            if constexpr (PRESENT == 1) {
                const auto piece = load<Vector<Real, ALIGNMENT>>(parts[0] + index + first);
                #pragma unroll
                for (int i = 0; i < ALIGNMENT; ++i) values[first + i] = piece[i];
            } else {
                #pragma unroll
                for (int i = 0; i < ALIGNMENT; ++i) values[first + i] = get(index + first + i);
            }
        }
    }
};

// Values on their way between an encoding and a network. Each pair of columns is a plane with its rows together,
// so that both sides move whole sectors: an encoding's warp has one pair of many rows, a network's has four pairs of
// eight.
template <class T>
struct ColumnPairs {
    Pair<T>* pairs;
    int64 rows;

    DEVICE Pair<T>& pair(int64 row, uint32 column) const { return pairs[(column >> 1) * rows + row]; }
    DEVICE T& at(int64 row, uint32 column) const { return reinterpret_cast<T*>(&pair(row, column))[column & 1]; }
};

// What a kernel does with the slopes of encodings/grid/jacobian.cuh.
enum class Jacobian { Unused, Saved, Read };

// The other parts stay in full precision: they fit a 16-bit type only once their row's scale is known. The real part
// is stored times FEATURE_GAIN, a power of two that lifts fresh tables out of float16's subnormal numbers.
struct Features {
    ColumnPairs<Feature> real;
    Parts<ColumnPairs<Real>> rest;  // Part 0 is unused.

    DEVICE void put(int64 row, int column, const Number& value) const {
        real.at(row, column) = convert<Feature>(value[0] * FEATURE_GAIN);
        put_rest(row, column, value);
    }

    DEVICE void put_pair(int64 row, int column, const NumberPair& values) const {
        real.pair(row, column) = to_pair<Feature>(values[0][0] * FEATURE_GAIN, values[1][0] * FEATURE_GAIN);
        put_rest(row, column, values);
    }

    DEVICE void put_rest(int64 row, int column, const Number& value) const {
        #pragma unroll
        for (int i = 1; i < PARTS; ++i) rest[i].at(row, column) = value[i];
    }

    DEVICE void put_rest(int64 row, int column, const NumberPair& values) const {
        #pragma unroll
        for (int i = 1; i < PARTS; ++i) rest[i].pair(row, column) = to_pair<Real>(values[0][i], values[1][i]);
    }

    DEVICE NumberPair get_pair(int64 row, int column) const {
        NumberPair values;
        #pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            const auto pair = i ? unpack(rest[i].pair(row, column)) : unpack(real.pair(row, column));
            values[0][i] = i ? pair[0] : pair[0] * (Real(1) / FEATURE_GAIN);
            values[1][i] = i ? pair[1] : pair[1] * (Real(1) / FEATURE_GAIN);
        }
        return values;
    }
};

// 16-bit operands are stored divided by a power of two, one for each part of each row; mlp/scales.cuh picks them.
constexpr bool SCALED = is_half<Operand>;

// One value for each part of each row.
struct RowValues {
    float* values;
    int64 rows;

    DEVICE float& at(int64 row, int part) const { return values[part * rows + row]; }
    DEVICE Number get(int64 row) const { return Number::from_parts([&](int i) { return SCALED ? at(row, i) : 1; }); }
};

DEVICE Number times_by_part(const Number& a, const Number& b) {
    return Number::from_parts([&](int i) { return a[i] * b[i]; });
}

struct FeatureGradients {
    Parts<ColumnPairs<Operand>> parts;
    RowValues scales;

    DEVICE Number get(int64 row, int column) const {
        const Number scaled = Number::from_parts([&](int i) { return convert<Real>(parts[i].at(row, column)); });
        return times_by_part(scaled, scales.get(row));
    }
};
