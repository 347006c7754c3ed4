// Zeroes a gradient before a pass adds to it. A launch takes the host less time than a library's own way to do that.
#include "generated.cuh"
#include "common.cuh"

using Piece = Vector<Real, 16 / sizeof(Real)>;
constexpr int PIECE_VALUES = sizeof(Piece) / sizeof(Real);

struct Arguments {
    Real* values;
    int64 count;
};

KERNEL(clear, Arguments, 1) {
    const int64 pieces = args.count / PIECE_VALUES, rest = pieces * PIECE_VALUES + global_thread_id();
    for (int64 i = global_thread_id(); i < pieces; i += global_thread_count()) {
        store(args.values + i * PIECE_VALUES, Piece{});
    }
    if (rest < args.count) args.values[rest] = 0;
}
