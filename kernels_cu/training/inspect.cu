// Opens a step: looks for a gradient that is not finite, and works out each optimizer's state.
// The first block does the bookkeeping, a thread for each optimizer, while the others read the gradient.
#include "training/clock.cuh"

// One optimizer's factor in the learning rate of itself and of those nested in it.
struct Schedule {
    double parent, period;
    double initial, final, steps, warmup;
    double decay_base, decay_start, decay_interval, decay_end;

    DEVICE double factor(int64 applied) const {
        const double done = double(applied / int64(period));
        double value = initial;
        if (done < warmup) {
            value *= (done + 1) / warmup;
        } else if (initial != final) {
            value = final + (initial - final) * (1 + cospi(fmin((done - warmup) / (steps - warmup), 1.0))) / 2;
        }
        const double decaying = fmin(done, decay_end) - decay_start;
        return decay_base != 1 && decaying >= 0 ? value * pow(decay_base, floor(decaying / decay_interval) + 1) : value;
    }
};

struct Arguments {
    Clock* clock;
    const Schedule* schedules;
    StepState* states;
    int64 n_states;
    const Real* gradient;  // Padded with zeros to whole vectors.
    int64 n_vectors;
    const Real* alarm;  // Or null. While it is zero, the vectors that lie wholly in tables need no search.
    int64 first_table, n_in_tables;  // In vectors.
    Real* loss;  // Null if another launch does the bookkeeping.
    int64 clear_loss;
};

DEVICE void keep_books(const Arguments& args) {
    Clock& clock = *args.clock;
    const int64 steps = clock.steps, skipped = clock.skipped, applied = steps - skipped;
    if (threadIdx.x == THREADS - 1) {
        clock.step = steps + 1;
        clock.skipped_before = skipped;
        clock.losses[steps % PAGE_SIZE] = *args.loss;
        if (args.clear_loss) *args.loss = 0;
    }
    for (int i = threadIdx.x; i < args.n_states; i += THREADS) {
        double rate = 1;
        for (int j = i; j >= 0; j = int(args.schedules[j].parent)) rate *= args.schedules[j].factor(applied);
        const int64 period = int64(args.schedules[i].period);
        args.states[i] = {rate, applied / period + 1, period, (applied + 1) % period == 0};
    }
}

KERNEL(inspect, Arguments, 4) {
    if (blockIdx.x == 0) {
        if (args.loss) keep_books(args);
        return;
    }
    constexpr int WIDTH = 16 / sizeof(Real);
    using Values = Vector<Real, WIDTH>;
    const int64 n_skipped = args.alarm && *args.alarm == 0 ? args.n_in_tables : 0;
    const int64 n_vectors = args.n_vectors - n_skipped;
    bool sound = true;
    const int64 stride = int64(gridDim.x - 1) * THREADS * LOADS;
    for (int64 first = int64(blockIdx.x - 1) * THREADS * LOADS + threadIdx.x; first < n_vectors; first += stride) {
        Values values[LOADS];
        #pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const int64 vector = smaller(first + i * THREADS, n_vectors - 1);
            values[i] = load<Values>(args.gradient + (vector < args.first_table ? vector : vector + n_skipped) * WIDTH);
        }
        #pragma unroll
        for (int i = 0; i < LOADS * WIDTH; ++i) sound &= fabs(values[i / WIDTH][i % WIDTH]) < Real(LARGEST_GRADIENT);
    }
    if (!sound) args.clock->spoiled_step = args.clock->steps + 1;
}
