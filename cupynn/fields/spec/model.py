"""A field with every default, offset and padding column worked out: what the back ends compute.

Offsets count from the start of the flat parameter vector.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from cupynn.fields.activations import ACTIVATIONS, ActivationKind
from cupynn.fields.calculus.jets import Derivatives
from cupynn.fields.encodings.base import Encoding
from cupynn.fields.spec.bounds import Bounds

Precision = Literal["float16", "bfloat16", "float32", "float64"]


@dataclass(frozen=True)
class Activation:
    name: str
    parameter: float = 1.0  # Such as Sine's omega.

    @property
    def kind(self) -> ActivationKind:
        return ACTIVATIONS[self.name]

    def derivatives(self, x: np.ndarray) -> Derivatives:
        return self.kind.twin(x, self.parameter)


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
    bounds: Bounds | None = None

    @property
    def dtype(self) -> str:
        """Of inputs, parameters and their gradients."""
        return "float64" if self.precision == "float64" else "float32"

    @cached_property
    def trainable(self) -> list[Encoding]:
        """The encodings that have parameters."""
        return [leaf for leaf in self.encoding.leaves() if leaf.tables]

    @cached_property
    def n_table_values(self) -> int:
        return sum(table.size for encoding in self.trainable for table in encoding.tables)

    @property
    def table_range(self) -> tuple[int, int]:
        """Where the tables begin and end. They lie together, between the matrices and the biases."""
        first, last = self.trainable[0].tables[0], self.trainable[-1].tables[-1]
        return first.offset, last.offset + last.size

    @cached_property
    def n_levels(self) -> int:
        """Of the encoding that has the most."""
        return max([len(encoding.tables) for encoding in self.trainable], default=0)
