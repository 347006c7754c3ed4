"""Picks how a network runs, from its shape, the number type and the device. The choice changes only speed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from cupynn.fields.cuda.features import feature_count
from cupynn.fields.cuda.variant import BLOCK, RESERVED_SHARED_BYTES, Variant
from cupynn.fields.spec.model import Network
from cupynn.runtime.kernel import ceil_div, round_up

Path = Literal["resident", "streamed", "layered"]
Keep = Literal["Nothing", "Signs", "Slopes", "AsInputs", "InShared", "InScratch"]  # As in fused/kept.cuh.
PATHS: tuple[Path, ...] = ("resident", "streamed", "layered")  # The fastest first.

RING_BYTES = 64 * 1024  # Of PassingWeights.
OTHER_REGISTERS = 32  # Addresses, scales and an activation's temporaries; the backward pass needs as many again.
SPARE_REGISTERS = 8  # Of those, in a forward pass whose weights go to warpgroup products, not to registers.
MOST_REGISTERS = 255
REGISTER_FILE, MOST_WARPS = 65536, 16
MOST_STAGING_WARPS = 24  # On warpgroups, where a warp waits both for its tables and for each product.
FEW_SPILLED = 32  # Registers. They cost less than writing every layer to memory.
WIDEST_FUSED = {2: 16, 4: 12, 8: 8}  # In blocks, by the bytes of an operand. Warpgroups can take twice as many.

# Products of 32 and 64 bits take many more instructions, which soon outgrow their cache. In blocks:
WIDEST_UNROLLED_IN_FULL, MOST_UNROLLED_IN_FULL = 4, 64
MOST_INPUTS_HELD_IN_FULL = 8


@dataclass(frozen=True)
class FusedShape:
    """The constants of `fused/network.cu`, and what they cost. Widths are in blocks."""

    variant: Variant
    inputs: int
    hidden: int
    outputs: int
    depth: int
    row_tiles: int
    warps: int = 8
    gradient: Literal["none", "resident", "streamed"] = "none"
    keep: Keep = "Nothing"
    holds_weights: bool = True
    holds_sums: bool = False
    sums_on_warpgroups: bool = False
    buffers_results: bool = False
    walks_inputs: bool = False
    stages_inputs: bool = False
    group: int = 1  # Blocks of columns in a product: 4 on warpgroups.

    @property
    def slabs(self) -> int:
        return self.row_tiles * self.variant.parts

    @property
    def step_blocks(self) -> int:
        """A quarter of the ring, or half where that is needed to hold a group."""
        return self.ring_blocks // (4 if self.group == 1 and self.variant.scaled else 2)

    @property
    def ring_blocks(self) -> int:
        """The usual ring would fill all of Turing's shared memory, so there it is half the size."""
        is_tight = self.variant.scaled and self.group == 1 and self.variant.limits.shared_bytes <= RING_BYTES
        return RING_BYTES // (1 + is_tight) // self.variant.block_bytes

    @property
    def has_teams(self) -> bool:
        """Whether its warpgroups go through the batch on their own. A backward pass is faster in small blocks."""
        return self.holds_weights and not self.variant.backward

    @property
    def team_warps(self) -> int:
        return 4 if self.has_teams else self.warps

    @property
    def most_warps(self) -> int:
        """On a multiprocessor. With more warps, inputs that are wider than a layer would spill."""
        waits_more = self.stages_inputs and self.group > 1 and self.inputs <= self.hidden
        return MOST_STAGING_WARPS if waits_more else MOST_WARPS

    @property
    def block_rows(self) -> int:
        return self.warps * self.row_tiles * BLOCK

    @property
    def weight_blocks(self) -> int:
        return self.hidden * (self.inputs + (self.depth - 1) * self.hidden + self.outputs)

    @property
    def registers(self) -> int:
        """An estimate."""
        fragment, block_of_sums = 2 * self.variant.operand_bytes, 2 * self.variant.real_bytes
        operands = self.hidden if self.walks_inputs else max(self.hidden, self.inputs)
        results = (self.hidden - self.group + 1) * (not self.buffers_results)
        layer = fragment * (operands + results) + block_of_sums * self.group
        first_layer = (fragment + block_of_sums * (1 + self.hidden)) * self.walks_inputs
        last_layer = fragment * self.hidden + block_of_sums * self.outputs
        sums = ceil_div(self.weight_blocks * block_of_sums, self.warps) * self.holds_sums
        return self.slabs * max(first_layer, layer, last_layer) + sums + OTHER_REGISTERS

    @property
    def shared_bytes(self) -> int:
        kept = self.depth * self.hidden
        for_each_slab = kept * (self.keep in ("InShared", "Slopes")) + self.hidden * self.buffers_results
        if self.gradient == "resident" and self.keep != "InScratch":
            for_each_slab += self.inputs + kept + self.outputs
        elif self.gradient == "resident":
            for_each_slab = max(self.hidden, self.inputs) + max(self.hidden, self.outputs)
        weights = self.weight_blocks if self.holds_weights else self.ring_blocks
        weights += self.hidden * ceil_div(len(self.variant.coordinates), BLOCK // 2)
        blocks = weights + self.warps * self.slabs * for_each_slab
        signs = kept * self.row_tiles * 32 * self.warps * (self.keep == "Signs")
        biases, padding = self.variant.real_bytes * (kept + self.outputs) * BLOCK, 128
        scales = 4 * self.warps * self.variant.parts * self.variant.parts_apart
        if self.gradient == "resident" and self.variant.scales_biases:
            scales *= 2
        if self.gradient == "resident" and self.variant.has_bias:
            scales += self.variant.operand_bytes * (self.block_rows + 4 * BLOCK)
        staged_rows = self.warps * (self.row_tiles * BLOCK + 8) * self.stages_inputs
        staged = staged_rows * self.inputs * BLOCK * self.variant.operand_bytes
        return blocks * self.variant.block_bytes + staged + signs + biases + scales + padding

    @property
    def blocks_per_multiprocessor(self) -> int:
        beyond_estimate = OTHER_REGISTERS if self.variant.backward else -SPARE_REGISTERS * (self.group > 1)
        registers = min(self.registers + beyond_estimate, MOST_REGISTERS)
        shared_bytes = self.variant.limits.shared_bytes + RESERVED_SHARED_BYTES
        by_shared = shared_bytes // (self.shared_bytes + RESERVED_SHARED_BYTES)
        return min(REGISTER_FILE // (32 * self.warps * registers), self.most_warps // self.warps, by_shared)

    def fits(self, least_warps: int) -> bool:
        may_spill = self.holds_sums and self.slabs == 1 and self.group > 1
        most_registers = MOST_REGISTERS - 16 + FEW_SPILLED * may_spill
        return self.registers <= most_registers and self.blocks_per_multiprocessor * self.warps >= least_warps


def choose_path(variant: Variant, network: Network, fastest: Path = "resident") -> FusedShape | None:
    """The shape of the fused kernel, or None for the layered path. Paths ahead of `fastest` are not considered."""
    bare = None if fastest == "layered" else _bare_shape(variant, network)
    if bare is None:
        return None
    shortcut = _shortcut(variant, network)
    resident = list(_resident_candidates(bare, shortcut)) if variant.request.dparams and fastest == "resident" else []
    for front in _ways_to_hold_rows(bare):
        shapes = [*resident, *_other_candidates(front, shortcut)]
        # Fewer than eight warps leave the tensor cores idle, but still beat a trip to memory for each layer.
        if found := next((shape for least_warps in (8, 4) for shape in shapes if shape.fits(least_warps)), None):
            return in_largest_blocks(_with_more_teams(found))
    return None


def _with_more_teams(shape: FusedShape) -> FusedShape:
    """Warpgroups read their weights once for each tile anyway, and two leave the tensor cores idle half of the time."""
    if not shape.has_teams or shape.group == 1 or in_largest_blocks(shape).warps > 8:
        return shape
    lighter = replace(shape, row_tiles=1)
    return lighter if in_largest_blocks(lighter).warps > 8 else shape


def in_largest_blocks(shape: FusedShape) -> FusedShape:
    """Every block loads all the weights, which is much of a short pass. Teams lose nothing by sharing one block."""
    # The weights that mma.sync loads ahead take registers beyond the estimate, so there it adds no warps in all.
    most_warps = shape.most_warps if shape.group > 1 else shape.warps * max(shape.blocks_per_multiprocessor, 1)
    larger = [replace(shape, warps=warps) for warps in range(most_warps, 0, -4) if shape.has_teams]
    return next((each for each in larger if each.blocks_per_multiprocessor), shape)


def _shortcut(variant: Variant, network: Network) -> Keep | None:
    """What the backward pass can use in place of an activation's input, to save memory or work."""
    if not variant.scaled:
        return None
    if network.activation.name == "ReLU":
        return "Signs"
    return "Slopes" if variant.parts <= 2 else None


def why_layered(variant: Variant, network: Network) -> str:
    return _never_fused(variant, network) or "its layers are too wide for this pass to keep on the chip"


def _never_fused(variant: Variant, network: Network) -> str | None:
    if len(network.layers) < 2:
        return "it has no hidden layer"
    if any(layer.skip is not None for layer in network.layers):
        return "it has skips"
    if not variant.scaled and variant.limits.capability < 80:
        return "this card's tensor cores take only float16"
    if not variant.scaled and variant.parts > 1:
        return _why_parts_are_layered(variant)
    return None


def _why_parts_are_layered(variant: Variant) -> str:
    """For a pass in full precision, over more than the reals, that the narrow kernel does not take."""
    if variant.operand != "float64":
        return "the fused kernel takes no higher derivatives in float32"
    if not variant.has_real_weights:
        return "it differentiates a parameter gradient, or along the parameters"
    return "float64 leaves no room on the chip for so many derivatives of a network this large"


def _bare_shape(variant: Variant, network: Network) -> FusedShape | None:
    layers, is_real = network.layers, variant.parts == 1
    if _never_fused(variant, network):
        return None
    hidden, outputs = ceil_div(layers[0].n_out, BLOCK), ceil_div(layers[-1].n_out, BLOCK)
    widest = WIDEST_FUSED[variant.operand_bytes]
    if hidden > widest:
        if hidden > 2 * widest or not (variant.has_warpgroups and is_real):
            return None
        hidden = round_up(hidden, 4)
    # With fewer than two products for each weight fragment, shared memory cannot feed 16-bit tensor cores.
    row_tiles = 2 if variant.scaled and is_real else 1
    return FusedShape(variant, feature_count(variant) // BLOCK, hidden, outputs, len(layers) - 1, row_tiles)


def _ways_to_hold_rows(bare: FusedShape) -> list[FusedShape]:
    """The best first. One tile a warp halves the registers, and walking the inputs keeps those out of them."""
    whole = [replace(bare, row_tiles=tiles) for tiles in range(bare.row_tiles, 0, -1)]
    walking = [replace(bare, walks_inputs=True)] * (bare.inputs > bare.hidden)
    return whole + walking if bare.variant.scaled or bare.inputs <= MOST_INPUTS_HELD_IN_FULL else walking + whole


def _other_candidates(bare: FusedShape, shortcut: Keep | None) -> Iterator[FusedShape]:
    """The best first. Small blocks come before large ones: one multiplies while another waits."""
    if not bare.variant.backward:
        variants = [bare]
    elif not bare.variant.request.dparams:
        variants = [replace(bare, keep=shortcut or "InShared"), replace(bare, keep="InScratch")]
    else:
        variants = [replace(bare, gradient="streamed", keep="Signs")] * (shortcut == "Signs")
        variants.append(replace(bare, gradient="streamed", keep="AsInputs"))
    unrolls = bare.variant.scaled or bare.hidden <= WIDEST_UNROLLED_IN_FULL
    bufferings = (False, True) if unrolls else (True,)
    for variant, group, buffers_results, holds_weights in product(variants, _groups(bare), bufferings, (True, False)):
        for warps in (4, 8) if holds_weights else (8, 4):
            yield replace(
                variant, holds_weights=holds_weights, buffers_results=buffers_results, warps=warps, group=group
            )


def _groups(bare: FusedShape) -> tuple[int, ...]:
    """A narrow network waits for memory if it is shallow, and for its activations over a larger number type.

    But where warpgroups sum the weight gradient, any other kind of product would queue behind theirs.
    """
    if bare.hidden > WIDEST_FUSED[2]:
        return (4,)
    if bare.sums_on_warpgroups:
        return (4, 1)
    wide_enough = bare.hidden % 4 == 0 and (bare.hidden >= 8 or (bare.variant.parts == 1 and bare.depth > 1))
    return (4, 1) if bare.variant.has_warpgroups and wide_enough else (1,)


def _resident_candidates(bare: FusedShape, shortcut: Keep | None) -> Iterator[FusedShape]:
    scaled, on_warpgroups = bare.variant.scaled, bare.variant.has_warpgroups and bare.hidden % 4 == 0
    bare = replace(bare, gradient="resident", keep="InScratch", sums_on_warpgroups=on_warpgroups)
    if scaled or (bare.weight_blocks <= MOST_UNROLLED_IN_FULL and bare.hidden <= WIDEST_UNROLLED_IN_FULL):
        for shape in *[replace(bare, keep="Slopes")] * (shortcut == "Slopes"), replace(bare, keep="AsInputs"), bare:
            # Evaluating an activation again over several parts needs the registers that products in flight would pin.
            if bare.variant.parts > 1 and shortcut != "Signs" and shape.keep != "Slopes":
                shape = replace(shape, sums_on_warpgroups=False)
            for group, row_tiles, warps in product(_groups(shape), range(bare.row_tiles, 0, -1), (4, 8)):
                yield replace(shape, holds_sums=True, row_tiles=row_tiles, warps=warps, group=group)
    # Adding the sums to global memory in each iteration pays only if that is long enough: if it has many more rows
    # than a layer has neurons, or slow products.
    if bare.warps * bare.slabs >= 4 * bare.hidden or not scaled:
        for group in _groups(bare):
            yield replace(bare, buffers_results=True, group=group)  # Unrolled, its code would outgrow the cache.
