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
    """An encoding of trainable features on grids of rising resolution, whose fine levels are hashed into a table.

    It reads 1 to 7 coordinates between 0 and 1, and gives `n_levels * n_features_per_level` features.

    Args:
        n_levels: The number of levels, from 1 to 128.
        n_features_per_level: The features that each level gives: 1, 2, 4 or 8.
        base_resolution: The resolution of the coarsest level.
        per_level_scale: The factor by which the resolution grows from one level to the next.
        max_resolution: The resolution of the finest level. Give it in place of `per_level_scale`, which it then sets.
        interpolation: "Nearest", "Linear", "Smoothstep" or "Cubic". Smoothstep has a continuous gradient, and Cubic a
            continuous second derivative too, which a loss on the Laplacian needs.
        stochastic_interpolation: Sends each point's first-order parameter gradient to one random corner of its cell,
            instead of to all. It is for Linear and Smoothstep only.
        include_input: Appends the coordinates to the features.
        log2_hashmap_size: A level has at most 2 to this power entries. One with more vertices is hashed.
        hash: The hash function: "CoherentPrime", "Prime", "ReversedPrime", "BaseConvert" or "Rng".
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> grid = cn.HashGrid(n_levels=4, max_resolution=128, log2_hashmap_size=10)
        >>> cn.Field(3, encoding=grid).n_output_dims
        8
    """

    log2_hashmap_size: int = setting(integer(0, 31), 19)
    hash: str = setting(one_of("Prime", "CoherentPrime", "ReversedPrime", "BaseConvert", "Rng"), "CoherentPrime")


@dataclass(frozen=True, repr=False, kw_only=True)
class DenseGrid(GridConfig):
    """An encoding of trainable features on grids of rising resolution, with an entry for every vertex.

    It reads 1 to 7 coordinates between 0 and 1, and gives `n_levels * n_features_per_level` features. A level's size is
    its resolution to the power of the number of coordinates, so use a `HashGrid` for fine levels in three dimensions.

    Args:
        n_levels: The number of levels, from 1 to 128.
        n_features_per_level: The features that each level gives: 1, 2, 4 or 8.
        base_resolution: The resolution of the coarsest level.
        per_level_scale: The factor by which the resolution grows from one level to the next. By default, the one that
            gives the finest level a resolution of 256.
        max_resolution: The resolution of the finest level. Give it in place of `per_level_scale`, which it then sets.
        interpolation: "Nearest", "Linear", "Smoothstep" or "Cubic". Smoothstep has a continuous gradient, and Cubic a
            continuous second derivative too, which a loss on the Laplacian needs.
        stochastic_interpolation: Sends each point's first-order parameter gradient to one random corner of its cell,
            instead of to all. It is for Linear and Smoothstep only.
        include_input: Appends the coordinates to the features.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> field = cn.Field(2, encoding=cn.DenseGrid(n_levels=2, base_resolution=4, per_level_scale=2))
        >>> {name: view.shape for name, view in field.views().items()}
        {'grid0.level0': (16, 2), 'grid0.level1': (64, 2)}
    """

    per_level_scale: float | None = setting(optional(positive), None)


@dataclass(frozen=True, repr=False, kw_only=True)
class TiledGrid(GridConfig):
    """An encoding of trainable features on grids of rising resolution, which wrap around tables of the coarsest's size.

    It reads 1 to 7 coordinates between 0 and 1, and gives `n_levels * n_features_per_level` features.

    Args:
        n_levels: The number of levels, from 1 to 128.
        n_features_per_level: The features that each level gives: 1, 2, 4 or 8.
        base_resolution: The resolution of the coarsest level.
        per_level_scale: The factor by which the resolution grows from one level to the next.
        max_resolution: The resolution of the finest level. Give it in place of `per_level_scale`, which it then sets.
        interpolation: "Nearest", "Linear", "Smoothstep" or "Cubic". Smoothstep has a continuous gradient, and Cubic a
            continuous second derivative too, which a loss on the Laplacian needs.
        stochastic_interpolation: Sends each point's first-order parameter gradient to one random corner of its cell,
            instead of to all. It is for Linear and Smoothstep only.
        include_input: Appends the coordinates to the features.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> field = cn.Field(2, encoding=cn.TiledGrid(n_levels=2, base_resolution=4))
        >>> {name: view.shape for name, view in field.views().items()}
        {'grid0.level0': (16, 2), 'grid0.level1': (16, 2)}
    """


@dataclass(frozen=True, repr=False)
class Frequency(EncodingConfig):
    """NeRF's positional encoding: sin(2^k πx) and cos(2^k πx) of each input x, for each k below `n_frequencies`.

    It gives `2 * n_frequencies` features for each input, and has no parameters.

    Args:
        n_frequencies: The number of octaves, up to 64.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(3, encoding=cn.Frequency(4)).n_output_dims
        24
    """

    n_frequencies: int = setting(integer(0, checks.MAX_FREQUENCIES), 12)


@dataclass(frozen=True, repr=False)
class TriangleWave(EncodingConfig):
    """An encoding into triangle waves between -1 and 1, each with twice the frequency of the one before.

    It gives `n_frequencies` features for each input, and has no parameters.

    Args:
        n_frequencies: The number of octaves, up to 64.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(3, encoding=cn.TriangleWave(4)).n_output_dims
        12
    """

    n_frequencies: int = setting(integer(0, checks.MAX_FREQUENCIES), 12)


@dataclass(frozen=True, repr=False)
class OneBlob(QuirkyConfig):
    """An encoding that spreads each input over the nearest of `n_bins` bins, as a smooth one-hot code.

    The bins cover the range from 0 to 1, and wrap around. It gives `n_bins` features for each input, and has no
    parameters.

    Args:
        n_bins: The number of bins, a power of two up to 4,096.
        formulas: "clean", or "tcnn" or "tcnn_jit" to match a checkpoint that tiny-cuda-nn trained without or with its
            JIT fusion.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(2, encoding=cn.OneBlob(8)).n_output_dims
        16
    """

    n_bins: int = setting(power_of_two(4096), 16)


@dataclass(frozen=True, repr=False)
class SphericalHarmonics(QuirkyConfig):
    """An encoding of a direction into its `degree`² real spherical harmonics. It has no parameters.

    It reads three inputs x, and takes 2x - 1 as the direction, without normalising it. So for a unit vector d, pass
    (d + 1) / 2.

    Args:
        degree: The number of bands, from 1 to 8.
        formulas: "clean", or "tcnn" or "tcnn_jit" to match a checkpoint that tiny-cuda-nn trained without or with its
            JIT fusion.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> direction = cn.asarray([0.0, 0.0, 1.0])
        >>> cn.Field(3, encoding=cn.SphericalHarmonics(3))((direction + 1) / 2).shape
        (9,)
    """

    degree: int = setting(integer(1, 8), 4)


@dataclass(frozen=True, repr=False)
class Identity(EncodingConfig):
    """An encoding that gives `x * scale + offset` for each input x. It has no parameters.

    Args:
        scale: The factor for every input.
        offset: What is added after that.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(2, encoding=cn.Identity(scale=2, offset=-1))([0.0, 0.75]).numpy().tolist()
        [-1.0, 0.5]
    """

    scale: float = setting(real, 1.0)
    offset: float = setting(real, 0.0)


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


@dataclass(frozen=True, repr=False)
class Softplus(Config):
    """The activation log(1 + exp(beta·x)) / beta, for an `MLP`. It is a smooth ReLU.

    Args:
        beta: A positive number. The larger it is, the sharper the bend.

    Example:
        >>> cn.MLP(64, 2, cn.Softplus(beta=100)).activation.beta == 100
        True
    """

    beta: float = setting(positive, 10.0)


@dataclass(frozen=True, repr=False)
class Sine(Config):
    """The activation sin(omega·x), for an `MLP`.

    Args:
        omega: A positive frequency. With a large one, give the network `init="siren"`.

    Example:
        >>> siren = cn.MLP(16, 2, cn.Sine(omega=30), bias=True, init="siren")
        >>> cn.Field(2, 1, network=siren)([0.5, 0.5]).shape
        (1,)
    """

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
    """A multilayer perceptron, as the `network` of a `Field`.

    Its layers are numbered from 0 to `n_hidden_layers`, which is the output layer.

    Args:
        n_neurons: The width of each hidden layer, from 1 to 16,384.
        n_hidden_layers: The number of hidden layers, up to 128. With 0, there is only the output layer.
        activation: That of the hidden layers: "ReLU", "LeakyReLU", "Softplus", "Squareplus", "SiLU", "Sigmoid", "Tanh",
            "Sine", "Exponential" or "None", or a `cupynn.Softplus(beta)` or `cupynn.Sine(omega)`.
        output_activation: That of the output layer, from the same choices.
        bias: Gives every layer a bias.
        skips: The numbers of the layers, from 1 on, that also read the network's input.
        weight_norm: Scales each row of a layer's weights to a length that is trained by itself.
        init: How the weights start.
            "xavier" is uniform, scaled by each layer's size.
            "siren" is SIREN's scheme, and needs a `Sine` activation.
            "sphere" makes output 0 about the signed distance to a sphere of radius 0.3 in the middle of the unit cube.
            It needs `bias`, a hidden layer, a ReLU-like activation, no output activation, and the coordinates among the
            features, as a grid's `include_input` gives them.
            "tcnn" is tiny-cuda-nn's, which differs from "xavier" only with a `Sine` activation.

    Example:
        >>> field = cn.Field(3, 1, network=cn.MLP(n_neurons=32, n_hidden_layers=2, activation="Softplus", bias=True))
        >>> field.views()["layer1.weight"].shape, field.views()["layer2.bias"].shape
        ((32, 32), (1,))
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
