"""Initial parameters. Each block draws from one random stream, starting at its own offset."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cupynn.common.checks import MAX_PARAMS
from cupynn.fields.calculus import pcg
from cupynn.fields.encodings.base import Piece
from cupynn.fields.spec.columns import find_coordinates, padding
from cupynn.fields.spec.dicts import parse_network
from cupynn.fields.spec.model import Activation, Layer, Model, Network
from cupynn.runtime.kernel import round_up

SPHERE_CENTRE = 0.5
_FIT_POINTS = 512
_FIT_RIDGE = 1e-2  # Keeps the fitted weights near the size of the others.


def initial_params(model: Model, seed: int = 1337, init: str = "xavier") -> np.ndarray:
    params = np.empty(model.n_params, model.dtype)
    for offset, values in initial_pieces(model, seed, init):
        params[offset : offset + len(values)] = values
    return params


def initial_pieces(model: Model, seed: int, init: str) -> Iterator[Piece]:
    """Covers every parameter once."""
    if model.network:
        for layer, values in zip(model.network.layers, _network(model, model.network, seed, init), strict=True):
            yield from values.pieces(layer)
    for encoding in model.trainable:
        yield from encoding.initial_values(seed)


@dataclass
class _LayerValues:
    weights: np.ndarray  # With the surplus rows.
    skip: np.ndarray  # Has no columns in a layer without a skip.
    bias: np.ndarray

    def pieces(self, layer: Layer) -> Iterator[Piece]:
        yield layer.weights, self.weights.ravel()
        if layer.bias is not None:
            yield layer.bias, self.bias
        if layer.skip is not None:
            yield layer.skip, self.skip.ravel()
        if layer.gain is not None:
            rows = np.hstack([self.weights[: layer.n_out], self.skip], dtype=np.float64)
            yield layer.gain, np.linalg.norm(rows, axis=1).astype(np.float32)


def _uniform(seed: int, offset: int | None, shape: tuple[int, ...], bound: float | np.floating) -> np.ndarray:
    """In ±bound, with tiny-cuda-nn's two roundings. Zeros for a block that the model lacks."""
    if offset is None:
        return np.zeros(shape, np.float32)
    return (2 * pcg.uniform(seed, offset, math.prod(shape)) * np.float32(bound) - np.float32(bound)).reshape(shape)


def _root(fan: int) -> np.floating:
    """The bound that gives a variance of 2 / fan."""
    return np.sqrt(np.float32(6) / np.float32(max(fan, 1)))


def _network(model: Model, network: Network, seed: int, init: str) -> list[_LayerValues]:
    scheme = {"siren": _siren, "sphere": _sphere, "tcnn": _tcnn, "xavier": _xavier}[init]
    layers = [scheme(model, network, index, seed) for index in range(len(network.layers))]
    if init == "sphere":
        _fit_sphere(model, network, layers, seed)
    return layers


def _shapes(network: Network, index: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of a layer's stored matrix, and of its skip."""
    layer = network.layers[index]
    rows = round_up(layer.n_out, 16) if index == len(network.layers) - 1 else layer.n_out
    return (rows, layer.n_in), (layer.n_out, 0 if layer.skip is None else network.layers[0].n_in)


def _xavier(model: Model, network: Network, index: int, seed: int) -> _LayerValues:
    layer, (shape, skip_shape) = network.layers[index], _shapes(network, index)
    weights = _uniform(seed, layer.weights, shape, _root(sum(shape)))
    skip = _uniform(seed, layer.skip, skip_shape, _root(sum(skip_shape)))
    return _LayerValues(weights, skip, np.zeros(layer.n_out, np.float32))


def _tcnn(model: Model, network: Network, index: int, seed: int) -> _LayerValues:
    """Xavier, but for Sine: there the first matrix carries a frequency of 30."""
    values, layer = _xavier(model, network, index, seed), network.layers[index]
    if network.activation.name == "Sine":
        bound = _root(layer.n_in) if index else np.float32(30) / np.float32(max(layer.n_in, 1))
        values.weights = _uniform(seed, layer.weights, values.weights.shape, bound)
    return values


def _siren(model: Model, network: Network, index: int, seed: int) -> _LayerValues:
    """Sitzmann et al.'s scheme: the argument of every sine after the first layer's has unit variance."""
    layer, (shape, skip_shape) = network.layers[index], _shapes(network, index)
    varying = ~padding(model.encoding)
    n_features = int(varying.sum())
    fan = max(layer.n_in + n_features * (layer.skip is not None) if index else n_features, 1)
    bound = _root(fan) / network.activation.parameter if index else 1 / fan
    weights, skip = _uniform(seed, layer.weights, shape, bound), _uniform(seed, layer.skip, skip_shape, bound)
    if index == 0 or layer.skip is not None:
        (skip if index else weights)[:, ~varying] = 0
    is_hidden = index < len(network.layers) - 1
    return _LayerValues(weights, skip, _uniform(seed, layer.bias if is_hidden else None, (layer.n_out,), fan**-0.5))


def _magnification(activation: Activation) -> float:
    assert activation.kind.magnification  # `MLP` allows a sphere only with a ramp.
    return activation.kind.magnification(activation.parameter)


def _shape(model: Model) -> tuple[float, np.ndarray]:
    """The shortest side of the coordinates' box, which is the sphere's unit, and each side in that unit."""
    inputs = [coordinate.input for coordinate in find_coordinates(model.encoding)]
    sides = 1 / np.array(model.bounds.factors)[inputs] if model.bounds else np.ones(len(inputs))
    return float(sides.min()), sides / sides.min()


def _sphere(model: Model, network: Network, index: int, seed: int) -> _LayerValues:
    """Atzmon and Lipman's scheme: hidden layers see only x - centre, and keep its length on average."""
    layer, values = network.layers[index], _xavier(model, network, index, seed)
    if index == len(network.layers) - 1:
        values.skip[:] = 0
        return values
    # A skip adds a second vector of that length, so each of the two gets half the variance.
    bound = _root(layer.n_out * (1 if layer.skip is None else 2))
    values.weights = _uniform(seed, layer.weights, values.weights.shape, bound)
    values.skip = _uniform(seed, layer.skip, values.skip.shape, bound)
    if index == 0 or layer.skip is not None:
        reader = values.skip if index else values.weights
        factors, centre = np.zeros((2, model.encoding.width))
        for (_, column, identity), stretch in zip(find_coordinates(model.encoding), _shape(model)[1], strict=True):
            factors[column] = stretch / identity.scale
            centre[column] = SPHERE_CENTRE * identity.scale + identity.offset
        reader *= factors * _magnification(network.activation)
        values.bias = -(reader * centre).sum(axis=1).astype(np.float32)
    return values


def _fit_sphere(model: Model, network: Network, layers: list[_LayerValues], seed: int) -> None:
    """Makes output 0 the signed distance to the sphere.

    The scheme's constant output weights suit only a very wide ReLU network, so they are corrected by ridge regression.
    """
    coordinates, mlp = find_coordinates(model.encoding), parse_network(model.config["network"])
    assert mlp is not None
    draws = pcg.uniform(seed, MAX_PARAMS, 2 * len(coordinates) * _FIT_POINTS).reshape(2, _FIT_POINTS, -1)
    directions = np.sqrt(-2 * np.log1p(-draws[0], dtype=np.float64)) * np.cos(2 * np.pi * draws[1].astype(np.float64))
    radii = np.linspace(0, max(0.9, 1.5 * mlp.sphere_radius), _FIT_POINTS)  # A cube's corners are at 0.87.
    unit, stretches = _shape(model)
    points = SPHERE_CENTRE + directions * (radii / (np.linalg.norm(directions, axis=1) + 1e-30))[:, None] / stretches
    features = np.zeros((_FIT_POINTS, model.encoding.width))
    for axis, (_, column, identity) in enumerate(coordinates):
        features[:, column] = points[:, axis] * identity.scale + identity.offset

    hidden, activation = features, network.activation
    for values in layers[:-1]:
        sums = hidden @ values.weights.T + features[:, : values.skip.shape[1]] @ values.skip.T + values.bias
        with np.errstate(over="ignore"):
            hidden = next(activation.derivatives(sums))

    magnification = _magnification(activation)
    distances, hidden = radii - mlp.sphere_radius, hidden / magnification
    weights = np.full(hidden.shape[1], math.sqrt(math.pi / hidden.shape[1]))
    centred = hidden - hidden.mean(axis=0)
    gram = centred @ centred.T + _FIT_RIDGE * np.eye(_FIT_POINTS)
    weights += centred.T @ np.linalg.solve(gram, distances - distances.mean() - centred @ weights)
    to_user = -unit if mlp.inside_out else unit
    layers[-1].weights[0] = to_user * weights / magnification
    layers[-1].bias[0] = to_user * np.mean(distances - hidden @ weights)
