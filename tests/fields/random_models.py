"""Seeded random models over every feature, with parameters of the size that training gives."""

import math
import random

import numpy as np

from cupynn.fields import model as m

SMOOTH = ("None", "Exponential", "Sine", "Sigmoid", "SiLU", "Squareplus", "Softplus", "Tanh")
KINKED = ("ReLU", "LeakyReLU")
HASHES = ("Prime", "CoherentPrime", "ReversedPrime", "BaseConvert", "Rng")
INTERPOLATIONS = ("Nearest", "Linear", "Smoothstep", "Cubic")


def random_model(seed, precision="float64", *, kinks=True):
    """A small `Model`. The precision changes nothing else; without `kinks` it has no ReLU or LeakyReLU."""
    return _Builder(random.Random(seed), SMOOTH + KINKED * kinks).model(precision)


def random_params(model, rng):
    """Tables in ±0.5, and layers that keep their inputs' size."""
    params = rng.uniform(-0.5, 0.5, model.n_params)
    layers = model.network.layers if model.network else ()
    for layer in layers:
        activation = model.network.output_activation if layer is layers[-1] else model.network.activation
        size = {"Exponential": 0.3, "Sine": 1 / activation.parameter}.get(activation.name, 1.0)
        skipped = 0 if layer.skip is None else layers[0].n_in
        deviation = size / math.sqrt(layer.n_in + skipped)
        for offset, columns, mean, spread in [
            (layer.weights, layer.n_in, 0, deviation),
            (layer.skip, skipped, 0, deviation),
            (layer.bias, 1, 0, 0.2 * size),
            (layer.gain, 1, size, 0.2 * size),
        ]:
            if offset is not None:
                params[offset : offset + layer.n_out * columns] = rng.normal(mean, spread, layer.n_out * columns)
    return params.astype(model.dtype)


def random_points(model, rng, batch):
    """Mostly in the unit cube, and some a little outside it."""
    return rng.uniform(-0.05, 1.05, (batch, model.n_inputs)).astype(model.dtype)


def _up(n, multiple):
    return -(-n // multiple) * multiple


class _Builder:
    def __init__(self, rng, activations):
        self.rng, self.activations, self.n_params = rng, activations, 0
        self.n_inputs = rng.choice([1, 2, 2, 3, 3, 3, 3, 4, 5, 7])

    def allocate(self, count):
        offset = _up(self.n_params, 8)
        self.n_params = offset + count
        return offset

    def model(self, precision):
        encoding, network = self.encoding(depth=0), None
        if self.rng.random() < 0.8:
            encoding = self.pad(encoding, _up(encoding.width, 16))
            network = self.network(encoding.width)
        n_outputs = network.layers[-1].n_out if network else encoding.width
        return m.Model(self.n_inputs, n_outputs, self.n_params, encoding, network, precision)

    def pad(self, encoding, width):
        if width == encoding.width:
            return encoding
        padding = m.Constant(width - encoding.width, 0.0 if isinstance(encoding, m.Grid) else 1.0)
        return m.Concatenation(
            (padding, encoding) if isinstance(encoding, m.SphericalHarmonics) else (encoding, padding)
        )

    def encoding(self, depth):
        rng = self.rng
        if rng.random() > (0.35, 0.2, 0)[depth]:
            return self.leaf(depth)
        children = [self.encoding(depth + 1) for _ in range(rng.choice([2, 2, 3]))]
        operation = rng.choice(["Concatenation", "Concatenation", "Sum", "Product"])
        if operation != "Concatenation":
            width = max(child.width for child in children)
            return m.Reduction(operation, tuple(self.pad(child, width) for child in children))
        whole = children[0]
        for child in children[1:]:
            alignment = max(leaf.n_features if isinstance(leaf, m.Grid) else 1 for leaf in m.leaves(child))
            whole = m.Concatenation((self.pad(whole, _up(whole.width, alignment)), child))
        return whole

    def leaf(self, depth):
        rng = self.rng
        n_dims = rng.randint(1, min(self.n_inputs, 3)) if depth else self.n_inputs
        begin = rng.randint(0, self.n_inputs - n_dims)
        kinds = (
            ["Grid"] * 5 + ["Identity", "Frequency", "TriangleWave", "OneBlob"] + ["Harmonics"] * (self.n_inputs > 2)
        )
        match rng.choice(kinds):
            case "Grid":
                return self.grid(begin, n_dims)
            case "Identity":
                return m.Identity(begin, n_dims, *rng.choice([(1.0, 0.0), (2.0, -1.0)]))
            case "Frequency":
                return m.Frequency(begin, n_dims, rng.randint(1, 4))
            case "TriangleWave":
                return m.TriangleWave(begin, n_dims, rng.randint(1, 4))
            case "OneBlob":
                n_bins = rng.choice([4, 8, 64] if n_dims == 1 else [2, 4, 8])
                return m.OneBlob(begin, n_dims, n_bins, rng.choice([0, min(n_bins, 32)]))
        return m.SphericalHarmonics(rng.randint(0, self.n_inputs - 3), rng.randint(2, 8))

    def grid(self, begin, n_dims):
        rng = self.rng
        n_features, base, growth = rng.choice([1, 2, 2, 4, 8]), rng.randint(2, 5), rng.uniform(1.3, 2)
        kind = rng.choice(["Hash", "Hash", "Tiled", "Dense"] if n_dims < 4 else ["Hash", "Hash", "Hash", "Tiled"])
        most = {"Hash": 2 ** rng.randint(4, 9), "Tiled": min(base, 3) ** n_dims, "Dense": math.inf}[kind]
        levels, first, count = [], self.allocate(0), 0
        for index in range(rng.randint(1, 3 if kind == "Dense" else 4)):
            scale = float(np.float32(base * growth**index - 1))
            resolution = math.ceil(scale) + 1
            size = min(_up(resolution**n_dims, 8), most)
            addressing = "dense" if resolution**n_dims < 2**32 else "first_entry"
            if kind == "Hash" and resolution**n_dims > size:
                addressing = "hashed"
            levels.append(m.Level(scale, resolution, size, first + count, addressing))
            count += size * n_features
        self.allocate(count)
        interpolation = rng.choice(INTERPOLATIONS[:3] + INTERPOLATIONS[1 : 4 if n_dims < 4 else 3] * 2)
        return m.Grid(begin, n_dims, n_features, tuple(levels), interpolation, rng.choice(HASHES), False)

    def activation(self):
        name = self.rng.choice(self.activations)
        return m.Activation(name, self.rng.choice({"Sine": [1.0, 30.0], "Softplus": [2.0, 10.0]}.get(name, [1.0])))

    def network(self, n_features):
        rng = self.rng
        widths = [rng.choice([5, 16, 16, 24, 32, 32, 64])] * rng.choice([0, 1, 1, 2, 2, 3])
        widths = [n_features, *widths, rng.choice([1, 1, 2, 3, 4, 16, 19])]
        has_bias, has_skips, has_gain = rng.random() < 0.5, rng.random() < 0.3, rng.random() < 0.25
        layers = []
        for n_in, n_out in zip(widths, widths[1:], strict=False):
            stored = _up(n_out, 16) if len(layers) == len(widths) - 2 else n_out
            weights = self.allocate(stored * n_in)
            bias = self.allocate(n_out) if has_bias else None
            skip = self.allocate(stored * n_features) if has_skips and layers and rng.random() < 0.7 else None
            layers.append(m.Layer(n_in, n_out, weights, bias, skip, self.allocate(n_out) if has_gain else None))
        return m.Network(
            tuple(layers), self.activation(), self.activation() if rng.random() < 0.4 else m.Activation("None")
        )
