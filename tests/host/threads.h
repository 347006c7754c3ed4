// What a kernel compiled for the host sees of the scheduler in threads.cpp.
#pragma once

struct Dim3 { unsigned x, y, z; };
struct alignas(16) Slot { unsigned char bytes[96]; };

extern "C" {
extern Dim3 threadIdx, blockIdx, gridDim;
extern unsigned char twin_shared[];
extern unsigned long twin_shared_size;

// Posts this lane's slot, waits for the rest of the warp, and returns all 32 slots.
const Slot* twin_exchange(const void* data, unsigned long size);
void twin_barrier();
// Abandons the launch.
[[noreturn]] void twin_fail(const char* reason);

// An asynchronous copy lands as late as the hardware allows: when its group is waited for.
void twin_copy(void* shared, const void* global, int bytes);
void twin_commit();
void twin_wait(int pending);
}

// The matrix products are in products.cpp, which unlike a kernel is worth optimising.
struct TwinOperand {
    const unsigned short* first;
    int n_stride, k_stride;
    bool transposed, is_half;
};

// Each lane has posted four pairs of A, and then for `twin_mma` two pairs of B.
void twin_mma(float* sum, const Slot* lanes);
void twin_mma(double* sum, const Slot* lanes);
void twin_warpgroup_mma(float* sum, const Slot* lanes, const TwinOperand& b);

// A product of two operands in shared memory happens as late as the hardware allows: when it is waited for.
void twin_start_product(float* sums, int count, const TwinOperand& a, const TwinOperand& b);
void twin_finish_products();
