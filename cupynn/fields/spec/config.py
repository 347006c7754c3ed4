"""The classes that describe a network. Their keys and defaults are tiny-cuda-nn's, and they check their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cupynn.common import checks
from cupynn.common.checks import MAX_COLUMNS, boolean, integer, one_of, positive
from cupynn.common.config import Config, setting
from cupynn.fields.activations import ACTIVATIONS
from cupynn.fields.encodings.base import EncodingConfig

SPHERE_KEYS = "sphere_radius", "inside_out"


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
        activation: That of the hidden layers: "ReLU", "LeakyReLU", "Softplus", "Squareplus", "SiLU", "GELU", "Sigmoid",
            "Tanh", "Sine", "Exponential" or "None", or a `cupynn.Softplus(beta)` or `cupynn.Sine(omega)`.
        output_activation: That of the output layer, from the same choices.
        bias: Gives every layer a bias.
        skips: The numbers of the layers, from 1 on, that also read the network's input.
        weight_norm: Scales each row of a layer's weights to a length that is trained by itself.
        init: How the weights start.
            "xavier" is uniform, scaled by each layer's size.
            "siren" is SIREN's scheme, and needs a `Sine` activation.
            "sphere" makes output 0 about the signed distance to a sphere in the middle of the unit cube.
            It needs `bias`, a hidden layer, a ReLU-like activation, no output activation, and the coordinates among the
            features, as a grid's `include_input` gives them.
            "tcnn" is tiny-cuda-nn's, which differs from "xavier" only with a `Sine` activation.
        sphere_radius: The radius of that sphere, where the cube's side is 1.
        inside_out: Makes that distance positive inside the sphere and negative outside, as a room seen from within
            needs.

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
    sphere_radius: float = setting(positive, 0.3, extension=True)
    inside_out: bool = setting(boolean, False, extension=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.skips and self.skips[-1] > self.n_hidden_layers:
            raise checks.refusal("MLP's skips", f"layers from 1 to n_hidden_layers, {self.n_hidden_layers}", self.skips)
        if self.init == "siren" and not isinstance(self.activation, Sine):
            raise checks.refusal("with init='siren', MLP's activation", "Sine", self.activation)
        if self.init == "sphere":
            self._check_sphere()
        elif changed := [key for key in SPHERE_KEYS if getattr(self, key) != getattr(MLP, key)]:
            raise checks.refusal(f"with {changed[0]}, MLP's init", "'sphere'", self.init)

    def _check_sphere(self) -> None:
        ramps = [name for name, kind in ACTIVATIONS.items() if kind.magnification]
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
