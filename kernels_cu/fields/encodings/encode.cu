// x to features, or to the output of a field that has no network. LANES threads own a row.
//
// Generated: Encoding, HAS_NETWORK, Output, WANTED_Y.
#include "generated.cuh"
#include "fields/encodings/sample.cuh"

struct Arguments {
    EncodingArguments encoding;
    Choose<HAS_NETWORK, Features, OutputMatrix<Output, WANTED_Y, Encoding::WIDTH>> values;
};

KERNEL(encode, Arguments, 1) {
    if (args.encoding.is_idle_block()) return;
    const Sample sample(args.encoding);
    Encoding::encode<0>(sample, RowOf<decltype(args.values)>{args.values, sample.row, sample.writes()});
}
