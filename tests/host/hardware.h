// The twin of kernels_cu/hardware.cuh, for g++. That file says what each operation does.
#include <threads.h>
#include "scalars.cuh"

#define DEVICE inline
#define DEVICE_CALL
#define CONSTANT const
#define OFFSET_OF(Type, member) __builtin_offsetof(Type, member)
#define KERNEL(name, Arguments, MIN_BLOCKS)                                                           \
    static void name(const Arguments& args);                                                          \
    extern "C" void run_##name(const void* args) { name(*static_cast<const Arguments*>(args)); }      \
    using name##_arguments = Arguments;                                                               \
    static void name(const Arguments& args)

// CUDA's overloaded mathematics, without the second that <cmath> takes to compile.
#define UNARY(name)                                                  \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                              \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); }     \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(cbrt) UNARY(erf) UNARY(erfc)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(fmod) BINARY(fmin) BINARY(fmax) BINARY(atan2) BINARY(hypot) BINARY(copysign) BINARY(nextafter)
#undef UNARY
#undef BINARY
inline float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
inline float fminf(float x, float y) { return __builtin_fminf(x, y); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> T sinpi(T x) { return T(__builtin_sinl(3.14159265358979323846L * fmod(x, T(2)))); }
template <class T> T cospi(T x) { return T(__builtin_cosl(3.14159265358979323846L * fmod(x, T(2)))); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

template <class T>
T& shared_memory() {
    if (sizeof(T) > twin_shared_size) twin_fail("the kernel was given less shared memory than it uses");
    return *reinterpret_cast<T*>(twin_shared);
}

template <class To, class From>
To bit_cast(const From& from) { return __builtin_bit_cast(To, from); }

inline float widen(Half value) { return bit_cast<_Float16>(value); }
inline float widen(BFloat16 value) { return bit_cast<float>(uint32(value.bits) << 16); }
inline void narrow(float value, Half& result) { result = bit_cast<Half>(_Float16(value)); }

inline void narrow(float value, BFloat16& result) {
    const uint32 bits = bit_cast<uint32>(value);
    result.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T>
Packed<T> pack(float low, float high) {
    T first, second;
    narrow(low, first);
    narrow(high, second);
    return {first.bits | uint32(second.bits) << 16};
}

template <class T>
Vector<float, 2> unpack(Packed<T> pair) {
    return {{widen(T{(unsigned short)pair.bits}), widen(T{(unsigned short)(pair.bits >> 16)})}};
}

template <class T>
Packed<T> operator*(Packed<T> a, Packed<T> b) {
    return pack<T>(unpack(a)[0] * unpack(b)[0], unpack(a)[1] * unpack(b)[1]);
}

template <class T>
Packed<T> pack_positive(float low, float high) { return pack<T>(low <= 0 ? 0 : low, high <= 0 ? 0 : high); }

template <class T>
Packed<T> where_nonzero(Packed<T> gate, Packed<T> values) {
    return {values.bits & ((gate.bits & 0x7fff ? 0xffff : 0) | (gate.bits & 0x7fff0000 ? 0xffff0000 : 0))};
}

inline float approximate_tanh(float x) { return tanh(x); }
inline float approximate_exp2(float x) { return exp2(x); }
inline float approximate_log2(float x) { return log2(x); }
inline float approximate_reciprocal(float x) { return 1 / x; }
inline float approximate_rsqrt(float x) { return rsqrt(x); }
// The instruction's error is absolute, up to 2^-21, so a tiny sine has few correct digits.
inline float approximate_sin(float x) { return __builtin_rintf(sin(x) * 0x1p20f) * 0x1p-20f; }
inline float approximate_cos(float x) { return cos(x); }
// Nothing is contracted on the host, so the generic plus, minus and times serve.
inline int floor_to_int(double x) { return x == x ? int(fmin(fmax(floor(x), -2147483648.0), 2147483647.0)) : 0; }
inline uint32 multiply_high(uint32 a, uint32 b) { return uint64(a) * b >> 32; }
inline int count_ones(uint32 bits) { return __builtin_popcount(bits); }
inline int count_trailing_zeros(uint32 bits) { return bits ? __builtin_ctz(bits) : 32; }

// Each lane's value, indexed by lane.
template <class T>
struct Exchanged {
    const Slot* slots;
    explicit Exchanged(const T& value) : slots(twin_exchange(&value, sizeof(T))) {
        static_assert(sizeof(T) <= sizeof(Slot));
    }
    const T& operator[](int lane) const { return *reinterpret_cast<const T*>(slots + lane % 32); }
};

inline void sync_block() { twin_barrier(); }
inline void sync_block_from_anywhere() { twin_barrier(); }

inline uint32 ballot(bool vote) {
    const Exchanged<bool> votes(vote);
    uint32 bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= uint32(votes[lane]) << lane;
    return bits;
}

inline void sync_warp() { ballot(true); }

template <class T> T shuffle(T value, int source_lane) { return Exchanged<T>(value)[source_lane & 31]; }
template <class T> T shuffle_xor(T value, int lane_mask) { return shuffle(value, threadIdx.x ^ lane_mask); }

inline void check_alignment(const void* address, unsigned long bytes) {
    if (reinterpret_cast<unsigned long>(address) % bytes) twin_fail("misaligned address");
}

template <class V>
V load(const void* address) {
    check_alignment(address, alignof(V));
    return *static_cast<const V*>(address);
}

template <class V>
void store(void* address, const V& value) {
    check_alignment(address, alignof(V));
    *static_cast<V*>(address) = value;
}

template <int STRIDE, class T> const T* step_to(const T* base, uint32 index) { return base + int64(index) * STRIDE; }
inline void prefetch(const void*) {}
inline void fence() {}

#define ATOMIC_ADD(T)                            \
    inline T atomic_add(T* address, T value) {   \
        const T old = *address;                  \
        *address += value;                       \
        return old;                              \
    }
ATOMIC_ADD(float) ATOMIC_ADD(double) ATOMIC_ADD(int) ATOMIC_ADD(uint32) ATOMIC_ADD(int64)
#undef ATOMIC_ADD

inline int atomic_max(int* address, int value) {
    const int old = *address;
    *address = larger(old, value);
    return old;
}

template <class T> constexpr int WIDEST_ATOMIC = CAPABILITY >= 90 && is_same<T, float> ? 4 : 1;

template <class T, int N>
void atomic_add(T* address, const Vector<T, N>& values) {
    if (is_same<T, float>) check_alignment(address, alignof(Vector<T, N>));
    for (int i = 0; i < N; ++i) address[i] += values[i];
}

template <int BYTES = 16>
void copy_async(void* shared, const void* global, bool valid) {
    check_alignment(shared, BYTES);
    check_alignment(global, BYTES);
    twin_copy(shared, valid ? global : nullptr, BYTES);
}

inline void commit_copies() { twin_commit(); }
template <int PENDING> void wait_for_copies() { twin_wait(PENDING); }

template <bool TRANSPOSE, class T>
void load_matrices(Packed<T> (&matrices)[4], const T* row) {
    check_alignment(row, 16);
    const Exchanged<Vector<T, 8>> rows(*reinterpret_cast<const Vector<T, 8>*>(row));
    const int r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; ++i) {
        const T low = TRANSPOSE ? rows[8 * i + c][r] : rows[8 * i + r][c];
        const T high = TRANSPOSE ? rows[8 * i + c + 1][r] : rows[8 * i + r][c + 1];
        matrices[i].bits = low.bits | uint32(high.bits) << 16;
    }
}

template <class T> const T* as_base(const T* shared) { return shared; }

constexpr bool CAN_STORE_MATRICES = CAPABILITY >= 90;

template <class T>
void store_matrices(const Packed<T> (&matrices)[4], T* row) {
    check_alignment(row, 16);
    const Exchanged<T*> rows(row);
    for (int i = 0; i < 4; ++i) store(rows[8 * i + threadIdx.x % 32 / 4] + threadIdx.x % 4 * 2, matrices[i]);
}

template <class T>
__attribute__((noinline)) void mma(T (&sum)[4], const Vector<T, 2> (&a)[4], const Vector<T, 2>& b_left,
                                   const Vector<T, 2>& b_right) {
    const Vector<T, 2> operands[6] = {a[0], a[1], a[2], a[3], b_left, b_right};
    twin_mma(sum, twin_exchange(operands, sizeof operands));
}

template <class T>
void mma_eight_deep(T (&sum)[4], const Vector<T, 2>& upper, const Vector<T, 2>& lower, const Vector<T, 2>& b) {
    mma<T>(sum, {upper, lower, {}, {}}, b, {});
}

template <class T>
void mma(float (&sum)[4], const Packed<T> (&a)[4], Packed<T> b_left, Packed<T> b_right) {
    mma<float>(sum, {unpack(a[0]), unpack(a[1]), unpack(a[2]), unpack(a[3])}, unpack(b_left), unpack(b_right));
}

inline void publish_to_warpgroups() {}

template <class T>
struct SharedOperand {
    const T* first;
    int n_stride, k_stride;
    int skipped = 0;
};

template <class T>
TwinOperand twin_operand(const SharedOperand<T>& operand, bool transposed) {
    check_alignment(operand.first + operand.skipped, 16);
    return {&operand.first[operand.skipped].bits, operand.n_stride, operand.k_stride, transposed, is_same<T, Half>};
}

template <bool TRANSPOSED, class T>
__attribute__((noinline)) void warpgroup_mma(float (&sum)[32], const Packed<T> (&a)[4], const SharedOperand<T>& b) {
    const Vector<float, 2> operands[4] = {unpack(a[0]), unpack(a[1]), unpack(a[2]), unpack(a[3])};
    twin_warpgroup_mma(sum, twin_exchange(operands, sizeof operands), twin_operand(b, TRANSPOSED));
}

template <int N, bool A_TRANSPOSED, bool B_TRANSPOSED, class T>
__attribute__((noinline)) void warpgroup_mma(float* sum, const SharedOperand<T>& a, const SharedOperand<T>& b) {
    twin_start_product(sum, N, twin_operand(a, A_TRANSPOSED), twin_operand(b, B_TRANSPOSED));
}

template <int M, int N>
void pin_in_registers(float (&)[M][N]) {}

template <class Products>
void start_warpgroup_products(const Products& products) { products(); }

inline void wait_for_warpgroup_products() { twin_finish_products(); }
