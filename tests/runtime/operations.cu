// Applies each hardware operation to the same inputs, so that the GPU's results can be compared with its twin's.
#include "generated.cuh"
#include "common.cuh"

struct Arguments {
    const float* inputs;  // Sixteen for each thread.
    float* exact;
    float* approximate;
    float* sums;
};

struct Writer {
    float* next;

    DEVICE void operator()(float value) { *next = value, next += THREADS; }
    template <class T> DEVICE void operator()(Packed<T> pair) { (*this)(unpack(pair)[0]), (*this)(unpack(pair)[1]); }
};

template <class T>
DEVICE void half_operations(const float* x, Writer& exact, Writer& approximate) {
    Packed<T> pairs[4];
    for (int i = 0; i < 4; ++i) pairs[i] = pack<T>(x[2 * i], x[2 * i + 1]);
    exact(convert<float>(convert<T>(x[0])));
    exact(pairs[0] * pairs[1]);
    exact(where_nonzero(pack_positive<T>(x[8], x[9]), pairs[2]));
    exact(where_nonzero(pack_positive<T>(x[8] * 1e-6f, x[9] * 1e-6f), pairs[2]));

    T* rows = shared_memory<T[THREADS][8]>()[threadIdx.x];
    sync_block();
    for (int i = 0; i < 4; ++i) store(rows + 2 * i, pairs[i]);
    sync_block();
    Packed<T> plain[4], transposed[4];
    load_matrices<false>(plain, rows);
    load_matrices<true>(transposed, rows);
    for (int i = 0; i < 4; ++i) exact(plain[i]), exact(transposed[i]);

    float sum[4] = {x[10], x[11], x[12], x[13]};
    mma(sum, plain, pairs[0], pairs[1]);
    for (float value : sum) approximate(value);
}

template <class T>
DEVICE void wide_product(const float* x, Writer& approximate) {
    T sum[4] = {x[12], x[13], x[14], x[15]};
    const Vector<T, 2> a[4] = {{{x[0], x[1]}}, {{x[2], x[3]}}, {{x[4], x[5]}}, {{x[6], x[7]}}};
    mma(sum, a, {{x[8], x[9]}}, {{x[10], x[11]}});
    for (T value : sum) approximate(float(value));
}

// The shared rows serve as a 64x16 operand, in either orientation.
template <bool TRANSPOSED, class T>
DEVICE void warpgroup_operations(const float* x, Writer& approximate) {
    T* rows = shared_memory<T[THREADS * 8]>();
    Packed<T> pairs[4];
    sync_block();
    for (int i = 0; i < 4; ++i) store(rows + 8 * threadIdx.x + 2 * i, pairs[i] = pack<T>(x[2 * i], x[2 * i + 1]));
    publish_to_warpgroups();
    sync_block();
    float sums[1][32] = {{x[8], x[9]}};
    const SharedOperand<T> b = {rows, TRANSPOSED ? 64 : 128, TRANSPOSED ? 512 : 64};
    run_warpgroup_products(sums, [&] { warpgroup_mma<TRANSPOSED>(sums[0], pairs, b); });
    for (float value : sums[0]) approximate(value);

    // Both operands in shared memory, and then one whose 8x8 matrices overlap.
    const SharedOperand<T> overlapping = {rows, 0, 8, 16};
    float more[1][12] = {{x[10], x[11]}};
    pin_in_registers(more);
    start_warpgroup_products([&] {
        warpgroup_mma<8, TRANSPOSED, TRANSPOSED>(more[0], b, b);
        warpgroup_mma<4, TRANSPOSED, false>(more[0] + 8, b, overlapping);
    });
    wait_for_warpgroup_products();
    pin_in_registers(more);
    for (float value : more[0]) approximate(value);
}

KERNEL(operations, Arguments, 1) {
    const float* x = args.inputs + 16 * threadIdx.x;
    Writer exact{args.exact + threadIdx.x}, approximate{args.approximate + threadIdx.x};
    half_operations<Half>(x, exact, approximate);
    if constexpr (CAPABILITY >= 80) half_operations<BFloat16>(x, exact, approximate);

    wide_product<float>(x, approximate);
    wide_product<double>(x, approximate);
    if constexpr (WARPGROUPS) {
        warpgroup_operations<false, Half>(x, approximate);
        warpgroup_operations<true, BFloat16>(x, approximate);
    }

    const float nan = bit_cast<float>(0x7fc00000), size = fabs(x[0]) + 0.5f;
    exact(floor_to_int(lane_id() % 3 ? x[0] * 2e9f : nan));
    exact(floor_to_int(lane_id() % 3 ? x[0] * 2e9 : nan));
    exact(multiply_high(bit_cast<uint32>(x[0]), bit_cast<uint32>(x[1])) % 65536);
    exact(count_trailing_zeros(ballot(x[0] > 1) >> lane_id()));
    exact(shuffle(x[0], lane_id() - 2) + shuffle(x[1], lane_id() + 16) + shuffle_xor(x[2], 5));
    approximate(approximate_exp2(x[0]) + approximate_log2(size) + approximate_reciprocal(size) +
                approximate_rsqrt(size));
    approximate(approximate_sin(x[0]) + approximate_cos(x[1]) + approximate_tanh(x[2]) / 100);

    float* landing = shared_memory<float[THREADS][4]>()[threadIdx.x];
    sync_block();
    copy_async(landing, x, lane_id() % 2);
    commit_copies();
    wait_for_copies<0>();
    exact(landing[3]);

    atomic_add(args.sums, load<Vector<float, 4>>(x));
    atomic_add(args.sums + 4, load<Vector<float, 2>>(x));
}
