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
        for (int column = 0; column < smaller(N_OUTPUTS, 6); ++column) {
            luminance += share_of_luminance(column, values[column]);
        }
        for (int column = 0; column < N_OUTPUTS; column += 2) {
            const NumberPair y = {Number::constant(values[column]),
                                  Number::constant(values[smaller(column + 1, N_OUTPUTS - 1)])};
            const Seeds seeds = args.cotangents.get(row, column, y, luminance);
            for (int i = 0; i < 2 && column + i < N_OUTPUTS; ++i) {
                values[column + i] = seeds.g[i][0];
                loss += seeds.losses[i];
            }
        }
    }
    args.cotangents.report(loss);
}
