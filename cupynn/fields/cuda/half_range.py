"""Whether a pass's derivatives are sure to stay within reach of float16.

A row's scales are chosen once, from its steepest feature. Values that end up far below that underflow: because the
weights ignore the steep features, or because each layer flattens what it gets. Each order squares the distance.
"""

from __future__ import annotations

from math import log2, pi

from cupynn.fields import model

BITS = 22  # Below its scale, a value still has about two digits.
FLATTENING_BITS = 14  # Depth shrinks every delta, so the first layers' gradients need all of float16's digits.

# What a layer of Xavier weights takes from a slope. Small inputs see a smooth ramp's middle, where its slope is 1/2.
_BITS_PER_LAYER = {
    "None": 0.0,
    "Exponential": 0.0,
    "Tanh": 0.25,
    "ReLU": 0.5,
    "LeakyReLU": 0.5,
    "SiLU": 1.0,
    "Softplus": 1.0,
    "Squareplus": 1.0,
    "Sigmoid": 2.0,
}


def fits_float16(field: model.Model, order: int) -> bool:
    """`order` is that of the number type. The backward pass over the reals carries slopes too."""
    if field.network is None:
        return True
    activation, depth = field.network.activation, len(field.network.layers) - 1
    steepest = max([1.0, *map(_steepness, model.leaves(field.encoding))])
    curvature = {"Softplus": activation.parameter / 4, "Sine": activation.parameter}.get(activation.name, 1.0)
    flattening = depth * _bits_per_layer(activation)
    distance = order * log2(steepest) + max(order, 1) * flattening + (order > 1) * log2(max(curvature, 1))
    return flattening <= FLATTENING_BITS and distance <= BITS


def _bits_per_layer(activation: model.Activation) -> float:
    return max(-log2(activation.parameter), 0.0) if activation.name == "Sine" else _BITS_PER_LAYER[activation.name]


def _steepness(leaf: model.Leaf) -> float:
    match leaf:
        case model.Grid():
            return max(level.scale for level in leaf.levels)
        case model.Frequency() | model.TriangleWave():
            return pi * 2.0 ** (leaf.n_frequencies - 1)
        case model.OneBlob():
            return leaf.n_bins
        case model.SphericalHarmonics():
            return leaf.degree**2
        case model.Identity():
            return abs(leaf.scale)
    return 0.0
