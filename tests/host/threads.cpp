// Runs the threads of a block as coroutines. A warp runs alone until it reaches a barrier, so a missing barrier
// shows as stale or poisoned shared memory in one of the two warp orders.
#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>

constexpr unsigned MAX_THREADS = 1024, STACK_BYTES = 1 << 20, SHARED_BYTES = 256 << 10, GUARD_BYTES = 1024;

Dim3 threadIdx, blockIdx, gridDim;
alignas(128) unsigned char twin_shared[SHARED_BYTES + GUARD_BYTES];
unsigned long twin_shared_size;

namespace {

enum class State { Ready, Exchanging, AtBarrier, Done };

struct Copy { void* to; const void* from; int bytes, group; };

struct Thread {
    jmp_buf resume;
    bool started = false;
    State state;
    int exchanges, groups;
    std::deque<Copy> copies;
};

Thread threads[MAX_THREADS];
Slot slots[MAX_THREADS / 32][2][32];  // Two sets: a fast lane may post again before a slow one has read.
jmp_buf scheduler;
void (*entry)(const void*);
const void* arguments;
const char* failure;

// _setjmp and _longjmp switch stacks without the system call that swapcontext makes.
__attribute__((noinline)) void pause_as(State state) {
    Thread& thread = threads[threadIdx.x];
    thread.state = state;
    if (!_setjmp(thread.resume)) _longjmp(scheduler, 1);
}

void thread_main() {
    for (;;) {
        entry(arguments);
        pause_as(State::Done);
    }
}

__attribute__((noinline)) void run_thread(unsigned index) {
    static void* stacks[MAX_THREADS];
    static ucontext_t start;
    threadIdx = {index, 0, 0};
    if (_setjmp(scheduler)) return;
    if (threads[index].started) _longjmp(threads[index].resume, 1);
    threads[index].started = true;
    if (!stacks[index]) stacks[index] = malloc(STACK_BYTES);
    getcontext(&start);
    start.uc_stack = {stacks[index], 0, STACK_BYTES};
    makecontext(&start, thread_main, 0);
    setcontext(&start);
}

// Returns whether the warp stopped at a barrier.
bool run_warp(unsigned warp, bool reversed) {
    Thread* lanes = threads + 32 * warp;
    for (;;) {
        int exchanging = 0, waiting = 0;
        for (unsigned i = 0; i < 32 && !failure; ++i) {
            const unsigned lane = reversed ? 31 - i : i;
            if (lanes[lane].state != State::Done) run_thread(32 * warp + lane);
            exchanging += lanes[lane].state == State::Exchanging;
            waiting += lanes[lane].state == State::AtBarrier;
        }
        if (!failure && exchanging % 32) failure = "only part of a warp reached a warp-wide operation";
        if (failure || !exchanging) return !failure && waiting;
    }
}

void run_block(unsigned count, bool reversed) {
    memset(twin_shared, 0xff, twin_shared_size + GUARD_BYTES);
    for (unsigned i = 0; i < count; ++i) {
        threads[i].state = State::Ready;
        threads[i].exchanges = threads[i].groups = 0;
        threads[i].copies.clear();
    }
    const unsigned warps = count / 32;
    for (bool waiting = true; waiting && !failure;) {
        waiting = false;
        for (unsigned i = 0; i < warps; ++i) waiting |= run_warp(reversed ? warps - 1 - i : i, reversed);
    }
    const unsigned char* guard = twin_shared + twin_shared_size;
    if (std::any_of(guard, guard + GUARD_BYTES, [](unsigned char byte) { return byte != 0xff; })) {
        failure = "a write went past the end of shared memory";
    }
}

}  // namespace

const Slot* twin_exchange(const void* data, unsigned long size) {
    const unsigned index = threadIdx.x;
    Slot* posted = slots[index / 32][threads[index].exchanges++ % 2];
    memcpy(posted + index % 32, data, size);
    pause_as(State::Exchanging);
    return posted;
}

void twin_barrier() { pause_as(State::AtBarrier); }

void twin_fail(const char* reason) {
    failure = reason;
    _longjmp(scheduler, 1);
}

void twin_copy(void* shared, const void* global, int bytes) {
    memset(shared, 0xff, bytes);
    threads[threadIdx.x].copies.push_back({shared, global, bytes, threads[threadIdx.x].groups});
}

void twin_commit() { ++threads[threadIdx.x].groups; }

void twin_wait(int pending) {
    Thread& thread = threads[threadIdx.x];
    for (; !thread.copies.empty() && thread.copies.front().group < thread.groups - pending; thread.copies.pop_front()) {
        const Copy& copy = thread.copies.front();
        copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
    }
}

// Returns the reason for a failure, or null.
extern "C" const char* twin_launch(void (*kernel)(const void*), const void* args, unsigned x, unsigned y, unsigned z,
                                   unsigned count, unsigned shared_bytes, bool reversed) {
    entry = kernel, arguments = args, failure = nullptr, twin_shared_size = shared_bytes, gridDim = {x, y, z};
    const unsigned long blocks = 1ul * x * y * z;
    for (unsigned long i = 0; i < blocks && !failure; ++i) {
        const unsigned long block = reversed ? blocks - 1 - i : i;
        blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
        run_block(count, reversed);
    }
    if (failure) {
        for (Thread& thread : threads) thread.started = false;
    }
    return failure;
}
