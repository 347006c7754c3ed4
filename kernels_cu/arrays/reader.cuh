// What a generated expression reads from: one quad of each operand, and the numbers that came with the launch.
#pragma once
#include "arrays/space.cuh"

struct Inputs {
    void* arrays[OPERANDS];
    int64 scalars[SCALARS + 1];  // The bits of a double, where the expression wants a float.
};

struct Reader {
    const Inputs& inputs;
    const Space<QUAD>& space;
    Position position;

    DEVICE int count() const { return int(smaller<Offset>(position.remaining, QUAD)); }
    DEVICE Offset step(int operand) const { return Offset(space.strides[RANK - 1][operand]); }

    // Past the end of a row this is the row's last element, so reading a whole quad is always safe.
    template <class T>
    DEVICE T* element(int operand, int i, int64 offset = 0) const {
        const Offset within = position.offsets[operand] + smaller(i, count() - 1) * step(operand);
        return static_cast<T*>(inputs.arrays[operand]) + within + offset;
    }

    // Decided at run time, so that one kernel serves every layout. Within a warp the answer rarely differs.
    template <class T>
    DEVICE bool is_vector(int operand) const {
        const bool aligned = reinterpret_cast<uint64>(element<T>(operand, 0)) % alignof(Quad<T>) == 0;
        return step(operand) == 1 && count() == QUAD && aligned;
    }

    template <class T>
    DEVICE Quad<T> quad(int operand) const {
        if (is_vector<T>(operand)) return load<Quad<T>>(element<T>(operand, 0));
        Quad<T> values;
        #pragma unroll
        for (int i = 0; i < QUAD; ++i) values[i] = *element<T>(operand, i);
        return values;
    }

    template <class T>
    DEVICE Value<T> scalar(int number) const {
        if constexpr (is_float<T>) return Value<T>(bit_cast<double>(inputs.scalars[number]));
        else return T(inputs.scalars[number]);
    }

    // The offset of `index` along the axis whose size and stride are the scalars from `number` on.
    // A negative index counts from the end, and one that is still out of range takes the nearest end.
    template <class T>
    DEVICE int64 locate(T index, int number) const {
        const int64 size = inputs.scalars[number], stride = inputs.scalars[number + 1];
        if (index > 0 || index == 0) return int64(smaller<uint64>(index, size - 1)) * stride;
        return larger<int64>(int64(index) + size, 0) * stride;
    }
};

// For kernels that give each quad to one thread. Their last operand is the target.
struct MapArguments {
    Inputs inputs;
    Space<QUAD> space;
};

constexpr int TARGET = OPERANDS - 1;
