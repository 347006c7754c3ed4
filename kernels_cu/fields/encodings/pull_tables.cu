// An encoding's gradient in its tables. LANES threads own a row.
//
// Generated: Encoding, Cotangent, Target.
#include "generated.cuh"
#include "fields/encodings/sample.cuh"
#include "fields/encodings/table_gradients.cuh"

struct Arguments {
    EncodingArguments encoding;
    Cotangent g;
    Target::Arguments target;
};

KERNEL(pull_tables, Arguments, 1) {
    if (args.encoding.is_idle_block()) return;
    const Sample sample(args.encoding);
    Target target(args.target);
    Encoding::pull_parameters<0>(sample, [&](int column) { return args.g.get(sample.row, column); }, target);
    target.finish();
}
