"""The classes that describe a field. Their keys and defaults are tiny-cuda-nn's, and they check their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cupynn.common import checks
from cupynn.common.checks import MAX_COLUMNS, boolean, integer, one_of, optional, positive, power_of_two, real
from cupynn.common.config import Config, setting

ACTIVATIONS = (
    "None", "ReLU", "LeakyReLU", "Exponential", "Sine", "Sigmoid", "SiLU", "Squareplus", "Softplus", "Tanh",
)  # fmt: skip
check_formulas = one_of("clean", "tcnn", "tcnn_jit")


@dataclass(frozen=True, repr=False, kw_only=True)
class EncodingConfig(Config):
    """The two keys say which inputs an encoding reads inside a `Composite`."""

    n_dims_to_encode: int | None = setting(optional(integer(0, MAX_COLUMNS)), None)
    dims_to_encode_begin: int | None = setting(optional(integer(0, MAX_COLUMNS)), None)


@dataclass(frozen=True, repr=False, kw_only=True)
class QuirkyConfig(EncodingConfig):
    """An encoding whose values in tiny-cuda-nn depart from its formula, in one way with JIT fusion and one without."""

    formulas: str = setting(check_formulas, "clean", extension=True)


@dataclass(frozen=True, repr=False, kw_only=True)
class GridConfig(EncodingConfig):
    n_levels: int = setting(integer(1, checks.MAX_LEVELS), 16)
    n_features_per_level: int = setting(power_of_two(8), 2)
    base_resolution: int = setting(integer(1, 2**24), 16)
    per_level_scale: float | None = setting(positive, 2.0)
    max_resolution: int | None = setting(optional(integer(1, 2**31)), None, extension=True)
    interpolation: str = setting(one_of("Nearest", "Linear", "Smoothstep", "Cubic"), "Linear")
    stochastic_interpolation: bool = setting(boolean, False)
    include_input: bool = setting(boolean, False, extension=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_resolution is None:
            return
        name = type(self).__name__
        if self.per_level_scale != type(self).per_level_scale:
            raise ValueError(f"{name} takes per_level_scale or max_resolution, not both")
        if self.max_resolution < self.base_resolution:
            allowed = f"at least its base_resolution, {self.base_resolution}"
            raise checks.refusal(f"{name}'s max_resolution", allowed, self.max_resolution)


@dataclass(frozen=True, repr=False, kw_only=True)
class HashGrid(GridConfig):
    """Trainable features on grids of rising resolution. Levels too large for the table are hashed into it.

    `max_resolution` sets `per_level_scale` so that the last level has that resolution. `include_input` appends the
    coordinates to the features. `interpolation` is Nearest, Linear, Smoothstep or Cubic.
    """

    log2_hashmap_size: int = setting(integer(0, 31), 19)
    hash: str = setting(one_of("Prime", "CoherentPrime", "ReversedPrime", "BaseConvert", "Rng"), "CoherentPrime")


@dataclass(frozen=True, repr=False, kw_only=True)
class DenseGrid(GridConfig):
    """Like `HashGrid`, with an entry for every vertex. By default the last level has resolution 256."""

    per_level_scale: float | None = setting(optional(positive), None)


@dataclass(frozen=True, repr=False, kw_only=True)
class TiledGrid(GridConfig):
    """Like `HashGrid`, but finer levels wrap around a table the size of the coarsest."""


@dataclass(frozen=True, repr=False)
class Frequency(EncodingConfig):
    """sin(2^k πx) and cos(2^k πx) of each input, for k below `n_frequencies`."""

    n_frequencies: int = setting(integer(0, checks.MAX_FREQUENCIES), 12)


@dataclass(frozen=True, repr=False)
class TriangleWave(EncodingConfig):
    """Triangle waves of each input, an octave apart."""

    n_frequencies: int = setting(integer(0, checks.MAX_FREQUENCIES), 12)


@dataclass(frozen=True, repr=False)
class OneBlob(QuirkyConfig):
    """A smooth one-hot code of each input, which wraps around the unit interval."""

    n_bins: int = setting(power_of_two(4096), 16)


@dataclass(frozen=True, repr=False)
class SphericalHarmonics(QuirkyConfig):
    """The `degree`² real spherical harmonics of the direction 2x - 1, which is not normalised."""

    degree: int = setting(integer(1, 8), 4)


@dataclass(frozen=True, repr=False)
class Identity(EncodingConfig):
    """x·scale + offset."""

    scale: float = setting(real, 1.0)
    offset: float = setting(real, 0.0)


@dataclass(frozen=True, repr=False)
class Empty(QuirkyConfig):
    """Consumes inputs and gives no features."""


@dataclass(frozen=True, repr=False)
class NRC(QuirkyConfig):
    """For neural radiance caching: `TriangleWave` of three inputs, `OneBlob` of five, and the rest as they are."""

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
    """Several encodings, joined by Concatenation, Sum or Product.

    Each reads the next `n_dims_to_encode` inputs, or starts at its `dims_to_encode_begin`. One may omit its count.
    """

    nested: Sequence[EncodingConfig | Mapping[str, Any]] = setting(check_children, ())
    reduction: str = setting(one_of("Concatenation", "Sum", "Product"), "Concatenation")


@dataclass(frozen=True, repr=False)
class Softplus(Config):
    """The activation log(1 + exp(beta·x)) / beta."""

    beta: float = setting(positive, 10.0)


@dataclass(frozen=True, repr=False)
class Sine(Config):
    """The activation sin(omega·x)."""

    omega: float = setting(positive, 1.0)


def check_activation(key: str, value: Any) -> str | Softplus | Sine:
    if isinstance(value, Softplus | Sine):
        return value
    name = "None" if value is None else one_of(*ACTIVATIONS)(key, value)
    return Softplus() if name == "Softplus" else Sine() if name == "Sine" else name


def activation_name(activation: str | Softplus | Sine | None) -> str:
    return type(activation).__name__ if isinstance(activation, Config) else str(activation)


def _check_skips(key: str, value: Any) -> tuple[int, ...]:
    if not (isinstance(value, list | tuple | range) and len(value) <= checks.MAX_HIDDEN_LAYERS):
        raise checks.refusal(key, "a list of layer numbers, such as (4,)", value)
    return tuple(sorted({integer(1, checks.MAX_HIDDEN_LAYERS)(f"each of {key}", layer) for layer in value}))


@dataclass(frozen=True, repr=False)
class MLP(Config):
    """A multilayer perceptron. Its layers are numbered from 0 to `n_hidden_layers`, which is the output layer.

    The layers in `skips` also read the network's input. `init` is "xavier", "siren", "sphere" or "tcnn".
    """

    n_neurons: int = setting(integer(1, MAX_COLUMNS), 128)
    n_hidden_layers: int = setting(integer(0, checks.MAX_HIDDEN_LAYERS), 5)
    activation: str | Softplus | Sine | None = setting(check_activation, "ReLU")
    output_activation: str | Softplus | Sine | None = setting(check_activation, "None")
    _: dataclasses.KW_ONLY
    bias: bool = setting(boolean, False, extension=True)
    skips: Sequence[int] = setting(_check_skips, (), extension=True)
    weight_norm: bool = setting(boolean, False, extension=True)
    init: str = setting(one_of("xavier", "siren", "sphere", "tcnn"), "xavier", extension=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.skips and self.skips[-1] > self.n_hidden_layers:
            raise checks.refusal("MLP's skips", f"layers from 1 to n_hidden_layers, {self.n_hidden_layers}", self.skips)
        if self.init == "siren" and not isinstance(self.activation, Sine):
            raise checks.refusal("with init='siren', MLP's activation", "Sine", self.activation)
        if self.init == "sphere":
            self._check_sphere()

    def _check_sphere(self) -> None:
        ramps = ("ReLU", "LeakyReLU", "Softplus", "Squareplus", "SiLU")
        needs = [
            ("activation", activation_name(self.activation) in ramps, f"one of {', '.join(ramps)}"),
            ("output_activation", self.output_activation == "None", "None"),
            ("bias", self.bias, "True"),
            ("n_hidden_layers", self.n_hidden_layers > 0, "at least 1"),
        ]
        for key, met, allowed in needs:
            if not met:
                raise checks.refusal(f"with init='sphere', MLP's {key}", allowed, getattr(self, key))


EncodingLike = EncodingConfig | Mapping[str, Any] | None
NetworkLike = MLP | Mapping[str, Any] | None
