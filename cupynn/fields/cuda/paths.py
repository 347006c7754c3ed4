"""Picks how a network runs, from its shape, the number type and the device. The choice changes only speed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from cupynn.fields.cuda.features import BLOCK, feature_count
from cupynn.fields.cuda.signature import Signature
from cupynn.fields.model import Network
from cupynn.runtime.kernel import ceil_div

Path = Literal["resident", "streamed", "layered"]
PATHS: tuple[Path, ...] = ("resident", "streamed", "layered")  # The fastest first.

HALF_BLOCK_BYTES = 512
FRAGMENT_REGISTERS, SUM_REGISTERS = 4, 8  # For a lane's share of one block.
MOST_REGISTERS = 255
OTHER_REGISTERS = 32  # Addresses, scales and the activation's temporaries.
REGISTER_FILE = 65536
RESERVED_SHARED_BYTES = 1024  # The driver takes this much for each block.
WIDEST_FUSED = 8  # In blocks.


@dataclass(frozen=True)
class FusedShape:
    """The constants of `fused.cu`. Widths are in blocks."""

    inputs: int
    hidden: int
    outputs: int
    depth: int
    row_tiles: int
    warps: int
    blocks_per_multiprocessor: int
    shared_bytes: int
    keeps_in_registers: bool
    gradient: Literal["NoGradient", "ResidentGradient", "StreamedGradient"]

    @property
    def block_rows(self) -> int:
        return self.warps * self.row_tiles * BLOCK


def choose_path(signature: Signature, network: Network, fastest: Path = "resident") -> FusedShape | None:
    """The shape of the fused kernel, or None for the layered path. Paths ahead of `fastest` are not considered."""
    if fastest == "layered" or not signature.scaled or len(network.layers) < 2:
        return None
    if any(layer.skip is not None for layer in network.layers):
        return None
    sizes = _Sizes(signature, network)
    if sizes.hidden > WIDEST_FUSED or sizes.working_registers > MOST_REGISTERS - 16:
        return None
    if not signature.pass_.dparams:
        return sizes.without_stage("NoGradient")
    resident = sizes.resident() if fastest == "resident" else None
    return resident or sizes.without_stage("StreamedGradient")


class _Sizes:
    """Estimates of what the fused kernel needs."""

    def __init__(self, signature: Signature, network: Network) -> None:
        self.signature = signature
        self.inputs = feature_count(signature) // BLOCK
        self.hidden = ceil_div(network.layers[0].n_out, BLOCK)
        self.outputs = ceil_div(network.layers[-1].n_out, BLOCK)
        self.depth = len(network.layers) - 1
        # With fewer than two products for each weight fragment, shared memory cannot feed the tensor cores.
        self.row_tiles = 2 if signature.parts == 1 else 1
        self.slabs = self.row_tiles * signature.parts
        self.weight_blocks = self.hidden * (self.inputs + (self.depth - 1) * self.hidden + self.outputs)
        self.weight_bytes = (
            self.weight_blocks * HALF_BLOCK_BYTES + (self.depth * self.hidden + self.outputs) * BLOCK * 4
        )

        layer = FRAGMENT_REGISTERS * (self.hidden + max(self.hidden, self.inputs)) + SUM_REGISTERS
        last_layer = FRAGMENT_REGISTERS * self.hidden + SUM_REGISTERS * self.outputs
        self.working_registers = self.slabs * max(layer, last_layer) + OTHER_REGISTERS
        # The last hidden layer's values are counted among the working registers.
        self.kept_registers = self.slabs * FRAGMENT_REGISTERS * ((self.depth - 1) * self.hidden + self.inputs)

    def resident(self) -> FusedShape | None:
        """Two small blocks are best: one multiplies while the other waits at a barrier."""
        for warps, least_blocks in ((4, 2), (8, 1), (4, 1)):
            sums = ceil_div(self.weight_blocks * SUM_REGISTERS, warps)
            stage_blocks = warps * self.slabs * (max(self.hidden, self.outputs) + max(self.hidden, self.inputs))
            shared_bytes = self.weight_bytes + stage_blocks * HALF_BLOCK_BYTES + 4 * warps
            if self.working_registers + sums <= MOST_REGISTERS - 16 * (least_blocks - 1):
                shape = self._shape("ResidentGradient", warps, shared_bytes, self.working_registers + sums)
                if shape and shape.blocks_per_multiprocessor >= least_blocks:
                    return shape
        return None

    def without_stage(self, gradient: Literal["NoGradient", "StreamedGradient"]) -> FusedShape | None:
        return self._shape(gradient, 8, self.weight_bytes + 16, self.working_registers)

    def _shape(
        self,
        gradient: Literal["NoGradient", "ResidentGradient", "StreamedGradient"],
        warps: int,
        shared_bytes: int,
        registers: int,
    ) -> FusedShape | None:
        keeps = gradient != "StreamedGradient" and registers + self.kept_registers <= MOST_REGISTERS - 16
        if self.signature.backward:
            registers += self.kept_registers * keeps + OTHER_REGISTERS
        by_registers = REGISTER_FILE // (32 * warps * min(registers, MOST_REGISTERS))
        by_shared = (self.signature.limits.shared_bytes + RESERVED_SHARED_BYTES) // (
            shared_bytes + RESERVED_SHARED_BYTES
        )
        blocks = min(by_registers, by_shared, 16 // warps)
        widths = self.inputs, self.hidden, self.outputs, self.depth
        return FusedShape(*widths, self.row_tiles, warps, blocks, shared_bytes, keeps, gradient) if blocks else None
