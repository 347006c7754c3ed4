// A named loss for a field with no network: y, in place, to its gradient. A thread owns a row.
#include "generated.cuh"
#include "fields/cotangents.cuh"

struct Arguments {
    Real* values;
    int64 rows;
    Cotangents cotangents;
};

KERNEL(encoding_loss, Arguments, 1) {
    const int64 row = global_thread_id();
    Real loss = 0, luminance = 0;
    if (row < args.rows) {
        Real* values = args.values + row * N_OUTPUTS;
        for (int column = 0; column < smaller(N_OUTPUTS, 6); ++column) luminance += share_of_luminance(column, values[column]);
        for (int column = 0; column < N_OUTPUTS; ++column) {
            const Seed seed = args.cotangents.get(row, column, Number::constant(values[column]), luminance);
            values[column] = seed.g[0];
            loss += seed.loss;
        }
    }
    args.cotangents.report(loss);
}
