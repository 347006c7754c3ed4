"""Encodings made of others. `spec/columns.py` lays out their configs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import Any, Literal

from cupynn.common import checks
from cupynn.common.checks import integer, one_of, power_of_two
from cupynn.common.config import setting
from cupynn.fields.calculus.chunk import Chunk
from cupynn.fields.calculus.jets import Jet, concatenate
from cupynn.fields.encodings.base import Constant, Encoded, Encoding, EncodingConfig, QuirkyConfig
from cupynn.runtime.source import Source


@dataclass(frozen=True)
class Combination(Encoding):
    children: tuple[Encoding, ...]

    @property
    def steepness(self) -> float:
        return max([0.0, *[child.steepness for child in self.children]])

    @property
    def is_product(self) -> bool:
        return any(child.is_product for child in self.children)

    def leaves(self) -> Iterator[Encoding]:
        for child in self.children:
            yield from child.leaves()

    def _template(self, source: Source, name: str, *arguments: int) -> str:
        children = [child.cuda_type(source) for child in self.children]
        return source.template("fields/encodings/composite.cuh", name, *arguments, *children)


@dataclass(frozen=True)
class Concatenation(Combination):
    @property
    def width(self) -> int:
        return sum(child.width for child in self.children)

    def twin(self, chunk: Chunk) -> Encoded:
        if not self.children:
            return Constant(0, 0.0).twin(chunk)
        features, pulls = zip(*(child.encode(chunk) for child in self.children), strict=True)

        def pull(g: Jet) -> None:
            for child, pull_child in zip(self.children, pulls, strict=True):
                pull_child(g[: child.width])
                g = g[child.width :]

        return concatenate(chunk.x.ring, features), pull

    def cuda_type(self, source: Source) -> str:
        return self._template(source, "Concatenation")


@dataclass(frozen=True)
class Reduction(Combination):
    """Combines children of equal width, column by column."""

    operation: Literal["Sum", "Product"]

    @property
    def width(self) -> int:
        return self.children[0].width

    @property
    def is_product(self) -> bool:
        return self.operation == "Product" or super().is_product

    def twin(self, chunk: Chunk) -> Encoded:
        features, pulls = zip(*(child.encode(chunk) for child in self.children), strict=True)
        is_sum = self.operation == "Sum"

        def pull(g: Jet) -> None:
            for index, pull_child in enumerate(pulls):
                pull_child(g if is_sum else reduce(mul, features[:index] + features[index + 1 :], g))

        return reduce(add if is_sum else mul, features), pull

    def cuda_type(self, source: Source) -> str:
        return self._template(source, "Reduction", self.operation == "Product")


def side_by_side(encoding: Encoding) -> tuple[Encoding, ...]:
    return encoding.children if isinstance(encoding, Concatenation) else (encoding,)


@dataclass(frozen=True, repr=False)
class Empty(QuirkyConfig):
    """An encoding that gives no features. In a `Composite`, it makes the field ignore some inputs.

    Args:
        formulas: "clean", or "tcnn" or "tcnn_jit" to match a checkpoint that tiny-cuda-nn trained without or with its
            JIT fusion.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> skip_first = cn.Composite([cn.Empty(n_dims_to_encode=1), cn.Identity()])
        >>> cn.Field(3, encoding=skip_first)([0.25, 0.5, 0.75]).numpy().tolist()
        [0.5, 0.75]
    """

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        return []

    def _padded(self, encodings: list[Encoding], columns: int) -> list[Encoding]:
        return [Constant(columns, float(self.formulas != "tcnn_jit"))]


@dataclass(frozen=True, repr=False)
class NRC(QuirkyConfig):
    """The encoding of neural radiance caching, for eight or more inputs. It has no parameters.

    It gives `TriangleWave` of the first three inputs, `OneBlob` of the next five, and the rest as they are.

    Args:
        n_frequencies: The octaves of the `TriangleWave`.
        n_bins: The bins of the `OneBlob`, a power of two.
        formulas: "clean", or "tcnn" or "tcnn_jit" to match a checkpoint that tiny-cuda-nn trained without or with its
            JIT fusion.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(14, encoding=cn.NRC()).n_output_dims == 3 * 12 + 5 * 4 + 6
        True
    """

    n_frequencies: int = setting(integer(0, checks.MAX_FREQUENCIES), 12)
    n_bins: int = setting(power_of_two(4096), 4)


def check_children(key: str, value: Any) -> tuple[EncodingConfig | Mapping[str, Any], ...]:
    if not (isinstance(value, list | tuple) and 1 <= len(value) <= checks.MAX_ENCODINGS):
        raise checks.refusal(key, f"a list of 1 to {checks.MAX_ENCODINGS} encodings", value)
    for child in value:
        if not isinstance(child, EncodingConfig | Mapping):
            raise checks.refusal(f"each of {key}", "an encoding such as cupynn.Identity(), or a dict", child)
    return tuple(value)


@dataclass(frozen=True, repr=False)
class Composite(EncodingConfig):
    """An encoding made of several others, each of which reads some of the inputs.

    Each nested encoding reads the next `n_dims_to_encode` inputs, and one may omit that count to get what the others
    leave. To share inputs, give them a `dims_to_encode_begin`; every one then needs its count.

    Args:
        nested: A list of encodings, or of tiny-cuda-nn's dicts for them.
        reduction: "Concatenation" puts their features side by side. "Sum" and "Product" combine encodings of equal
            width, column by column.
        n_dims_to_encode: Inside another `Composite`, how many inputs this one reads. None takes what the others leave.
        dims_to_encode_begin: Inside another `Composite`, the first input that this one reads. By default the next one.

    Example:
        A position and a direction:

        >>> encoding = cn.Composite([cn.Frequency(2, n_dims_to_encode=3), cn.SphericalHarmonics(2)])
        >>> cn.Field(6, encoding=encoding).n_output_dims
        16
    """

    nested: Sequence[EncodingConfig | Mapping[str, Any]] = setting(check_children, ())
    reduction: str = setting(one_of("Concatenation", "Sum", "Product"), "Concatenation")
