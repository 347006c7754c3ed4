// One lane's part of the tensor cores' matrix products.
#include "threads.h"

#include <vector>

namespace {

template <class T>
T posted(const Slot& lane, int pair, int k) { return reinterpret_cast<const T*>(lane.bytes)[2 * pair + k % 2]; }

// A lane has two rows, eight apart, and the four lanes of a row each hold a quarter of it.
template <class T>
T element_of_a(const Slot* lanes, int lower, int k) {
    return posted<T>(lanes[threadIdx.x % 32 / 4 * 4 + k % 8 / 2], k / 8 * 2 + lower, k);
}

int column_of(int i) { return threadIdx.x % 4 * 2 + i % 2; }

// Each sum takes its terms in order. The four are interleaved, so that none waits for its own last addition.
template <class T>
void mma(T* __restrict sum, const Slot* lanes) {
    #pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
        for (int i = 0; i < 4; ++i) {
            sum[i] += element_of_a<T>(lanes, i / 2, k) * posted<T>(lanes[4 * column_of(i) + k % 8 / 2], 4 + k / 8, k);
        }
    }
}

struct Row { float at[16]; };

// Row n of an operand in shared memory, which is made of matrices of 8 x 8.
Row row_of(const TwinOperand& operand, unsigned n) {
    const unsigned short* first = operand.first + n / 8 * operand.n_stride + n % 8 * (operand.transposed ? 1 : 8);
    const int step = operand.transposed ? 8 : 1;
    Row row;
    #pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
        const unsigned short bits = first[k / 8 * operand.k_stride + k % 8 * step];
        row.at[k] = operand.is_half ? float(__builtin_bit_cast(_Float16, bits))
                                    : __builtin_bit_cast(float, unsigned(bits) << 16);
    }
    return row;
}

void add_product(float* __restrict sums, int count, const Row& upper, const Row& lower, const TwinOperand& b) {
    for (int matrix = 0; matrix < count / 4; ++matrix) {
        const Row sides[2] = {row_of(b, 8 * matrix + column_of(0)), row_of(b, 8 * matrix + column_of(1))};
        for (int k = 0; k < 16; ++k) {
            for (int i = 0; i < 4; ++i) sums[4 * matrix + i] += (i / 2 ? lower : upper).at[k] * sides[i % 2].at[k];
        }
    }
}

struct Product { float* sums; int count; TwinOperand a, b; };
std::vector<Product> unfinished[1024];  // By thread.

}  // namespace

void twin_mma(float* sum, const Slot* lanes) { mma(sum, lanes); }
void twin_mma(double* sum, const Slot* lanes) { mma(sum, lanes); }

void twin_warpgroup_mma(float* sum, const Slot* lanes, const TwinOperand& b) {
    Row rows[2];
    for (int i = 0; i < 32; ++i) rows[i / 16].at[i % 16] = element_of_a<float>(lanes, i / 16, i % 16);
    add_product(sum, 32, rows[0], rows[1], b);
}

void twin_start_product(float* sums, int count, const TwinOperand& a, const TwinOperand& b) {
    unfinished[threadIdx.x].push_back({sums, count, a, b});
}

void twin_finish_products() {
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    for (const auto& [sums, count, a, b] : unfinished[threadIdx.x]) {
        add_product(sums, count, row_of(a, row), row_of(a, row + 8), b);
    }
    unfinished[threadIdx.x].clear();
}
