// Reduces an expression over some of its axes, in one launch and in a fixed order.
//
// A block owns THREADS / lanes outputs, its columns, and `lanes` threads share each. Where there are too few outputs
// to fill the GPU, gridDim.y blocks share the same columns, and whichever finishes last combines their totals.
#include "arrays/reductions.cuh"
#include "arrays/reader.cuh"

using Term = Reduction::Term;
using Total = Reduction::Total;

struct Arguments {
    Output* output;
    Total* partials;  // [gridDim.x][gridDim.y][columns]
    int* tickets;     // [gridDim.x], zero before and after.
    double scale;
    Inputs inputs;
    Space<1> kept;
    Space<QUAD> reduced;
    int64 lanes;
    int64 lane_step;  // From one lane's thread to the next: 1, or the number of columns.
};

struct Shared {
    Total totals[THREADS];
    bool is_last;
};

// This thread's share of one output.
DEVICE Total accumulate(const Arguments& args, Offset output, Offset first, Offset step) {
    const Position origin = args.kept.position(output);
    Total total = Reduction::identity();
    for (Offset point = first; point < Offset(args.reduced.points); point += step) {
        const Reader in{args.inputs, args.reduced, args.reduced.position(point, origin)};
        Quad<Result> values;
        evaluate(in, values);
        Term term = values[0];
        #pragma unroll
        for (int i = 1; i < QUAD; ++i) term = i < in.count() ? Reduction::combine(term, Term(values[i])) : term;
        total = Reduction::combine(total, Total(term));
    }
    return total;
}

// Lane 0 gets the total of all lanes.
DEVICE Total combine_lanes(Total total, int lane, int lanes, int lane_step) {
    Total* const mine = shared_memory<Shared>().totals + threadIdx.x;
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        if (lane >= distance && lane < 2 * distance) *mine = total;
        sync_block();
        if (lane < distance) total = Reduction::combine(total, mine[distance * lane_step]);
    }
    return total;
}

// True in one of the blocks that share these columns, once all have published their totals.
DEVICE bool finishes_last(int* ticket) {
    bool& is_last = shared_memory<Shared>().is_last;
    fence();
    sync_block();
    if (threadIdx.x == 0) {
        is_last = atomic_add(ticket, 1) == gridDim.y - 1;
        if (is_last) *ticket = 0;
        fence();
    }
    sync_block();
    return is_last;
}

KERNEL(reduce, Arguments, 1) {
    const int lanes = args.lanes, lane_step = args.lane_step, columns = THREADS / lanes;
    const int lane = threadIdx.x / lane_step & (lanes - 1);
    const int column = lane_step == 1 ? threadIdx.x / lanes : threadIdx.x & (columns - 1);
    const Offset output = Offset(blockIdx.x) * columns + column;
    const bool exists = output < args.kept.points;

    Total total = Reduction::identity();
    if (exists) total = accumulate(args, output, blockIdx.y * lanes + lane, gridDim.y * lanes);
    total = combine_lanes(total, lane, lanes, lane_step);

    if (gridDim.y > 1) {
        // Volatile, so that the other blocks' totals come from L2.
        volatile Total* const partials = args.partials + int64(blockIdx.x) * gridDim.y * columns + column;
        if (lane == 0) partials[blockIdx.y * columns] = total;
        if (!finishes_last(args.tickets + blockIdx.x)) return;
        total = Reduction::identity();
        #pragma unroll 4
        for (int split = lane; split < gridDim.y; split += lanes) {
            total = Reduction::combine(total, Total(partials[split * columns]));
        }
        total = combine_lanes(total, lane, lanes, lane_step);
    }
    if (!exists || lane != 0) return;
    if constexpr (is_same<Total, double>) args.output[output] = convert<Output>(total * args.scale);
    else args.output[output] = convert<Output>(total);
}
