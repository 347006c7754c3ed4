"""tiny-cuda-nn's dicts, as its users write them."""

import numpy as np

import cupynn.tinycudann as tcnn
from tests.torch_bridge.support import trained


def grid(levels=4, log2_size=12, base=4, scale=2, **more):
    sizes = {"n_levels": levels, "log2_hashmap_size": log2_size, "base_resolution": base, "per_level_scale": scale}
    return {"otype": "HashGrid", "n_features_per_level": 2, **sizes, **more}


def growth(base, finest, levels):
    return np.exp(np.log(finest / base) / (levels - 1))


def mlp(width=64, depth=1, activation="ReLU", output_activation="None", otype="FullyFusedMLP"):
    activations = {"activation": activation, "output_activation": output_activation}
    return {"otype": otype, **activations, "n_neurons": width, "n_hidden_layers": depth}


def small_field(device, activation="Softplus"):
    return trained(tcnn.NetworkWithInputEncoding(3, 1, grid(), mlp(activation=activation)), device)


def nerfacto_base():
    return tcnn.NetworkWithInputEncoding(3, 16, grid(16, 19, 16, growth(16, 2048, 16)), mlp())


HARMONICS = {"otype": "SphericalHarmonics", "degree": 4}
