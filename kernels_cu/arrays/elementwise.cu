// Evaluates an expression of strided arrays into another. A thread owns one quad.
#include "arrays/reader.cuh"

KERNEL(elementwise, MapArguments, 1) {
    const int64 point = global_thread_id();
    if (point >= args.space.points) return;
    const Reader in{args.inputs, args.space, args.space.position(Offset(point))};
    Quad<Result> results;
    evaluate(in, results);

    Quad<Output> values;
    #pragma unroll
    for (int i = 0; i < QUAD; ++i) values[i] = convert<Output>(results[i]);
    if (in.is_vector<Output>(TARGET)) {
        store(in.element<Output>(TARGET, 0), values);
        return;
    }
    #pragma unroll
    for (int i = 0; i < QUAD; ++i) {
        if (i < in.count()) *in.element<Output>(TARGET, i) = values[i];
    }
}
