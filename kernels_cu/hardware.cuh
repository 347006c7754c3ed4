// Every operation that only a GPU has. tests/host/hardware.h is its twin, so that all other source also runs on a CPU.
// It uses inline PTX and no CUDA header: compiling is then quick, and needs nothing but NVRTC.
#pragma once
#include "scalars.cuh"

#define DEVICE __device__ __forceinline__
#define DEVICE_CALL __device__ __noinline__
#define CONSTANT __constant__ const

// An entry point takes one struct of 8-byte members. MIN_BLOCKS blocks must fit a multiprocessor, which caps registers.
#define KERNEL(name, Arguments, MIN_BLOCKS) \
    using name##_arguments = Arguments;     \
    extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) name(const __grid_constant__ Arguments args)

// NVRTC has no offsetof. This is how its own headers define that.
#define OFFSET_OF(Type, member) ((uint64)__INTADDR__(&((Type*)0)->member))

template <class T>
DEVICE T& shared_memory() {
    extern __shared__ __align__(128) unsigned char shared_bytes[];
    return *reinterpret_cast<T*>(shared_bytes);
}

// ---- Conversions

template <class To, class From>
DEVICE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

DEVICE float widen(Half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

DEVICE float widen(BFloat16 value) { return __uint_as_float(uint32(value.bits) << 16); }

DEVICE void narrow(float value, Half& result) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value)); }

DEVICE void narrow(float value, BFloat16& result) {
#if CAPABILITY >= 80
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
    const uint32 bits = __float_as_uint(value);
    result.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

template <class T>
DEVICE Packed<T> pack(float low, float high) {
    Packed<T> pair;
#if CAPABILITY >= 80
    if constexpr (is_same<T, Half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
#else
    T first, second;
    narrow(low, first);
    narrow(high, second);
    pair.bits = first.bits | uint32(second.bits) << 16;
#endif
    return pair;
}

DEVICE Vector<float, 2> unpack(Packed<Half> pair) {
    Vector<float, 2> wide;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(wide[0]), "=f"(wide[1]) : "r"(pair.bits));
    return wide;
}

DEVICE Vector<float, 2> unpack(Packed<BFloat16> pair) {
    return {{__uint_as_float(pair.bits << 16), __uint_as_float(pair.bits & 0xffff0000)}};
}

template <class T>
DEVICE Packed<T> operator*(Packed<T> a, Packed<T> b) {
    Packed<T> product;
    if constexpr (is_same<T, Half>) asm("mul.f16x2 %0, %1, %2;" : "=r"(product.bits) : "r"(a.bits), "r"(b.bits));
    else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product.bits) : "r"(a.bits), "r"(b.bits), "r"(0x80008000));
    return product;
}

// pack(max(low, 0), max(high, 0)), keeping NaNs.
template <class T>
DEVICE Packed<T> pack_positive(float low, float high) {
#if CAPABILITY >= 80
    Packed<T> pair;
    if constexpr (is_same<T, Half>) asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    else asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    return pair;
#else
    return pack<T>(low < 0 ? 0 : low, high < 0 ? 0 : high);
#endif
}

// Zeroes each value whose gate is zero. Read as a float16, a bfloat16 is zero just when it really is.
template <class T>
DEVICE Packed<T> where_nonzero(Packed<T> gate, Packed<T> values) {
    uint32 mask;
    asm("set.neu.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(gate.bits), "r"(0));
    return {values.bits & mask};
}

// ---- Arithmetic. The approximations are one instruction each, and good to about 2^-22 (tanh: 2^-11).

DEVICE float approximate_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float approximate_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float approximate_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float approximate_rsqrt(float x) { asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float approximate_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float approximate_sin(float x) { return __sinf(x); }
DEVICE float approximate_cos(float x) { return __cosf(x); }

// The compiler never contracts these into a fused multiply-add.
DEVICE float plus(float a, float b) { return __fadd_rn(a, b); }
DEVICE float minus(float a, float b) { return __fsub_rn(a, b); }
DEVICE float times(float a, float b) { return __fmul_rn(a, b); }
DEVICE double plus(double a, double b) { return __dadd_rn(a, b); }
DEVICE double minus(double a, double b) { return __dsub_rn(a, b); }
DEVICE double times(double a, double b) { return __dmul_rn(a, b); }

// Both saturate, and take NaN to zero.
DEVICE int floor_to_int(float x) { return __float2int_rd(x); }
DEVICE int floor_to_int(double x) { return x == x ? __double2int_rd(x) : 0; }

DEVICE uint32 multiply_high(uint32 a, uint32 b) { return __umulhi(a, b); }
DEVICE int count_ones(uint32 bits) { return __popc(bits); }
DEVICE int count_trailing_zeros(uint32 bits) { return __clz(__brev(bits)); }

// ---- Warps and blocks. Every lane of a warp must take part in each of these.

constexpr uint32 ALL_LANES = 0xffffffff;

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_block_from_anywhere() { asm volatile("barrier.sync 0;" ::: "memory"); }  // Each warp at its own call.
DEVICE void sync_warp() { __syncwarp(); }
DEVICE uint32 ballot(bool vote) { return __ballot_sync(ALL_LANES, vote); }

template <class T>
DEVICE T shuffle(T value, int source_lane) { return __shfl_sync(ALL_LANES, value, source_lane); }

template <class T>
DEVICE T shuffle_xor(T value, int lane_mask) { return __shfl_xor_sync(ALL_LANES, value, lane_mask); }

// ---- Memory. An address must be aligned to the whole of V, so that the access is one instruction.

template <class V>
DEVICE V load(const void* address) { return *static_cast<const V*>(address); }

template <class V>
DEVICE void store(void* address, const V& value) { *static_cast<V*>(address) = value; }

// base + index * STRIDE, in one instruction. The compiler would merge that with the sums around it, and take up to
// four. ptxas turns a mad.wide into two, but joins this product and sum.
template <int STRIDE, class T>
DEVICE const T* step_to(const T* base, uint32 index) {
    uint64 bytes;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(bytes) : "r"(index), "n"(STRIDE * int(sizeof(T))));
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(base) + bytes);
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Orders this thread's earlier writes before its later ones, as other blocks see them.
DEVICE void fence() { __threadfence(); }

DEVICE float atomic_add(float* address, float value) { return atomicAdd(address, value); }
DEVICE double atomic_add(double* address, double value) { return atomicAdd(address, value); }
DEVICE int atomic_add(int* address, int value) { return atomicAdd(address, value); }
DEVICE uint32 atomic_add(uint32* address, uint32 value) { return atomicAdd(address, value); }
DEVICE int64 atomic_add(int64* address, int64 value) {
    return atomicAdd(reinterpret_cast<uint64*>(address), uint64(value));
}
DEVICE int atomic_max(int* address, int value) { return atomicMax(address, value); }

// Adds to global memory. From sm_90 on, up to four floats travel to L2 as one request.
template <class T>
constexpr int WIDEST_ATOMIC = CAPABILITY >= 90 && is_same<T, float> ? 4 : 1;

template <class T, int N>
DEVICE void atomic_add(T* address, const Vector<T, N>& values) {
    constexpr bool VECTORISED = WIDEST_ATOMIC<T> > 1;
    if constexpr (VECTORISED && N % 4 == 0) {
        #pragma unroll
        for (int i = 0; i < N; i += 4) {
            asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address + i), "f"(values[i]),
                         "f"(values[i + 1]), "f"(values[i + 2]), "f"(values[i + 3]));
        }
    } else if constexpr (VECTORISED && N == 2) {
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(values[0]), "f"(values[1]));
    } else {
        #pragma unroll
        for (int i = 0; i < N; ++i) atomic_add(address + i, values[i]);
    }
}

DEVICE uint32 shared_address(const void* pointer) { return uint32(__cvta_generic_to_shared(pointer)); }

// The same address in shared memory, but the compiler forgets how it was worked out. Constants that are added to it
// then become the offsets of instructions, where it would otherwise work out each sum from the start.
template <class T>
DEVICE const T* as_base(const T* shared) {
    uint32 address = shared_address(shared);
    asm("" : "+r"(address));
    return static_cast<const T*>(__cvta_shared_to_generic(address));
}

// Starts to copy from global to shared memory, bypassing the registers; without `valid`, it writes zeros.
template <int BYTES = 16>
DEVICE void copy_async(void* shared, const void* global, bool valid) {
#if CAPABILITY >= 80
    if constexpr (BYTES == 16) {  // No other size can bypass L1.
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     ::"r"(shared_address(shared)), "l"(global), "n"(BYTES), "r"(valid ? BYTES : 0) : "memory");
    }
#else
    store(shared, valid ? load<Vector<uint32, BYTES / 4>>(global) : Vector<uint32, BYTES / 4>{});
#endif
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() {
#if CAPABILITY >= 80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's groups are unfinished.
template <int PENDING>
DEVICE void wait_for_copies() {
#if CAPABILITY >= 80
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// ---- Tensor cores. In an 8x8 matrix of 16-bit values, a lane holds row lane / 4, columns 2 (lane % 4) and the next.

// Loads four such matrices from shared memory. Lanes 8i to 8i + 7 each point at one row of matrix i.
template <bool TRANSPOSE, class T>
DEVICE void load_matrices(Packed<T> (&matrices)[4], const T* row) {
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(matrices[0].bits), "=r"(matrices[1].bits), "=r"(matrices[2].bits), "=r"(matrices[3].bits)
                     : "r"(shared_address(row)) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(matrices[0].bits), "=r"(matrices[1].bits), "=r"(matrices[2].bits), "=r"(matrices[3].bits)
                     : "r"(shared_address(row)) : "memory");
    }
}

// The reverse, without transposing. Only sm_90 and later have it.
constexpr bool CAN_STORE_MATRICES = CAPABILITY >= 90;

template <class T>
DEVICE void store_matrices(const Packed<T> (&matrices)[4], T* row) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                 ::"r"(matrices[0].bits), "r"(matrices[1].bits), "r"(matrices[2].bits), "r"(matrices[3].bits),
                   "r"(shared_address(row)) : "memory");
}

// sum (16x8) += a (16x16) times the transpose of b (8x16). The 8x8 matrices of `a` and `sum` go down first, then
// across.
template <class T>
DEVICE void mma(float (&sum)[4], const Packed<T> (&a)[4], Packed<T> b_left, Packed<T> b_right) {
#if CAPABILITY >= 80
    if constexpr (is_same<T, Half>) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits), "r"(a[3].bits), "r"(b_left.bits), "r"(b_right.bits));
    } else {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits), "r"(a[3].bits), "r"(b_left.bits), "r"(b_right.bits));
    }
#else
    static_assert(is_same<T, Half>, "bfloat16 tensor cores need sm_80");
    #pragma unroll
    for (int half = 0; half < 2; ++half) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(a[2 * half].bits), "r"(a[2 * half + 1].bits), "r"(half ? b_right.bits : b_left.bits));
    }
#endif
}

// The same layout serves 32 and 64 bits. Their instructions are 8 deep and want columns t and t + 4 from the lane that
// has 2t and 2t + 1, but any order of the columns will do if both operands share it.
template <class T>
DEVICE void mma_by_shuffles(T (&sum)[4], const Vector<T, 2>& upper, const Vector<T, 2>& lower, const Vector<T, 2>& b) {
    const int lane = threadIdx.x % 32;
    #pragma unroll 1  // Unrolled, the products of one kernel can take a minute to compile.
    for (int pair = 0; pair < 4; ++pair) {
        #pragma unroll
        for (int k = 0; k < 2; ++k) {
            const T rows[2] = {shuffle(upper[k], lane / 4 * 4 + pair), shuffle(lower[k], lane / 4 * 4 + pair)};
            const T columns[2] = {shuffle(b[k], lane % 4 * 8 + pair), shuffle(b[k], lane % 4 * 8 + 4 + pair)};
            #pragma unroll
            for (int i = 0; i < 4; ++i) sum[i] += rows[i / 2] * columns[i % 2];
        }
    }
}

DEVICE void mma_eight_deep(double (&sum)[4], const Vector<double, 2>& upper, const Vector<double, 2>& lower,
                           const Vector<double, 2>& b) {
#if CAPABILITY >= 90
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
        : "d"(upper[0]), "d"(lower[0]), "d"(upper[1]), "d"(lower[1]), "d"(b[0]), "d"(b[1]));
#elif CAPABILITY >= 80
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+d"(sum[i % 2 * 2]), "+d"(sum[i % 2 * 2 + 1]) : "d"(i % 2 ? lower[i / 2] : upper[i / 2]), "d"(b[i / 2]));
    }
#else
    mma_by_shuffles(sum, upper, lower, b);
#endif
}

// A float is the sum of two TF32 values, to 22 bits. Three of their four products give a float's accuracy.
DEVICE void mma_eight_deep(float (&sum)[4], const Vector<float, 2>& upper, const Vector<float, 2>& lower,
                           const Vector<float, 2>& b) {
#if CAPABILITY >= 80
    const auto high = [](float x) { return __float_as_uint(x) + 0x1000 & 0xffffe000; };
    const auto low = [&](float x) { return __float_as_uint(x - __uint_as_float(high(x))); };
    const auto product = [&](const auto& of_a, const auto& of_b) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(of_a(upper[0])), "r"(of_a(lower[0])), "r"(of_a(upper[1])), "r"(of_a(lower[1])), "r"(of_b(b[0])),
              "r"(of_b(b[1])));
    };
    product(low, high);
    product(high, low);
    product(high, high);
#else
    mma_by_shuffles(sum, upper, lower, b);
#endif
}

template <class T>
DEVICE void mma(T (&sum)[4], const Vector<T, 2> (&a)[4], const Vector<T, 2>& b_left, const Vector<T, 2>& b_right) {
    constexpr bool APART = is_same<T, float>;  // Tensor cores round floats towards zero, which would bias a long sum.
    T own[4] = {};
    mma_eight_deep(APART ? own : sum, a[0], a[1], b_left);
    mma_eight_deep(APART ? own : sum, a[2], a[3], b_right);
    #pragma unroll
    for (int i = 0; APART && i < 4; ++i) sum[i] += own[i];
}

// ---- Hopper's warpgroup products, which need sm_90a. Four warps multiply their 64 rows together, and the tensor cores
// read the other operand from shared memory once for all four. That is what it takes to run them at full rate.

// Makes this thread's writes to shared memory visible to warpgroup products, from the next barrier on.
DEVICE void publish_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An operand in shared memory, 16 deep, as 8x8 matrices that are the given numbers of values apart.
template <class T>
struct SharedOperand {
    const T* first;
    int n_stride, k_stride;
    int skipped = 0;  // Values after `first`. Operands that differ only in this share the rest of their descriptor.

    DEVICE uint64 descriptor() const {
        return shared_address(first) / 16 + uint32(skipped / 8 + (k_stride / 8 << 16)) | uint64(n_stride / 8) << 32;
    }
};

#define SUMS_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define FIRST_4 "%0, %1, %2, %3"
#define FIRST_8 FIRST_4 ", %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_OF(type, columns, sums, operands, ...)                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" FIRST_##sums \
                 "}, " operands ";" : SUMS_##sums(0) : __VA_ARGS__)
#define WGMMA(...)                                                  \
    if constexpr (is_same<T, Half>) WGMMA_OF("f16", __VA_ARGS__); \
    else WGMMA_OF("bf16", __VA_ARGS__)

// As eight calls of mma, side by side, but asynchronous. With TRANSPOSED, each 8x8 matrix of b is stored transposed.
// The sums must have values. An instruction can be told to overwrite them, but the compiler gives all undefined sums
// the same registers, so that one product would destroy another's results.
template <bool TRANSPOSED, class T>
DEVICE void warpgroup_mma(float (&sum)[32], const Packed<T> (&a)[4], const SharedOperand<T>& b) {
    WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits),
          "r"(a[3].bits), "l"(b.descriptor()), "n"(int(TRANSPOSED)));
}

// The same with all 64 rows of `a` in shared memory too, for a lane's N sums: 4, 8, 16 or 32.
template <int N, bool A_TRANSPOSED, bool B_TRANSPOSED, class T>
DEVICE void warpgroup_mma(float* sum, const SharedOperand<T>& a, const SharedOperand<T>& b) {
#define OPERANDS "l"(a.descriptor()), "l"(b.descriptor()), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED))
    if constexpr (N == 4) { WGMMA(8, 4, "%4, %5, 1, 1, 1, %6, %7", OPERANDS); }
    if constexpr (N == 8) { WGMMA(16, 8, "%8, %9, 1, 1, 1, %10, %11", OPERANDS); }
    if constexpr (N == 16) { WGMMA(32, 16, "%16, %17, 1, 1, 1, %18, %19", OPERANDS); }
    if constexpr (N == 32) { WGMMA(64, 32, "%32, %33, 1, 1, 1, %34, %35", OPERANDS); }
#undef OPERANDS
}

// The compiler moves no use of the sums across this point. It belongs before products start, and after they end.
template <int M, int N>
DEVICE void pin_in_registers(float (&sums)[M][N]) {
    #pragma unroll
    for (int i = 0; i < M * N; ++i) asm volatile("" : "+f"(sums[i / N][i % N])::"memory");
}

// `products` calls warpgroup_mma. Until they are waited for, their sums and operands must be left alone.
template <class Products>
DEVICE void start_warpgroup_products(const Products& products) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    products();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

DEVICE void wait_for_warpgroup_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

#undef SUMS_4
#undef SUMS_8
#undef SUMS_16
#undef SUMS_32
#undef FIRST_4
#undef FIRST_8
#undef FIRST_16
#undef FIRST_32
#undef WGMMA_OF
#undef WGMMA
