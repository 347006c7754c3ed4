// Batched products of strided matrices, without tensor cores, so that float32 keeps all its digits.
//
// A block owns a ROWS x COLUMNS tile of one result and one chunk of the depth, and a thread owns 4 x 4 of the tile.
#include "arrays/functions.cuh"
#include "generated.cuh"

using Number = Value<Input>;
static_assert(ROWS * COLUMNS == THREADS * QUAD * QUAD);

// A factor as (batch, length, depth), so the right one is transposed.
struct Factor {
    int64 batch_stride, length_stride, depth_stride, length;
};

struct Arguments {
    const Input *left_values, *right_values;
    Output* output;  // [gridDim.y][matrices][left.length][right.length]
    Factor left, right;
    int64 matrices, depth, chunk;
};

struct Shared {
    alignas(16) Number left[DEPTH][ROWS + PADDING];
    alignas(16) Number right[DEPTH][COLUMNS + PADDING];
};

// A thread's part in moving LENGTH x DEPTH slabs of a factor to shared memory. They wait in registers on the way,
// so that the next slab's loads overlap this one's arithmetic.
template <int LENGTH>
struct Slab {
    static constexpr int COUNT = LENGTH * DEPTH / THREADS;
    const Input* source;
    const Factor& factor;
    const int64 matrix, first;
    Number values[COUNT];

    // Neighbouring threads go the way that memory does.
    DEVICE int across(int i) const { return factor.depth_stride == 1 ? number(i) / DEPTH : number(i) % LENGTH; }
    DEVICE int down(int i) const { return factor.depth_stride == 1 ? number(i) % DEPTH : number(i) / LENGTH; }
    DEVICE uint32 number(int i) const { return i * THREADS + threadIdx.x; }

    DEVICE void fetch(int64 start, int64 stop) {
        const Input* const corner =
            source + matrix * factor.batch_stride + first * factor.length_stride + start * factor.depth_stride;
        const int length = smaller<int64>(factor.length - first, LENGTH), depth = smaller<int64>(stop - start, DEPTH);
        #pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const int64 offset = across(i) * factor.length_stride + down(i) * factor.depth_stride;
            values[i] = across(i) < length && down(i) < depth ? convert<Number>(corner[offset]) : Number(0);
        }
    }

    DEVICE void publish(Number (&shared)[DEPTH][LENGTH + PADDING]) const {
        #pragma unroll
        for (int i = 0; i < COUNT; ++i) shared[down(i)][across(i)] = values[i];
    }
};

KERNEL(matmul, Arguments, 2) {
    Shared& shared = shared_memory<Shared>();
    const uint32 column_tiles = ceil_div<int64>(args.right.length, COLUMNS);
    const uint32 row_tiles = ceil_div<int64>(args.left.length, ROWS);
    const int64 matrix = blockIdx.x / column_tiles / row_tiles;
    Slab<ROWS> left{args.left_values, args.left, matrix, int64(blockIdx.x / column_tiles % row_tiles) * ROWS};
    Slab<COLUMNS> right{args.right_values, args.right, matrix, int64(blockIdx.x % column_tiles) * COLUMNS};
    const int row = threadIdx.x / (COLUMNS / QUAD) * QUAD, column = threadIdx.x % (COLUMNS / QUAD) * QUAD;
    const int64 begin = blockIdx.y * args.chunk, end = smaller(begin + args.chunk, args.depth);

    Number sums[QUAD][QUAD] = {};
    left.fetch(begin, end);
    right.fetch(begin, end);
    for (int64 next = begin + DEPTH; next < end + DEPTH; next += DEPTH) {
        sync_block();
        left.publish(shared.left);
        right.publish(shared.right);
        sync_block();
        if (next < end) {
            left.fetch(next, end);
            right.fetch(next, end);
        }
        #pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
            const auto a = load<Quad<Number>>(&shared.left[k][row]), b = load<Quad<Number>>(&shared.right[k][column]);
            #pragma unroll
            for (int i = 0; i < QUAD * QUAD; ++i) sums[i / QUAD][i % QUAD] += a[i / QUAD] * b[i % QUAD];
        }
    }

    Output* const result = args.output + (blockIdx.y * args.matrices + matrix) * args.left.length * args.right.length;
    #pragma unroll
    for (int i = 0; i < QUAD * QUAD; ++i) {
        const int64 y = left.first + row + i / QUAD, x = right.first + column + i % QUAD;
        if (y >= args.left.length || x >= args.right.length) continue;
        result[y * args.right.length + x] = convert<Output>(sums[i / QUAD][i % QUAD]);
    }
}
