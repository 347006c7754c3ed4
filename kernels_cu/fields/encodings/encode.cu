// x to features, or to the output of a field that has no network. LANES threads own a row.
//
// Generated: Encoding, HAS_NETWORK, Output, WANTED_Y.
#include "generated.cuh"
#include "fields/encodings/sample.cuh"

struct Arguments {
    EncodingArguments encoding;
    Choose<HAS_NETWORK, Features, OutputMatrix<Output, WANTED_Y, Encoding::WIDTH>> values;
};

struct RowSink {
    const Arguments& args;
    const Sample& sample;

    DEVICE void put(int column, const Number& value) const {
        if (sample.writes()) args.values.put(sample.row, column, value);
    }

    DEVICE void put_pair(int column, const NumberPair& values) const {
        if (sample.writes()) args.values.put_pair(sample.row, column, values);
    }
};

KERNEL(encode, Arguments, 1) {
    const Sample sample(args.encoding);
    Encoding::encode<0>(sample, RowSink{args, sample});
}
