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
