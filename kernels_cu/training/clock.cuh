// The counters that a captured step keeps on the device. cupynn/training/optimizers/clock.py is the NumPy twin.
//
// No kernel reads a word that it also writes, so blocks never wait for each other: `inspect` reads the first two
// counters and writes the next three, and the update kernels do the opposite.
#pragma once
#include "common.cuh"
#include "generated.cuh"

struct Clock {
    int64 steps, skipped;        // So far. `steps` includes the skipped ones.
    int64 step, skipped_before;  // Of the step under way, which counts from 1.
    int64 spoiled_step;          // The last one whose gradient was not finite.
    Real* losses;                // The page that each step leaves its loss in.
};

// What one optimizer of a nest does in the step under way, unless that is skipped.
struct StepState {
    double rate;
    int64 count;   // Its own steps, this one included.
    int64 period;  // It takes one step in so many.
    int64 due;
};

// How every update kernel's arguments begin.
struct Span {
    Clock* clock;
    const StepState* state;
    Real* weights;
    Real* gradient;
    int64 size;
};

enum class Action { Wait, Discard, Apply };

DEVICE Action begin_update(const Span& span) {
    Clock& clock = *span.clock;
    const StepState state = *span.state;
    const bool spoiled = clock.spoiled_step == clock.step;
    if (global_thread_id() == 0 && blockIdx.y == 0) {
        clock.steps = clock.step;
        clock.skipped = clock.skipped_before + spoiled;
    }
    // With a longer period the gradient is a sum over earlier, sound steps, and must be kept.
    if (spoiled) return state.period == 1 ? Action::Discard : Action::Wait;
    return state.due ? Action::Apply : Action::Wait;
}

// Calls body(i) for this thread's share of [begin, end), which the blocks along x split between them.
template <class Body>
DEVICE void for_each(int64 begin, int64 end, const Body& body) {
    for (int64 i = begin + global_thread_id(); i < end; i += global_thread_count()) body(i);
}

// By its bits, since a GPU's comparison takes a subnormal number for zero.
DEVICE bool needs_clearing(Real gradient) {
    return bit_cast<Choose<is_same<Real, float>, uint32, uint64>>(gradient) != 0;
}

// Calls body(i, gradient) if the step goes ahead, and leaves zeros for the next backward pass to add to.
template <class Body>
DEVICE void consume_gradient(const Span& span, int64 begin, int64 end, const Body& body) {
    const Action action = begin_update(span);
    if (action == Action::Wait) return;
    for_each(begin, end, [&](int64 i) {
        const Real gradient = span.gradient[i];
        if (action == Action::Apply) body(i, gradient);
        if (needs_clearing(gradient)) span.gradient[i] = 0;
    });
}

DEVICE Real decayed(Real weight, Real rate, Real relative, Real absolute) {
    if (relative != 0) weight *= 1 - rate * relative;
    return absolute != 0 ? weight - copysign(rate * absolute, weight) : weight;
}

// Every thread gets each value's sum over the block, always added in the same order. It uses N · WARPS doubles of
// shared memory.
template <int N>
DEVICE void sum_each_over_block(double (&values)[N]) {
    auto& by_warp = shared_memory<double[N][WARPS]>();
    sync_block();
    #pragma unroll
    for (int i = 0; i < N; ++i) {
        const double sum = sum_across(values[i]);
        if (lane_id() == 0) by_warp[i][warp_id()] = sum;
    }
    sync_block();
    #pragma unroll
    for (int i = 0; i < N; ++i) values[i] = sum_across<WARPS>(by_warp[i][lane_id() % WARPS]);
}

DEVICE double sum_over_block(double value) {
    double values[1] = {value};
    sum_each_over_block(values);
    return values[0];
}

// A matrix, a bias, a grid level or an array, as its own row of blocks sees it.
struct Group {
    int64 begin, end;
    int64 rows;  // Zero unless it is a matrix.
};
