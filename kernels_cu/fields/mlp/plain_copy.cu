// A change of parameters: the network runs on a compact, plain copy of its own. Under weight normalisation the copy's
// rows are gain · v / |v|. A deterministic gradient uses it for its size, since each adder needs a copy of that.
// A warp owns one neuron's row of weights, its skip weights and its bias; blockIdx.y is the layer.
//
// Generated: LAYERS, PLAIN_LAYERS, PARAMETER_PARTS, PLAIN_PARTS, WANTED_DPARAMS, BACKWARD.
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

struct Neuron {
    const Arguments& args;
    Layer layer, plain;
    int index;

    // Calls visit(v, its index, its plain index) on this lane's share of the row.
    template <class Visit>
    DEVICE void for_each_weight(const Visit& visit) const {
        const int n_skip = layer.skip < 0 ? 0 : LAYERS[0].n_in;
        for (int i = lane_id(); i < layer.n_in + n_skip; i += WARP_SIZE) {
            const bool skip = i >= layer.n_in;
            const int64 within = skip ? int64(index) * n_skip + i - layer.n_in : int64(index) * layer.n_in + i;
            const int64 own = (skip ? layer.skip : layer.weights) + within;
            visit(args.parameters.get(own), own, (skip ? plain.skip : plain.weights) + within);
        }
    }

    DEVICE Number gain() const {
        return layer.gain < 0 ? Number::constant(1) : args.parameters.get(layer.gain + index);
    }

    DEVICE Number inverse_norm() const {
        if (layer.gain < 0) return Number::constant(1);
        Number squares{};
        for_each_weight([&](const Number& v, int64, int64) { squares += v * v; });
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
        for_each_weight([&](const Number& v, int64, int64 at) { put_plain(at, factor * v); });
        if (layer.bias >= 0 && lane_id() == 0) put_plain(plain.bias + index, args.parameters.get(layer.bias + index));
    }

    // With u = v / |v| and the plain gradient p: the gain's is p·u, and v's is gain / |v| · (p - u (p·u)).
    DEVICE void backward() const {
        const Number inverse = inverse_norm(), factor = gain() * inverse;
        Number along{};
        if (layer.gain >= 0) {
            for_each_weight([&](const Number& v, int64, int64 at) { along += plain_gradient(at) * v; });
            along = sum_parts_across<WARP_SIZE>(along) * inverse;
        }
        const Number radial = along * inverse;
        for_each_weight([&](const Number& v, int64 own, int64 at) {
            add_gradient(own, factor * (plain_gradient(at) - v * radial));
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
