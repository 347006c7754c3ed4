"""Picks how a network runs, from its shape, the number type and the device. The choice changes only speed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from cupynn.fields.cuda.features import BLOCK, feature_count
from cupynn.fields.cuda.signature import Signature
from cupynn.fields.model import Network
from cupynn.runtime.kernel import ceil_div

Path = Literal["resident", "streamed", "layered"]
PATHS: tuple[Path, ...] = ("resident", "streamed", "layered")  # The fastest first.

HALF_BLOCK_BYTES = 512
RING_BLOCKS = 128  # Of PassingWeights.
FRAGMENT_REGISTERS, SUM_REGISTERS = 4, 8  # For a lane's share of one block.
OTHER_REGISTERS = 32  # Addresses, scales and an activation's temporaries; the backward pass needs as many again.
MOST_REGISTERS = 255
REGISTER_FILE, MOST_WARPS = 65536, 16
RESERVED_SHARED_BYTES = 1024  # The driver takes this much for each block.
WIDEST_FUSED = 16  # In blocks.


@dataclass(frozen=True)
class FusedShape:
    """The constants of `fused.cu`, and what they cost. Widths are in blocks."""

    signature: Signature
    inputs: int
    hidden: int
    outputs: int
    depth: int
    warps: int = 8
    gradient: Literal["none", "resident", "streamed"] = "none"
    keep: Literal["Nothing", "Signs", "AsInputs", "InShared", "InScratch"] = "Nothing"
    holds_weights: bool = True
    holds_sums: bool = False
    hands_over: bool = False
    group: int = 1  # Blocks of columns in a product: 4 on warpgroups.

    @property
    def row_tiles(self) -> int:
        """With fewer than two products for each weight fragment, shared memory cannot feed the tensor cores."""
        return 2 if self.signature.parts == 1 else 1

    @property
    def slabs(self) -> int:
        return self.row_tiles * self.signature.parts

    @property
    def step_blocks(self) -> int:
        return 32 if self.group == 1 else 64

    @property
    def block_rows(self) -> int:
        return self.warps * self.row_tiles * BLOCK

    @property
    def weight_blocks(self) -> int:
        return self.hidden * (self.inputs + (self.depth - 1) * self.hidden + self.outputs)

    @property
    def registers(self) -> int:
        """An estimate."""
        fragments = max(self.hidden, self.inputs) + (self.hidden - self.group + 1) * (not self.hands_over)
        layer = FRAGMENT_REGISTERS * fragments + SUM_REGISTERS * self.group
        last_layer = FRAGMENT_REGISTERS * self.hidden + SUM_REGISTERS * self.outputs
        sums = ceil_div(self.weight_blocks * SUM_REGISTERS, self.warps) * self.holds_sums
        return self.slabs * max(layer, last_layer) + sums + OTHER_REGISTERS

    @property
    def shared_bytes(self) -> int:
        kept = self.depth * self.hidden
        for_each_slab = kept * (self.keep == "InShared") + self.hidden * self.hands_over
        if self.gradient == "resident" and self.keep == "AsInputs":
            for_each_slab += self.inputs + kept + self.outputs
        elif self.gradient == "resident":
            for_each_slab = max(self.hidden, self.inputs) + max(self.hidden, self.outputs)
        blocks = (self.weight_blocks if self.holds_weights else RING_BLOCKS) + self.warps * self.slabs * for_each_slab
        signs = kept * self.row_tiles * 32 * self.warps * (self.keep == "Signs")
        biases, padding = 4 * (kept + self.outputs) * BLOCK, 64
        return blocks * HALF_BLOCK_BYTES + signs + biases + padding

    @property
    def blocks_per_multiprocessor(self) -> int:
        registers = min(self.registers + OTHER_REGISTERS * self.signature.backward, MOST_REGISTERS)
        shared_bytes = self.signature.limits.shared_bytes + RESERVED_SHARED_BYTES
        by_shared = shared_bytes // (self.shared_bytes + RESERVED_SHARED_BYTES)
        return min(REGISTER_FILE // (32 * self.warps * registers), MOST_WARPS // self.warps, by_shared)

    def fits(self, least_warps: int) -> bool:
        return self.registers <= MOST_REGISTERS - 16 and self.blocks_per_multiprocessor * self.warps >= least_warps


def choose_path(signature: Signature, network: Network, fastest: Path = "resident") -> FusedShape | None:
    """The shape of the fused kernel, or None for the layered path. Paths ahead of `fastest` are not considered."""
    layers = network.layers
    hidden, outputs = ceil_div(layers[0].n_out, BLOCK), ceil_div(layers[-1].n_out, BLOCK)
    plain = len(layers) > 1 and hidden <= WIDEST_FUSED and all(layer.skip is None for layer in layers)
    if fastest == "layered" or not signature.scaled or not plain:
        return None
    bare = FusedShape(signature, feature_count(signature) // BLOCK, hidden, outputs, len(layers) - 1)
    shapes = list(_candidates(bare, network.activation.name == "ReLU", fastest))
    # Fewer than eight warps leave the tensor cores idle, but still beat a trip to memory for each layer.
    return next((shape for least_warps in (8, 4) for shape in shapes if shape.fits(least_warps)), None)


def _candidates(bare: FusedShape, relu: bool, fastest: Path) -> Iterator[FusedShape]:
    """The best first. Small blocks come before large ones: one multiplies while another waits."""
    if not bare.signature.backward:
        variants = [bare]
    elif not bare.signature.pass_.dparams:
        variants = [replace(bare, keep="Signs" if relu else "InShared"), replace(bare, keep="InScratch")]
    else:
        if fastest == "resident":
            yield from _resident_candidates(replace(bare, gradient="resident"))
        variants = [replace(bare, gradient="streamed", keep="Signs")] * relu
        variants.append(replace(bare, gradient="streamed", keep="AsInputs"))
    for variant in variants:
        for group in _groups(bare):
            for holds_weights, hands_over in (True, False), (False, False), (True, True), (False, True):
                for warps in (4, 8) if holds_weights else (8, 4):
                    yield replace(variant, holds_weights=holds_weights, hands_over=hands_over, warps=warps, group=group)


def _groups(bare: FusedShape) -> tuple[int, ...]:
    """Narrow networks over larger number types wait for their activations, not for the tensor cores."""
    wide_enough = bare.hidden % 4 == 0 and (bare.hidden >= 8 or bare.signature.parts == 1)
    return (4, 1) if bare.signature.has_warpgroups and wide_enough and bare.inputs <= WIDEST_FUSED else (1,)


def _resident_candidates(bare: FusedShape) -> Iterator[FusedShape]:
    for shape in replace(bare, keep="AsInputs"), replace(bare, keep="InScratch"):
        for warps, group in product((4, 8), _groups(bare)):
            yield replace(shape, holds_sums=True, warps=warps, group=group)
    # Adding the sums to global memory on each trip pays only if a trip has many more rows than a layer has neurons.
    if bare.warps * bare.slabs > 4 * bare.hidden:
        yield replace(bare, keep="InScratch", hands_over=True)  # Unrolled, its code would outgrow the cache.
