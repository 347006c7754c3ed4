// Evaluates an expression and the offsets in the target that its values go to. A thread owns one quad.
#pragma once
#include "arrays/reader.cuh"

template <class Store>
DEVICE void for_each_value(const MapArguments& args, const Store& store) {
    const int64 point = global_thread_id();
    if (point >= args.space.points) return;
    const Reader in{args.inputs, args.space, args.space.position(Offset(point))};
    Quad<Result> values;
    Quad<int64> offsets;
    evaluate(in, values, offsets);
    #pragma unroll
    for (int i = 0; i < QUAD; ++i) {
        if (i < in.count()) store(in.element<Output>(TARGET, i, offsets[i]), values[i]);
    }
}
