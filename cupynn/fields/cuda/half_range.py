"""What a model's values and derivatives need, to stay within reach of 16 bits.

A row's scales are chosen once, from its steepest feature. Values that end up far below that underflow: because the
weights ignore the steep features, or because each layer flattens what it gets. Each order squares the distance.
"""

from __future__ import annotations

from math import log2

from cupynn.fields.encodings.base import Constant, Encoding
from cupynn.fields.encodings.composite import side_by_side
from cupynn.fields.encodings.per_input import IdentityBasis, PerInput
from cupynn.fields.spec import model

BITS = 22  # Below its scale, a value still has about two digits.
FLATTENING_BITS = 14  # Depth shrinks every delta, so the first layers' gradients need all of float16's digits.
MOST_GROWTH_BITS = 3
MOST_COORDINATES = 16  # More unencoded inputs than this are another network's features, which are 16 bits anyway.
MOST_SCALED_INPUTS = 128  # Choosing a row's scale reads its inputs once more.


def beyond_float16(field: model.Model, order: int) -> str | None:
    """Why a number type of that order needs more range, or None. The reals' backward pass has slopes too."""
    if field.network is None:
        return None
    if (bits := _flattening(field.network)) > FLATTENING_BITS:
        return f"its depth shrinks gradients by about 2^{bits:.0f}, and float16 allows 2^{FLATTENING_BITS}"
    if (bits := _distance(field, field.network, order)) > BITS:
        return f"a derivative may be 2^{bits:.0f} below that of the steepest feature, and float16 allows 2^{BITS}"
    return None


def growth_bits(field: model.Model, order: int) -> int:
    """Range that a model does not need below its scales is better spent above them, since training steepens it."""
    if field.network is None or not order:
        return 0
    spare = min(BITS - _distance(field, field.network, order), 2 * (FLATTENING_BITS - _flattening(field.network)))
    return max(0, min(MOST_GROWTH_BITS, int(spare) // (3 * order)))


def small_row_size(field: model.Model) -> float:
    """A row of features smaller than this is scaled up to it. Zero if the network's values cannot all be small.

    Fresh tables hold 1e-4, where float16 is running out of digits, and each layer then shrinks that further.
    """
    network, leaves = field.network, list(field.encoding.leaves())
    if network is None or not network.activation.kind.through_zero or abs(network.activation.parameter) > 1:
        return 0.0
    if not is_all_tables(field) and leaves != [IdentityBasis(0, min(field.n_inputs, MOST_SCALED_INPUTS))]:
        return 0.0
    return 4.0 if _flattening(network) > 6 else 0.25  # The lower one leaves more room for a network that amplifies.


def is_all_tables(field: model.Model) -> bool:
    """Whether every feature comes from tables, but for padding with zeros."""
    return all(leaf.tables or leaf == Constant(leaf.width, 0.0) for leaf in field.encoding.leaves())


def coordinates(field: model.Model) -> list[tuple[int, int, float, float]]:
    """The inputs that reach the network unencoded: each one's index, column, scale and offset."""
    found, column = [], 0
    for child in side_by_side(field.encoding):
        if isinstance(child, IdentityBasis):
            found += [(child.begin + axis, column + axis, child.scale, child.offset) for axis in range(child.n_dims)]
        column += child.width
    return found if len(found) <= MOST_COORDINATES else []


def _flattening(network: model.Network) -> float:
    return (len(network.layers) - 1) * network.activation.kind.bits_per_layer(network.activation.parameter)


def _distance(field: model.Model, network: model.Network, order: int) -> float:
    steepest = max([1.0, *[_steepness(field, leaf) for leaf in field.encoding.leaves()]])
    curvature = network.activation.kind.curvature(network.activation.parameter)
    return order * log2(steepest) + max(order, 1) * _flattening(network) + (order > 1) * log2(max(curvature, 1))


def _steepness(field: model.Model, leaf: Encoding) -> float:
    """In the unit cube. A row's scales take up the map to it."""
    if field.bounds and isinstance(leaf, PerInput) and leaf.reads_given_x:
        return leaf.steepness / min(field.bounds.factors[leaf.begin : leaf.begin + leaf.n_dims])
    return leaf.steepness
