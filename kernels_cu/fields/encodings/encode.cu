// x to features, or to the output of a field that has no network. LANES threads own a row.
//
// Generated: Encoding, HAS_NETWORK, Output, WANTED_Y.
#include "generated.cuh"
#include "fields/encodings/sample.cuh"

// For a pass that finds the real parts saved.
struct FeatureTangents : Features {
    DEVICE void put(int64 row, int column, const Number& value) const { put_rest(row, column, value); }
    DEVICE void put_pair(int64 row, int column, const NumberPair& values) const { put_rest(row, column, values); }
};

using ForNetwork = Choose<JACOBIAN == Jacobian::Read, FeatureTangents, Features>;

struct Arguments {
    EncodingArguments encoding;
    Choose<HAS_NETWORK, ForNetwork, OutputMatrix<Output, WANTED_Y, Encoding::WIDTH>> values;
};

KERNEL(encode, Arguments, 1) {
    if (args.encoding.is_idle_block()) return;
    const Sample sample(args.encoding);
    Encoding::encode<0>(sample, RowOf<decltype(args.values)>{args.values, sample.row, sample.in_batch});
}
