// Stores an expression in the target at computed offsets. A thread owns one quad.
#include "arrays/reader.cuh"

KERNEL(put, MapArguments, 1) {
    const int64 point = global_thread_id();
    if (point >= args.space.points) return;
    const Reader in{args.inputs, args.space, args.space.position(Offset(point))};
    Quad<Result> values;
    Quad<int64> offsets;
    evaluate(in, values, offsets);
    #pragma unroll
    for (int i = 0; i < QUAD; ++i) {
        if (i < in.count()) *in.element<Output>(TARGET, i, offsets[i]) = convert<Output>(values[i]);
    }
}
