"""Picks how a network runs, from its shape, the number type and the device. The choice changes only speed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from cupynn.fields.cuda.features import feature_count
from cupynn.fields.cuda.signature import BLOCK, RESERVED_SHARED_BYTES, Signature
from cupynn.fields.model import Network
from cupynn.runtime.kernel import ceil_div

Path = Literal["resident", "streamed", "layered"]
PATHS: tuple[Path, ...] = ("resident", "streamed", "layered")  # The fastest first.

RING_BYTES = 64 * 1024  # Of PassingWeights.
OTHER_REGISTERS = 32  # Addresses, scales and an activation's temporaries; the backward pass needs as many again.
MOST_REGISTERS = 255
REGISTER_FILE, MOST_WARPS = 65536, 16
WIDEST_FUSED = 16  # In blocks.
WIDEST_FUSED_IN_FULL = 4  # Products of 32 and 64 bits take many more instructions, which soon outgrow their cache.


@dataclass(frozen=True)
class FusedShape:
    """The constants of `fused.cu`, and what they cost. Widths are in blocks."""

    signature: Signature
    inputs: int
    hidden: int
    outputs: int
    depth: int
    row_tiles: int
    warps: int = 8
    gradient: Literal["none", "resident", "streamed"] = "none"
    keep: Literal["Nothing", "Signs", "AsInputs", "InShared", "InScratch"] = "Nothing"
    holds_weights: bool = True
    holds_sums: bool = False
    hands_over: bool = False
    group: int = 1  # Blocks of columns in a product: 4 on warpgroups.

    @property
    def slabs(self) -> int:
        return self.row_tiles * self.signature.parts

    @property
    def step_blocks(self) -> int:
        """A quarter of the ring, or half where that is needed to hold a group."""
        return self.ring_blocks // (4 if self.group == 1 and self.signature.scaled else 2)

    @property
    def ring_blocks(self) -> int:
        return RING_BYTES // self.signature.block_bytes

    @property
    def block_rows(self) -> int:
        return self.warps * self.row_tiles * BLOCK

    @property
    def weight_blocks(self) -> int:
        return self.hidden * (self.inputs + (self.depth - 1) * self.hidden + self.outputs)

    @property
    def registers(self) -> int:
        """An estimate."""
        fragment, block_of_sums = 2 * self.signature.operand_bytes, 2 * self.signature.real_bytes
        fragments = max(self.hidden, self.inputs) + (self.hidden - self.group + 1) * (not self.hands_over)
        layer = fragment * fragments + block_of_sums * self.group
        last_layer = fragment * self.hidden + block_of_sums * self.outputs
        sums = ceil_div(self.weight_blocks * block_of_sums, self.warps) * self.holds_sums
        return self.slabs * max(layer, last_layer) + sums + OTHER_REGISTERS

    @property
    def shared_bytes(self) -> int:
        kept = self.depth * self.hidden
        for_each_slab = kept * (self.keep == "InShared") + self.hidden * self.hands_over
        if self.gradient == "resident" and self.keep == "AsInputs":
            for_each_slab += self.inputs + kept + self.outputs
        elif self.gradient == "resident":
            for_each_slab = max(self.hidden, self.inputs) + max(self.hidden, self.outputs)
        weights = self.weight_blocks if self.holds_weights else self.ring_blocks
        blocks = weights + self.warps * self.slabs * for_each_slab
        signs = kept * self.row_tiles * 32 * self.warps * (self.keep == "Signs")
        biases, padding = self.signature.real_bytes * (kept + self.outputs) * BLOCK, 96
        return blocks * self.signature.block_bytes + signs + biases + padding

    @property
    def blocks_per_multiprocessor(self) -> int:
        registers = min(self.registers + OTHER_REGISTERS * self.signature.backward, MOST_REGISTERS)
        shared_bytes = self.signature.limits.shared_bytes + RESERVED_SHARED_BYTES
        by_shared = shared_bytes // (self.shared_bytes + RESERVED_SHARED_BYTES)
        return min(REGISTER_FILE // (32 * self.warps * registers), MOST_WARPS // self.warps, by_shared)

    def fits(self, least_warps: int) -> bool:
        if not self.holds_weights and self.group * self.inputs > self.step_blocks:
            return False
        return self.registers <= MOST_REGISTERS - 16 and self.blocks_per_multiprocessor * self.warps >= least_warps


def choose_path(signature: Signature, network: Network, fastest: Path = "resident") -> FusedShape | None:
    """The shape of the fused kernel, or None for the layered path. Paths ahead of `fastest` are not considered."""
    layers = network.layers
    hidden, outputs = ceil_div(layers[0].n_out, BLOCK), ceil_div(layers[-1].n_out, BLOCK)
    fuses_in_full = signature.parts == 1 and signature.limits.capability >= 80  # Turing multiplies those by shuffles.
    widest = WIDEST_FUSED if signature.scaled else WIDEST_FUSED_IN_FULL * fuses_in_full
    if fastest == "layered" or hidden > widest or len(layers) < 2 or any(layer.skip is not None for layer in layers):
        return None
    # With fewer than two products for each weight fragment, shared memory cannot feed 16-bit tensor cores.
    row_tiles = 2 if signature.scaled and signature.parts == 1 else 1
    bare = FusedShape(signature, feature_count(signature) // BLOCK, hidden, outputs, len(layers) - 1, row_tiles)
    shapes = list(_candidates(bare, network.activation.name == "ReLU" and signature.scaled, fastest))
    # Fewer than eight warps leave the tensor cores idle, but still beat a trip to memory for each layer.
    return next((shape for least_warps in (8, 4) for shape in shapes if shape.fits(least_warps)), None)


def _candidates(bare: FusedShape, signs: bool, fastest: Path) -> Iterator[FusedShape]:
    """The best first. Small blocks come before large ones: one multiplies while another waits."""
    if not bare.signature.backward:
        variants = [bare]
    elif not bare.signature.pass_.dparams:
        variants = [replace(bare, keep="Signs" if signs else "InShared"), replace(bare, keep="InScratch")]
    else:
        if fastest == "resident":
            yield from _resident_candidates(replace(bare, gradient="resident"))
        variants = [replace(bare, gradient="streamed", keep="Signs")] * signs
        variants.append(replace(bare, gradient="streamed", keep="AsInputs"))
    for variant in variants:
        for group in _groups(bare):
            for holds_weights, hands_over in (True, False), (False, False), (True, True), (False, True):
                for warps in (4, 8) if holds_weights else (8, 4):
                    yield replace(variant, holds_weights=holds_weights, hands_over=hands_over, warps=warps, group=group)


def _groups(bare: FusedShape) -> tuple[int, ...]:
    """A narrow network waits for memory if it is shallow, and for its activations over a larger number type."""
    wide_enough = bare.hidden % 4 == 0 and (bare.hidden >= 8 or (bare.signature.parts == 1 and bare.depth > 1))
    return (4, 1) if bare.signature.has_warpgroups and wide_enough and bare.inputs <= WIDEST_FUSED else (1,)


def _resident_candidates(bare: FusedShape) -> Iterator[FusedShape]:
    for shape in replace(bare, keep="AsInputs"), replace(bare, keep="InScratch"):
        for warps, group in product((4, 8), _groups(bare)):
            yield replace(shape, holds_sums=True, warps=warps, group=group)
    # Adding the sums to global memory on each trip pays only if a trip has many more rows than a layer has neurons.
    if bare.warps * bare.slabs > 4 * bare.hidden:
        yield replace(bare, keep="InScratch", hands_over=True)  # Unrolled, its code would outgrow the cache.
