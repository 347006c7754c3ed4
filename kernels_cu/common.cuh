// What every kernel starts from.
#pragma once
#include "hardware.cuh"

// What the host passes as word `index` of a kernel's arguments. cupynn/runtime/arguments.py writes these assertions.
#define ARGUMENT(name, member, index, is_double)                                                                \
    static_assert(OFFSET_OF(name##_arguments, member) == 8 * index && sizeof(((name##_arguments*)0)->member) == 8 && \
                      is_same<decltype(+((name##_arguments*)0)->member), double> == is_double,                  \
                  "the argument " #member " is out of order, or of the wrong type")
#define ARGUMENT_COUNT(name, count) static_assert(sizeof(name##_arguments) == 8 * count, "an argument is missing")

constexpr int WARP_SIZE = 32;
constexpr int WARPS = THREADS / WARP_SIZE;

DEVICE int lane_id() { return threadIdx.x % WARP_SIZE; }
DEVICE int warp_id() { return threadIdx.x / WARP_SIZE; }
DEVICE int64 global_thread_id() { return int64(blockIdx.x) * THREADS + threadIdx.x; }
DEVICE int64 global_thread_count() { return int64(gridDim.x) * THREADS; }

// A cast that also knows the 16-bit floats.
template <class To, class From>
DEVICE To convert(From value) {
    if constexpr (is_same<To, From>) {
        return value;
    } else if constexpr (is_half<From>) {
        return convert<To>(widen(value));
    } else if constexpr (is_half<To>) {
        To result;
        narrow(float(value), result);
        return result;
    } else {
        return To(value);
    }
}

// Every lane gets the sum over its aligned group of LANES lanes.
template <int LANES = WARP_SIZE, class T>
DEVICE T sum_across(T value) {
    #pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) value += shuffle_xor(value, distance);
    return value;
}

template <int LANES = WARP_SIZE>
DEVICE float max_across(float value) {
    #pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) value = fmaxf(value, shuffle_xor(value, distance));
    return value;
}

// Of a warpgroup, which is four warps. The shuffle tells the compiler that a whole warp has the same.
DEVICE int warpgroup_id() { return WARPS > 4 ? shuffle(warp_id() / 4, 0) : 0; }

// Runs `products`, which calls warpgroup_mma on `sums`, and waits for them.
template <int N, class Products>
DEVICE void run_warpgroup_products(float (&sums)[N][32], const Products& products) {
    pin_in_registers(sums);
    start_warpgroup_products(products);
    wait_for_warpgroup_products();
    pin_in_registers(sums);
}

template <int I>
struct Index {
    static constexpr int VALUE = I;
    constexpr operator int() const { return I; }
};

// A loop whose index is a type, for bodies that need it as a compile-time constant.
template <int END, int I = 0, class Body>
DEVICE void static_for(const Body& body) {
    if constexpr (I < END) {
        body(Index<I>{});
        static_for<END, I + 1>(body);
    }
}
