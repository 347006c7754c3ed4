"""The generated lines that several kernels of a field share."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from cupynn.fields.cuda import half_range
from cupynn.fields.cuda.variant import Variant, mask
from cupynn.fields.spec.model import Activation, Layer
from cupynn.runtime.kernel import Kernel, c_type
from cupynn.runtime.source import Source, known

_LOSSES = {"L2", "RelativeL2", "RelativeL2Luminance", "L1", "RelativeL1", "MAPE", "SMAPE", "CrossEntropy", "Variance"}

_kernel = cache(Kernel)  # Fields that specialise a kernel alike share it.


class FieldSource(Source):
    """The text of `generated.cuh`. It starts with the number type, which every field kernel needs."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self.variant = variant
        self.alias(Real=c_type(variant.model.dtype), Operand=c_type(variant.operand))
        self.alias(Feature=c_type(variant.feature))
        self.define(FEATURE_GAIN=variant.feature_gain, HAS_COUNT=variant.request.has_count)
        self.define(ROUNDS_FEATURES=variant.scaled and bool(variant.model.network))
        self.define(SOUNDS_ALARM=bool(variant.request.loss and variant.model.network))
        self.define(SLOPES=variant.request.algebra.slopes, DUALS=variant.request.algebra.duals)

    def kernel(self, file: str, entry: str, threads: int, shared_bytes: int = 0, warpgroups: bool = False) -> Kernel:
        return _kernel(f"fields/{file}", entry, "\n".join(self.lines), threads, shared_bytes, warpgroups, "field")

    def layers(self, name: str, layers: Iterable[Layer]) -> None:
        self.include("fields/mlp/layer_shape.cuh")
        rows = [(each.n_in, each.n_out, each.weights, each.bias, each.skip, each.gain) for each in layers]
        self.table("Layer", name, [[-1 if value is None else value for value in row] for row in rows])

    def activation(self, alias: str, activation: Activation) -> None:
        self.include("fields/activations.cuh")
        argument = f"<{self.number(activation.parameter)}>" if activation.kind.parameter else ""
        self.alias(**{alias: f"activations::{activation.kind.name}{argument}"})

    def scales(self, activation: Activation) -> None:
        """What mlp/scales.cuh needs. `activation` is the hidden layers', or any one if the kernel applies none."""
        variant = self.variant
        self.activation("Activation", activation)
        growth = half_range.growth_bits(variant.model, variant.request.algebra.order) * variant.scaled
        self.define(GROWTH_BITS=growth, SMALL_ROW_SIZE=variant.small_row_size, HAS_BIAS=variant.has_bias)

    def domain(self) -> None:
        """Declares the `Domain` of fields/domain.cuh."""
        self.include("fields/domain.cuh")
        if (bounds := self.variant.model.bounds) is None:
            self.alias(Domain="UnitCube")
            return
        self.table("BoxSide", "BOX_SIDES", zip(bounds.origins, bounds.factors, strict=True))
        settings = self.settings("static DEVICE BoxSide side(int input) { return BOX_SIDES[input]; }")
        self.alias(Domain=f"BoundingBox<{settings}>")

    def coordinates(self) -> None:
        """What mlp/coordinates.cuh needs. C++ has no empty arrays."""
        self.include("fields/mlp/layer_shape.cuh")
        self.domain()
        self.define(N_COORDINATES=len(self.variant.coordinates))
        self.table("Coordinate", "COORDINATES", self.variant.coordinates or [(0, 0, 0.0, 0.0)])

    def outputs(self) -> None:
        """What fields/cotangents.cuh and the writing of y need."""
        variant = self.variant
        self.include("fields/losses.cuh")
        loss = f"losses::{known(variant.request.loss, _LOSSES)}" if variant.request.loss else "void"
        self.alias(Output=c_type(variant.output), Loss=loss)
        self.define(N_OUTPUTS=variant.model.n_outputs, WANTED_Y=mask(variant.request.y))
        self.define(G_PARTS=mask(variant.request.g), G_PAIRED=mask(variant.g_paired), HAS_PDF=variant.request.has_pdf)
