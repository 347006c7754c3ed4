// Adds the fixed-point sums of table_gradients.cuh to the gradient. If a share was not finite, all the tables get NaN.
#include "generated.cuh"
#include "fields/encodings/table_gradients.cuh"

struct Arguments {
    FixedPoint fixed;
    FloatSums::Arguments sums;
    int64 begin, end;
};

KERNEL(fixed_to_float, Arguments, 1) {
    const int64 index = args.begin + global_thread_id();
    if (SOUNDS_ALARM && index == args.begin) *args.sums.alarm = 1;  // Nothing here has looked at the sizes.
    #pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        if (!has_part(WANTED_DPARAMS, part) || index >= args.end) continue;
        const int64 sum = args.fixed.sums[part][index];
        if (args.fixed.largest[part] == FixedPoint::NOT_FINITE)
            args.sums.gradient[part][index] = bit_cast<float>(0x7fc00000);
        else if (sum) args.sums.gradient[part][index] += Real(sum * FixedPoint::power_of_two(-args.fixed.shift(part)));
    }
}
