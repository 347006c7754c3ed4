// One lane's part of the tensor cores' matrix products.
#include "threads.h"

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

}  // namespace

void twin_mma(float* sum, const Slot* lanes) { mma(sum, lanes); }
void twin_mma(double* sum, const Slot* lanes) { mma(sum, lanes); }

void twin_warpgroup_mma(float* __restrict sum, const Slot* lanes, const TwinOperand& b) {
    for (int k = 0; k < 16; ++k) {
        const float upper = element_of_a<float>(lanes, 0, k), lower = element_of_a<float>(lanes, 1, k);
        for (int side = 0; side < 2; ++side) {
            const int within = b.transposed ? k % 8 * 8 + column_of(side) : column_of(side) * 8 + k % 8;
            for (int matrix = 0; matrix < 8; ++matrix) {
                const float value = widened(b.first[matrix * b.n_stride + k / 8 * b.k_stride + within], b.is_half);
                sum[4 * matrix + side] += upper * value;
                sum[4 * matrix + 2 + side] += lower * value;
            }
        }
    }
}
