"""Einstein's notation, as a chain of batched matrix products."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import Any, NamedTuple

from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.derived import diagonals
from cupynn.autodiff.linalg.products import matmul
from cupynn.autodiff.ops import conversion, reductions, shapes

Label = str | int  # A letter, or one of an ellipsis's axes, counted from its end.


class _Term(NamedTuple):
    array: Array
    labels: list[Label]

    def arranged(self, *groups: list[Label]) -> Array:
        """With one axis for each group of labels."""
        array = shapes.permute_dims(self.array, [self.labels.index(label) for group in groups for label in group])
        return array.reshape([math.prod(self.sizes(group)) for group in groups])

    def sizes(self, labels: list[Label]) -> list[int]:
        return [self.array.shape[self.labels.index(label)] for label in labels]

    def keeping(self, wanted: set[Label]) -> _Term:
        """Summed over its other labels."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        array = reductions.sum(self.array, axes, dtype=self.array.dtype) if axes else self.array
        return _Term(array, [label for label in self.labels if label in wanted])


def _labels(text: str, ndim: int | None, most_unnamed: int = 0) -> list[Label]:
    before, ellipsis, after = text.partition("...")
    if not all(letter.isalpha() for letter in before + after):
        raise ValueError(f"expected letters and at most one ellipsis as subscripts, got {text!r}")
    unnamed = most_unnamed if ndim is None else ndim - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ValueError(f"the subscripts {text!r} do not name the {ndim or 'unnamed'} axes of their array")
    return [*before, *range(-unnamed, 0), *after]


def _without_repeats(array: Array, labels: list[Label]) -> _Term:
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first, second = [axis for axis, each in enumerate(labels) if each == label][:2]
            if array.shape[first] != array.shape[second]:
                raise ValueError(f"the subscript {label!r} is repeated on axes of different sizes")
            array = diagonals.diagonal(array, 0, first, second)
            labels = [*[each for axis, each in enumerate(labels) if axis not in (first, second)], label]
    return _Term(array, labels)


def _broadcast(terms: list[_Term]) -> list[_Term]:
    sizes: dict[Label, int] = {}
    for array, labels in terms:
        for label, size in zip(labels, array.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                name = "the ellipsis" if isinstance(label, int) else f"the subscript {label!r}"
                raise ValueError(f"{name} stands for axes of sizes {sizes[label]} and {size}")
    return [_Term(shapes.broadcast_to(array, [sizes[label] for label in labels]), labels) for array, labels in terms]


def _product(left: _Term, right: _Term, wanted: set[Label]) -> _Term:
    left, right = left.keeping(wanted | {*right.labels}), right.keeping(wanted | {*left.labels})
    shared = [label for label in left.labels if label in right.labels]
    batch, summed = ([label for label in shared if (label in wanted) == kept] for kept in (True, False))
    rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
    first, second = left.arranged(batch, rows, summed), right.arranged(batch, summed, columns)
    product = matmul(first, second) if summed else first * second
    return _Term(product.reshape(left.sizes(batch + rows) + right.sizes(columns)), batch + rows + columns)


def einsum(subscripts: str, /, *operands: ArrayLike, optimize: Any = None) -> Array:
    """Multiplies arrays, and sums over the axes that their subscripts share, in Einstein's notation.

    Args:
        subscripts: A letter for each axis of each array, with commas between the arrays, as in "nij,nj->ni". After "->"
            come the result's axes, by default the letters that occur once, in alphabetical order. "..." is the rest.
        *operands: The arrays.
        optimize: It has no effect. The pair with the smallest product is always multiplied first.

    Returns:
        An array with the result's axes.

    Example:
        >>> cn.einsum("nij,nj->ni", cn.ones((100, 2, 3)), cn.ones((100, 3))).shape
        (100, 2)
    """
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(inputs.split(",")) != len(operands):
        raise ValueError(f"the subscripts {subscripts!r} are not for {len(operands)} array(s)")
    arrays = conversion.promote(operands)
    named = [_labels(text, array.ndim) for text, array in zip(inputs.split(","), arrays, strict=True)]
    counts = Counter(label for labels in named for label in labels)
    implied = "..." + "".join(sorted(label for label, count in counts.items() if isinstance(label, str) and count == 1))
    result = _labels(output if arrow else implied, None, sum(isinstance(label, int) for label in counts))
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise ValueError(f"the result's subscripts {output!r} must differ, and occur among the arrays'")
    terms = _broadcast(list(map(_without_repeats, arrays, named)))
    while len(terms) > 1:
        left, right, wanted = min(_pairs(terms, result), key=lambda pair: _product_size(*pair))
        terms = [*[term for term in terms if term is not left and term is not right], _product(left, right, wanted)]
    array, labels = terms[0].keeping(set(result))
    return shapes.permute_dims(array, [labels.index(label) for label in result])


def _pairs(terms: list[_Term], result: list[Label]) -> list[tuple[_Term, _Term, set[Label]]]:
    """Each with the labels that its product must keep."""
    return [
        (left, right, set(result).union(*[term.labels for term in terms if term is not left and term is not right]))
        for left, right in itertools.combinations(terms, 2)
    ]


def _product_size(left: _Term, right: _Term, wanted: set[Label]) -> int:
    sizes = dict(zip(left.labels + right.labels, left.array.shape + right.array.shape, strict=True))
    return math.prod([size for label, size in sizes.items() if label in wanted])
