"""The MLP: forward, and then its first backward pass, over jets."""

from __future__ import annotations

from collections.abc import Collection
from itertools import count, islice

import numpy as np

from cupynn.fields.calculus.chunk import Chunk
from cupynn.fields.calculus.jets import Derivatives, Jet, Series, concatenate
from cupynn.fields.spec.model import Activation, Layer, Network


class Linear:
    """A layer as one matrix [W S], normalised once for the whole pass, and the gradient that the chunks add up."""

    def __init__(self, layer: Layer, network: Network, params: Jet, wanted: Collection[int]) -> None:
        self.layer, n_features = layer, network.layers[0].n_in
        self._blocks = [(layer.weights, layer.n_in)] + ([] if layer.skip is None else [(layer.skip, n_features)])
        self.matrix = concatenate(params.ring, [self._read(params, *block) for block in self._blocks], axis=1)
        self._varies = np.ones(self.matrix.real.shape[1], bool)
        if network.constant_columns and (layer is network.layers[0] or layer.skip is not None):
            self._varies[[column - n_features for column in network.constant_columns]] = False
            self.matrix = self.matrix.only((0,)) + self._varying(self.matrix.nilpotent)
        self.bias = Jet(params.ring, {}) if layer.bias is None else self._read(params, layer.bias, 1)
        self._wanted = wanted
        if layer.gain is not None:
            squares = (self.matrix * self.matrix).sum(1, keepdims=True)
            inverse_norm = Series(_inverse_root(squares.real), squares).value()
            self._direction, gain = self.matrix * inverse_norm, self._read(params, layer.gain, 1)
            self._scale, self.matrix = gain * inverse_norm, gain * self._direction
            self._wanted = params.ring.components if wanted else ()  # Undoing the normalisation mixes components.
        self._d_matrix = self._d_bias = Jet(params.ring, {})

    def _read(self, params: Jet, offset: int, columns: int) -> Jet:
        return params[offset : offset + self.layer.n_out * columns].reshape(self.layer.n_out, columns)

    def _varying(self, matrix: Jet) -> Jet:
        return matrix.map(lambda part: np.where(self._varies, part, 0))

    def apply(self, a: Jet, wanted: Collection[int]) -> Jet:
        z = self.matrix.product(a, _matmul, wanted) + self.bias.only(wanted)
        return z.broadcast(self.layer.n_out, a.real.shape[1])

    def apply_transposed(self, delta: Jet) -> Jet:
        return self.matrix.product(delta, lambda matrix, part: _matmul(matrix.T, part))

    def accumulate(self, a: Jet, delta: Jet) -> None:
        self._d_matrix += delta.product(a, lambda left, right: left @ right.T, self._wanted)
        if self.layer.bias is not None:
            self._d_bias += delta.only(self._wanted).sum(1, keepdims=True)

    def add_gradients(self, dparams: dict[int, np.ndarray]) -> None:
        d_matrix = self._d_matrix
        if self.layer.gain is not None:
            d_gain = (d_matrix * self._direction).sum(1, keepdims=True)
            d_matrix = self._scale * (d_matrix + self._direction * (d_gain * -1.0))
            _add(dparams, self.layer.gain, d_gain)
        if self.layer.bias is not None:
            _add(dparams, self.layer.bias, self._d_bias)
        for (offset, columns), first in zip(self._blocks, (0, self.layer.n_in), strict=False):
            _add(dparams, offset, self._varying(d_matrix)[:, first : first + columns])


class Mlp:
    def __init__(self, network: Network, params: Jet, wanted: Collection[int]) -> None:
        """`wanted` lists the wanted components of the parameter gradient."""
        self._linears = [Linear(layer, network, params, wanted) for layer in network.layers]
        self._activations = [network.activation] * (len(network.layers) - 1) + [network.output_activation]

    def run(self, features: Jet, g: Jet, chunk: Chunk, *, wants_y: bool, wants_input_gradient: bool) -> tuple[Jet, Jet]:
        """Returns y and the gradient in `features`. One that is not wanted may be left out."""
        ring, a = features.ring, features
        steps: list[tuple[Linear, Jet, Jet | None]] = []  # Each layer, its input and its activation's slope.
        for linear, activation in zip(self._linears, self._activations, strict=True):
            inputs = a if linear.layer.skip is None else concatenate(ring, [a, features])
            is_needed = wants_y or linear is not self._linears[-1]
            if activation.name == "None":
                a, slope = linear.apply(inputs, ring.components if is_needed else ()), None
            else:
                series = _activate(linear, activation, inputs, chunk, backward=bool(g.parts))
                a, slope = series.value() if is_needed else a, series.slope() if g.parts else None
            if g.parts:
                steps.append((linear, inputs, slope))
        return a, _backward(steps, g, wants_input_gradient)

    def add_gradients(self, dparams: dict[int, np.ndarray]) -> None:
        for linear in self._linears:
            linear.add_gradients(dparams)


def _activate(linear: Linear, activation: Activation, inputs: Jet, chunk: Chunk, *, backward: bool) -> Series:
    """The real part of a layer is the same in every pass, so only the first computes it."""
    offset = linear.apply(inputs, inputs.ring.components - {0})
    needed = 1 + backward + (inputs.ring.order if offset.parts else 0)

    def derivatives(how_many: int) -> list[np.ndarray]:
        z = linear.apply(inputs, (0,)).real
        return list(islice(activation.derivatives(z), how_many))

    if chunk.keeps_memo and (linear.layer, needed) not in chunk.memo:
        needed += 1  # The next pass will differentiate this one.
        return Series(chunk.remember((linear.layer, needed), lambda: derivatives(needed)), offset)
    return Series(chunk.memo.get((linear.layer, needed)) or derivatives(needed), offset)


def _backward(steps: list[tuple[Linear, Jet, Jet | None]], g: Jet, wants_input_gradient: bool) -> Jet:
    d_features = Jet(g.ring, {})
    while steps:
        linear, inputs, slope = steps.pop()
        delta = g if slope is None else g * slope
        linear.accumulate(inputs, delta)
        if not steps and not wants_input_gradient:
            break
        g = linear.apply_transposed(delta)
        if linear.layer.skip is not None:
            g, d_features = g[: linear.layer.n_in], d_features + g[linear.layer.n_in :]
    return d_features + g if wants_input_gradient else Jet(g.ring, {})


def _matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left * right if len(right) == 1 else left @ right  # BLAS is slow at outer products.


def _inverse_root(x: np.ndarray) -> Derivatives:
    derivative = 1 / np.sqrt(x)
    for order in count():
        yield derivative
        derivative = (-0.5 - order) * derivative / x


def _add(dparams: dict[int, np.ndarray], offset: int, gradient: Jet) -> None:
    for k, part in gradient.only(dparams).parts.items():
        dparams[k][offset : offset + part.size] += part.ravel()
