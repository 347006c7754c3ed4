"""A field with every default, offset and padding column worked out: what the back ends compute.

Offsets count from the start of the flat parameter vector. `begin` is the first input that an encoding reads.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

Precision = Literal["float16", "bfloat16", "float32", "float64"]


@dataclass(frozen=True)
class Level:
    scale: float  # A float32 value. The position in cells is fma(scale, x, 0.5).
    resolution: int  # The stride of dense addressing.
    size: int  # Entries. Every index is taken modulo this.
    offset: int  # Of the first entry's first feature.
    addressing: Literal["dense", "hashed", "first_entry"]


@dataclass(frozen=True)
class Grid:
    """`Cubic` weighs the vertices c - 1 … c + 2 of each axis with the uniform B-spline; c is the cell."""

    begin: int
    n_dims: int
    n_features: int
    levels: tuple[Level, ...]
    interpolation: Literal["Nearest", "Linear", "Smoothstep", "Cubic"]
    hash: Literal["Prime", "CoherentPrime", "ReversedPrime", "BaseConvert", "Rng"]
    stochastic: bool  # Changes only the parameter gradient over the reals, and only for Linear and Smoothstep.

    @property
    def width(self) -> int:
        return len(self.levels) * self.n_features


@dataclass(frozen=True)
class Identity:
    begin: int
    n_dims: int
    scale: float = 1.0
    offset: float = 0.0

    @property
    def width(self) -> int:
        return self.n_dims


@dataclass(frozen=True)
class Frequency:
    begin: int
    n_dims: int
    n_frequencies: int

    @property
    def width(self) -> int:
        return 2 * self.n_dims * self.n_frequencies


@dataclass(frozen=True)
class TriangleWave:
    begin: int
    n_dims: int
    n_frequencies: int

    @property
    def width(self) -> int:
        return self.n_dims * self.n_frequencies


@dataclass(frozen=True)
class OneBlob:
    """With `wrap` = g > 0, bin k's right edge is the left edge of bin k - k % g + (k + 1) % g, plus 1 in the last bin.

    That is what tiny-cuda-nn computes when it stores samples row by row. Zero gives the clean formula.
    """

    begin: int
    n_dims: int
    n_bins: int
    wrap: int

    @property
    def width(self) -> int:
        return self.n_dims * self.n_bins


@dataclass(frozen=True)
class SphericalHarmonics:
    begin: int
    degree: int

    @property
    def width(self) -> int:
        return self.degree**2


@dataclass(frozen=True)
class Constant:
    """Padding."""

    width: int
    value: float


@dataclass(frozen=True)
class Concatenation:
    children: tuple[Encoding, ...]

    @property
    def width(self) -> int:
        return sum(child.width for child in self.children)


@dataclass(frozen=True)
class Reduction:
    """Combines children of equal width, column by column."""

    operation: Literal["Sum", "Product"]
    children: tuple[Encoding, ...]

    @property
    def width(self) -> int:
        return self.children[0].width


PerInput = Identity | Frequency | TriangleWave | OneBlob  # Each column depends on one input.
Leaf = Grid | PerInput | SphericalHarmonics | Constant
Encoding = Leaf | Concatenation | Reduction


def side_by_side(encoding: Encoding) -> tuple[Encoding, ...]:
    return encoding.children if isinstance(encoding, Concatenation) else (encoding,)


def leaves(encoding: Encoding) -> Iterator[Leaf]:
    if isinstance(encoding, Concatenation | Reduction):
        for child in encoding.children:
            yield from leaves(child)
    else:
        yield encoding


@dataclass(frozen=True)
class Activation:
    """`name` is one of None, ReLU, LeakyReLU, Exponential, Sine, Sigmoid, SiLU, Squareplus, Softplus and Tanh."""

    name: str
    parameter: float = 1.0  # Sine's omega, Softplus's beta.


@dataclass(frozen=True)
class Layer:
    """z = W·a + S·features + bias, where `features` is the network's input.

    With a gain, row i of [W S] is first multiplied by gain[i] / its Euclidean norm.
    Only the first `n_out` rows of the stored matrices are used: the last layer stores more.
    """

    n_in: int
    n_out: int
    weights: int  # W, row-major with rows of n_in.
    bias: int | None = None  # n_out values.
    skip: int | None = None  # S, row-major with rows of the first layer's n_in.
    gain: int | None = None  # n_out values.


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]  # The hidden ones have equal widths.
    activation: Activation
    output_activation: Activation
    constant_columns: tuple[int, ...] = ()  # Of the features. Every derivative in their weights is zero.


@dataclass(frozen=True, eq=False)  # Caches look models up on every call, and identity is quick to hash.
class Model:
    """In front of a network, the encoding's width is a multiple of 16."""

    n_inputs: int
    n_outputs: int
    n_params: int
    encoding: Encoding
    network: Network | None
    precision: Precision
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # `build_model`'s arguments, as files hold them.

    @property
    def dtype(self) -> str:
        """Of inputs, parameters and their gradients."""
        return "float64" if self.precision == "float64" else "float32"
