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

template <class T>
void mma(T* __restrict sum, const Slot* lanes) {
    for (int i = 0; i < 4; ++i) {
        for (int k = 0; k < 16; ++k) {
            sum[i] += element_of_a<T>(lanes, i / 2, k) * posted<T>(lanes[4 * column_of(i) + k % 8 / 2], 4 + k / 8, k);
        }
    }
}

float widened(unsigned short bits, bool is_half) {
    return is_half ? float(__builtin_bit_cast(_Float16, bits)) : __builtin_bit_cast(float, unsigned(bits) << 16);
}

float element(const TwinOperand& operand, int n, int k) {
    const int within = operand.transposed ? k % 8 * 8 + n % 8 : n % 8 * 8 + k % 8;
    return widened(operand.first[n / 8 * operand.n_stride + k / 8 * operand.k_stride + within], operand.is_half);
}

void add_outer_product(float* __restrict sums, int count, float upper, float lower, const TwinOperand& b, int k) {
    for (int matrix = 0; matrix < count / 4; ++matrix) {
        for (int side = 0; side < 2; ++side) {
            const float value = element(b, 8 * matrix + column_of(side), k);
            sums[4 * matrix + side] += upper * value;
            sums[4 * matrix + 2 + side] += lower * value;
        }
    }
}

struct Product { float* sums; int count; TwinOperand a, b; };
std::vector<Product> unfinished[1024];  // By thread.

}  // namespace

void twin_mma(float* sum, const Slot* lanes) { mma(sum, lanes); }
void twin_mma(double* sum, const Slot* lanes) { mma(sum, lanes); }

void twin_warpgroup_mma(float* sum, const Slot* lanes, const TwinOperand& b) {
    for (int k = 0; k < 16; ++k) {
        add_outer_product(sum, 32, element_of_a<float>(lanes, 0, k), element_of_a<float>(lanes, 1, k), b, k);
    }
}

void twin_start_product(float* sums, int count, const TwinOperand& a, const TwinOperand& b) {
    unfinished[threadIdx.x].push_back({sums, count, a, b});
}

void twin_finish_products() {
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    for (const auto& [sums, count, a, b] : unfinished[threadIdx.x]) {
        for (int k = 0; k < 16; ++k) add_outer_product(sums, count, element(a, row, k), element(a, row + 8, k), b, k);
    }
    unfinished[threadIdx.x].clear();
}
