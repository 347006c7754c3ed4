// A change of parameters: the network runs on a compact, plain copy of its own. Under weight normalisation the copy's
// rows are gain · v / |v|. A deterministic gradient uses it for its size, since each adder needs a copy of that.
// It is also where the weights of constant columns lose their derivatives, which spares the other kernels that test.
// A warp owns one neuron's row of weights, its skip weights and its bias; blockIdx.y is the layer.
//
// Generated: LAYERS, PLAIN_LAYERS, PARAMETER_PARTS, PLAIN_PARTS, WANTED_DPARAMS, BACKWARD, CONSTANT_COLUMNS.
#include "generated.cuh"
#include "fields/activations.cuh"
#include "fields/buffers.cuh"

struct Arguments {
    Parameters<PARAMETER_PARTS> parameters;
    Parts<Real*> plain;     // Forward, the plain parameters to write; backward, their gradient.
    Parts<Real*> gradient;  // Backward only.
};

struct InverseRoot {
    static constexpr float CURVATURE = 1;
    template <class Math, int N>
    static DEVICE void derivatives(Real x, Real (&d)[N]) {
        #pragma unroll
        for (int n = 0; n < N; ++n) d[n] = n ? d[n - 1] * (Real(0.5) - n) / x : 1 / sqrt(x);
    }
};

DEVICE bool is_constant_column(int column) {
    bool found = false;
    for (const ColumnRange& range : CONSTANT_COLUMNS) found |= range.begin <= column && column < range.end;
    return found;
}

struct Weight {
    Number value;
    int64 at, plain_at;
    bool is_constant;
};

struct Neuron {
    const Arguments& args;
    Layer layer, plain;
    int index;

    // Calls visit(a Weight) on this lane's share of the row.
    template <class Visit>
    DEVICE void for_each_weight(const Visit& visit) const {
        const int n_skip = layer.skip < 0 ? 0 : LAYERS[0].n_in;
        for (int i = lane_id(); i < layer.n_in + n_skip; i += WARP_SIZE) {
            const bool skip = i >= layer.n_in;
            const int column = skip ? i - layer.n_in : i;
            const int64 within = int64(index) * (skip ? n_skip : layer.n_in) + column;
            const int64 at = (skip ? layer.skip : layer.weights) + within;
            const bool is_constant = (skip || blockIdx.y == 0) && is_constant_column(column);
            const Number value = args.parameters.get(at);
            visit(Weight{is_constant ? Number::constant(value[0]) : value, at,
                         (skip ? plain.skip : plain.weights) + within, is_constant});
        }
    }

    DEVICE Number gain() const {
        return layer.gain < 0 ? Number::constant(1) : args.parameters.get(layer.gain + index);
    }

    DEVICE Number inverse_norm() const {
        if (layer.gain < 0) return Number::constant(1);
        Number squares{};
        for_each_weight([&](const Weight& v) { squares += v.value * v.value; });
        return Activated<InverseRoot, ExactMath>(sum_parts_across<WARP_SIZE>(squares)).value;
    }

    DEVICE void put_plain(int64 at, const Number& value) const {
        #pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            if (has_part(PLAIN_PARTS, i)) args.plain[i][at] = value[i];
        }
    }

    DEVICE Number plain_gradient(int64 at) const {
        return Number::from_parts([&](int i) { return has_part(PLAIN_PARTS, i) ? args.plain[i][at] : Real(0); });
    }

    DEVICE void add_gradient(int64 at, const Number& value) const {
        #pragma unroll
        for (int i = 0; i < PARTS; ++i) {
            if (has_part(WANTED_DPARAMS, i)) args.gradient[i][at] += value[i];
        }
    }

    DEVICE void forward() const {
        const Number factor = gain() * inverse_norm();
        for_each_weight([&](const Weight& v) { put_plain(v.plain_at, factor * v.value); });
        if (layer.bias >= 0 && lane_id() == 0) put_plain(plain.bias + index, args.parameters.get(layer.bias + index));
    }

    // With u = v / |v| and the plain gradient p: the gain's is p·u, and v's is gain / |v| · (p - u (p·u)).
    DEVICE void backward() const {
        const Number inverse = inverse_norm(), factor = gain() * inverse;
        Number along{};
        if (layer.gain >= 0) {
            for_each_weight([&](const Weight& v) { along += plain_gradient(v.plain_at) * v.value; });
            along = sum_parts_across<WARP_SIZE>(along) * inverse;
        }
        const Number radial = along * inverse;
        for_each_weight([&](const Weight& v) {
            if (!v.is_constant) add_gradient(v.at, factor * (plain_gradient(v.plain_at) - v.value * radial));
        });
        if (layer.gain >= 0 && lane_id() == 0) add_gradient(layer.gain + index, along);
        if (layer.bias >= 0 && lane_id() == 0) add_gradient(layer.bias + index, plain_gradient(plain.bias + index));
    }
};

KERNEL(plain_copy, Arguments, 1) {
    const Neuron neuron{args, LAYERS[blockIdx.y], PLAIN_LAYERS[blockIdx.y], int(global_thread_id() / WARP_SIZE)};
    if (neuron.index >= neuron.layer.n_out) return;
    if constexpr (BACKWARD) neuron.backward();
    else neuron.forward();
}
