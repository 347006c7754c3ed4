"""Everything about a pass that is fixed when its kernels are compiled."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from cupynn.fields.cuda import half_range
from cupynn.fields.request import Request
from cupynn.fields.spec.model import Model
from cupynn.runtime.device import Limits

BLOCK = 16  # Kernels cut matrices into blocks of this side.
RESERVED_SHARED_BYTES = 1024  # The driver takes this much for each block.
BLOCKS_TO_FILL = 8  # On each multiprocessor.
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

# Each order multiplies values by an activation's curvature once more, which soon outgrows one scale for a row.
HIGHEST_HALF_ORDER = 2
TABLE_GAIN = 16  # Fresh tables give features of about 3e-5, and float16 loses digits below 6e-5.


@dataclass(frozen=True)
class Variant:
    """`x_paired` and `g_paired` list the parts that load two columns at a time."""

    request: Request
    limits: Limits
    x_paired: tuple[int, ...] = ()
    g_paired: tuple[int, ...] = ()  # With a loss, of its target and pdf.

    @cached_property
    def model(self) -> Model:
        return self.request.model

    @cached_property
    def parts(self) -> int:
        return self.request.algebra.size

    @cached_property
    def backward(self) -> bool:
        return self.request.is_backward

    @cached_property
    def has_real_weights(self) -> bool:
        """Whether the parameters are real, and at most the top part of their gradient is wanted."""
        return self.request.params == (0,) and self.request.dparams in ((), (self.parts - 1,))

    @cached_property
    def why_wider(self) -> str | None:
        """Why 16 bits will not do for this pass, if the model asks for them."""
        precision, order = self.model.precision, self.request.algebra.order
        if precision == self.model.dtype:
            return None
        if order > HIGHEST_HALF_ORDER:
            return "16 bits hold derivatives only up to the third"
        if not self.has_real_weights:
            return "it differentiates a parameter gradient, or along the parameters"
        if precision == "float16":
            return half_range.beyond_float16(self.model, order)
        return None if self.limits.capability >= 80 else "this card has no bfloat16 products"

    @cached_property
    def operand(self) -> str:
        """The type of the matrix operands: the model's precision, or float32 where 16 bits will not do."""
        return self.model.dtype if self.why_wider else self.model.precision

    @cached_property
    def small_row_size(self) -> float:
        """A row of features smaller than this gets a scale for its values too. bfloat16 has the range without."""
        return half_range.small_row_size(self.model) if self.operand == "float16" else 0.0

    @cached_property
    def has_bias(self) -> bool:
        return self.model.network is not None and self.model.network.layers[0].bias is not None

    @cached_property
    def scales_biases(self) -> bool:
        return self.has_bias and self.small_row_size > 0

    @cached_property
    def coordinates(self) -> list[tuple[int, int, float, float]]:
        """Those that the network reads as a high and a low part."""
        return half_range.coordinates(self.model) if self.scaled else []

    @cached_property
    def feature(self) -> str:
        """The type in which an encoding leaves its values for the network."""
        is_tiny = self.small_row_size and self.model.encoding.is_product
        return self.model.dtype if is_tiny else self.operand

    @cached_property
    def feature_gain(self) -> int:
        """What those values are multiplied by."""
        is_small = self.small_row_size and self.feature == "float16" and half_range.is_all_tables(self.model)
        return TABLE_GAIN if is_small else 1

    @cached_property
    def operand_bytes(self) -> int:
        return ITEM_BYTES[self.operand]

    @cached_property
    def block_bytes(self) -> int:
        return BLOCK * BLOCK * self.operand_bytes

    @cached_property
    def scaled(self) -> bool:
        return self.operand_bytes == 2

    @cached_property
    def parts_apart(self) -> bool:
        """Whether a weight gradient sums each part at a scale of its own, and the last layer's has its own deltas."""
        return self.scaled and self.parts > 1

    @cached_property
    def has_warpgroups(self) -> bool:
        """We use those products only on 16 bits."""
        return self.scaled and self.limits.warpgroups

    @cached_property
    def has_room(self) -> bool:
        """Whether shared memory can hold several large stages of a pipeline."""
        return self.limits.shared_bytes > 2**17

    @cached_property
    def real_bytes(self) -> int:
        return ITEM_BYTES[self.model.dtype]

    @cached_property
    def output(self) -> str:
        return self.request.output_dtype or self.model.dtype


def mask(parts: Iterable[int]) -> int:
    return sum(1 << part for part in set(parts))
