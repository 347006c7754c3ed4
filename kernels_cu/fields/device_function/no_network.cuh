// Stands in for network.cuh in a field whose features are its outputs.
#pragma once
#include "fields/device_function/values.cuh"

struct Network {
    using Outputs = Values<N_OUTPUTS>;

    static DEVICE Outputs values(const Real*, const Outputs& features) { return features; }

    static DEVICE Outputs values_and_pull(const Real*, const Outputs& features, int output, Outputs& d_features) {
        d_features[output] = 1;
        return features;
    }
};
