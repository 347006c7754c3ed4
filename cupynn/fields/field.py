"""`Field`, and the files that hold one."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.capture.arguments import DeviceState
from cupynn.autodiff.capture.replay import Replayer
from cupynn.autodiff.ops import conversion, inplace
from cupynn.autodiff.primitives import Repeater
from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.fields import explanation, files, queries, strays, widening
from cupynn.fields.arrays import ARRAYS, MaxLevel, as_count, as_levels
from cupynn.fields.cuda.device_function import device_function
from cupynn.fields.evaluation import Evaluation
from cupynn.fields.primitive import FIELD
from cupynn.fields.request import Request
from cupynn.fields.spec import initial
from cupynn.fields.spec.config import EncodingLike, NetworkLike
from cupynn.fields.spec.dicts import FIELD_KEYS, parse_encoding, parse_network
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.model import Model
from cupynn.fields.spec.views import blocks
from cupynn.fields.summary import html_table
from cupynn.runtime.device import Device, Gpu
from cupynn.runtime.discovery import DeviceLike, resolve

_FORMAT, _VERSION, _BOUNDED_VERSION = "field", 1, 2
_CONFIG_KEYS = *FIELD_KEYS, "bounds"  # A config has the last only if the field has bounds.
_ONE_UPLOAD = 2**26  # Parameters. More are made and sent in pieces.


class Field(Evaluation, DeviceState):
    """A trainable function of points: an encoding, a network, or one feeding the other.

    It has one flat vector of parameters, `params`. Its values and derivatives are differentiable in the points and in
    the parameters. Train it with `cupynn.Trainer`.

    Args:
        n_input_dims: The number of coordinates of a point, D. Without `bounds`, encodings expect each of them to be
            between 0 and 1.
        n_output_dims: The number of outputs of the network, O. Without a network it is None, and the outputs are the
            encoding's features.
        encoding: An encoding such as `cupynn.HashGrid()`, or tiny-cuda-nn's dict for one. With None, the network reads
            the coordinates themselves.
        network: A `cupynn.MLP`, tiny-cuda-nn's dict for one, or None.
        precision: The type in which a GPU multiplies the network's matrices: "float16", "bfloat16", "float32" or
            "float64". The CPU computes both 16-bit types in float32. Parameters and outputs are float32, unless this
            is "float64".
        bounds: `(low, high)`: the lowest and the highest corner of the domain, each as one number or one for each
            input. The field maps that box to the unit cube. Points and derivatives stay in your own units.
        seed: Decides the initial parameters, which are the same on every device.
        deterministic: Gives its gradients, and every step of a `Trainer` that trains it, the same bits on every run.
            That is slower on a GPU.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Attributes:
        metadata: A dict of your own, which `save` writes and `cupynn.load` restores.

    Example:
        >>> field = cn.Field(3, 1, cn.HashGrid(n_levels=2, base_resolution=4), cn.MLP(16, 1))
        >>> field(cn.random.uniform(size=(8, 3))).shape
        (8, 1)
    """

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int | None = None,
        encoding: EncodingLike = None,
        network: NetworkLike = None,
        precision: str = "float16",
        *,
        bounds: Any = None,
        seed: int = 1337,
        deterministic: bool = False,
        device: DeviceLike = None,
    ) -> None:
        self._configure(n_input_dims, n_output_dims, encoding, network, precision, bounds)
        seed, init = checks.seed("seed", seed), self._network.init if self._network else "xavier"
        self._place(resolve(device), checks.boolean("deterministic", deterministic))
        self._params = _initial_params(self._model, seed, init, self._device)

    def _configure(
        self,
        n_inputs: int,
        n_outputs: int | None,
        encoding: EncodingLike,
        network: NetworkLike,
        precision: str,
        bounds: Any = None,
    ) -> None:
        self._encoding, self._network = parse_encoding(encoding), parse_network(network)
        self._model = build_model(n_inputs, n_outputs, self._encoding, self._network, precision, bounds)
        self._given_model = self._model
        self._dtype = np.dtype(self._model.dtype)
        self.metadata: dict[str, Any] = {}

    def _place(self, device: Device, deterministic: bool, max_level: float | None = None) -> None:
        self._device, self._deterministic = device, deterministic
        has_levels = self._model.n_levels > 0
        self._levels = MaxLevel(self._checked_max_level(max_level), self._dtype, device) if has_levels else None
        self._request = Request(self._model, y=(0,), has_max_level=has_levels, deterministic=deterministic)
        self._strays = strays.watch_for(self._model)
        self._repeater: Repeater | None = None

    def views(self, params: ArrayLike | None = None) -> dict[str, Array]:
        """Splits the parameters into each matrix, bias and grid level, by name. Writing to a view changes the field.

        Args:
            params: Another array of shape (n_params,) to split, such as a gradient.

        Returns:
            A dict of views that share the memory of the flat array. "layer0.weight" has shape (outputs, inputs), with
            the inputs padded to a multiple of 16, and "grid0.level0" has (entries, n_features_per_level). A network
            that has them also gives "layer0.bias", "layer0.gain" and, for instance, "layer2.skip".

        Example:
            >>> field = cn.Field(2, 3, network=cn.MLP(32, 1))
            >>> {name: view.shape for name, view in field.views().items()}
            {'layer0.weight': (32, 16), 'layer1.weight': (3, 32)}
            >>> field.views()["layer1.weight"][...] = 0
        """
        flat = self._checked_params(params)
        return {name: flat[block.span].reshape(block.shape) for name, block in blocks(self._model).items()}

    def explain(self) -> str:
        """Says in which precision, and with which kernels, each kind of pass runs on this device. It compiles nothing.

        Returns:
            A table to print. It gives the reason wherever a pass cannot take the fastest path.

        Example:
            >>> table = cn.Field(2, 3, network=cn.MLP(16, 1)).explain()
            >>> table.splitlines()[0].split()
            ['Pass', 'Precision', 'Path', 'Why']
        """
        return explanation.table(self._model, self._device.limits if isinstance(self._device, Gpu) else None)

    def device_function(self, name: str) -> str:
        """Writes CUDA source with which any single thread of your own kernel can evaluate the field.

        Put it before your kernel in a `cupy.RawModule`. It defines `name(params, max_level, x, y)` and
        `name_and_grad(params, max_level, x, y, grad, output = 0)`, where only a field with levels has `max_level`. Pass
        `cupy.from_dlpack(field.params)` and `cupy.float32(field.max_level)` at each launch, so the source never goes
        out of date. All is in float32, or in float64 if that is the precision. Its first lines say this for your field.

        Args:
            name: A C identifier for the function. Each field in one kernel needs a name of its own.

        Returns:
            The source. Making it needs no GPU.

        Example:
            >>> source = cn.Field(3, 1, network=cn.MLP(16, 1)).device_function("sdf")
            >>> print(source.splitlines()[2])
            //   void sdf(const float* params, const float* x, float* y);
        """
        return device_function(self._model, name)

    def _values(self, x: Array) -> Array:
        repeater, watch = self._repeater, self._strays
        if repeater is None or repeater.request is not self._request or repeater.others[0] is not self._params:
            others = (self._params,) if self._levels is None else (self._params, self._levels.array)
            repeater = self._repeater = Repeater(FIELD, self._request, others) if Repeater.suits(others) else None
        is_seen = watch is None or x.shape in watch.shapes or watch.has_seen_enough
        if is_seen and repeater and (y := repeater.run(x)) is not None:
            return y
        return queries.value(ARRAYS, *self._operands(x, None))

    def _operands(
        self, x: ArrayLike, params: ArrayLike | None, count: ArrayLike | None = None, max_level: ArrayLike | None = None
    ) -> tuple[Any, ...]:
        """The request for values, and its inputs. This is the only place where a caller's values are converted."""
        x, params = conversion.as_operand(x, self._dtype, self._device), self._checked_params(params)
        if self._strays and x.shape not in self._strays.shapes and count is None:
            self._strays.inspect(x)
        if max_level is None:
            request, inputs = self._request, (x, params) if self._levels is None else (x, params, self._levels.array)
        else:
            request, inputs = queries.with_levels_by_row(self._request), (x, params, as_levels(max_level, x))
        if count is None:
            return request, *inputs
        return queries.counted(request), *inputs, as_count(count, self._device)

    def _checked_params(self, params: ArrayLike | None) -> Array:
        if params is None:
            return self._params
        array = conversion.as_operand(params, self._dtype, self._device)
        if array.shape != (self.n_params,):
            found = f"{array.size:,} of shape {array.shape}"
            raise ValueError(f"expected {self.n_params:,} parameters in one axis, got {found}")
        return array

    @property
    def params(self) -> Array:
        """All the parameters, in one array of shape (n_params,). Assigning to it copies the values in place."""
        self._params._is_parameter = True
        return self._params

    @params.setter
    def params(self, values: ArrayLike) -> None:
        if values is None:
            raise TypeError(f"expected an array of {self.n_params:,} parameters, got None")
        if values is not self._params:
            inplace.assign(self._params, self._checked_params(values))

    @property
    def max_level(self) -> float | None:
        """How many levels of each grid or `Planes` are in use, counted from the first. The others give zeros.

        Level l has the weight clip(max_level - l, 0, 1), so a fraction fades a level in. Assign a growing number for
        coarse-to-fine training, which compiles nothing, or None to use all levels. It is None for a field without
        levels.
        """
        return self._levels.value if self._levels else None

    @max_level.setter
    def max_level(self, value: float | None) -> None:
        if self._levels:
            self._levels.change(self._checked_max_level(value))
        elif value is not None:
            raise ValueError("this field has no grid, so it has no max_level to set")

    def _checked_max_level(self, value: float | None) -> float:
        if value is None:
            return self._model.n_levels
        return checks.max_level("max_level", value)

    @property
    def _max_level(self) -> Array | None:
        return self._levels.array if self._levels else None

    @property
    def n_input_dims(self) -> int:
        """The number of coordinates of a point."""
        return self._model.n_inputs

    @property
    def n_output_dims(self) -> int:
        """The number of outputs. Without a network, that is the number of the encoding's features."""
        return self._model.n_outputs

    @property
    def n_params(self) -> int:
        """The length of `params`, padding included."""
        return self._model.n_params

    @property
    def bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """The lowest and the highest corner of the domain, each with a number for each input, or None."""
        bounds = self._model.bounds
        return bounds.corners if bounds else None

    @property
    def precision(self) -> str:
        """The name of the type in which a GPU multiplies matrices. A `Trainer` may change a 16-bit one to "float32"."""
        return self._model.precision

    @property
    def deterministic(self) -> bool:
        """Whether the field was asked to give the same gradients, bit for bit, on every run."""
        return self._deterministic

    @property
    def device(self) -> Device:
        """Where the parameters and the results are. `str(device)` is "cpu" or "cuda:N"."""
        return self._device

    def to(self, device: DeviceLike) -> Field:
        """Brings the field to a device. Unlike PyTorch's `to`, it never moves this field, so use the result.

        Args:
            device: "cpu", "cuda" or "cuda:N".

        Returns:
            This field if it is on `device`, else an independent copy there.

        Example:
            >>> field = cn.Field(2, 3, network=cn.MLP(16, 1)).to("cpu")
            >>> str(field.device)
            'cpu'
        """
        device = resolve(device)
        return self if device is self._device else self._copy_to(device)

    def _copy_to(self, device: Device) -> Field:
        field = self._bound(self._params)
        field._place(device, self._deterministic, self.max_level)
        field._params = conversion.asarray(self._params, device=device, copy=True)
        field.metadata = copy.deepcopy(self.metadata)
        return field

    def _bound(self, params: Array) -> Field:
        """A light copy that uses `params`, which may be traced, and shares `max_level`."""
        field = object.__new__(type(self))
        field.__dict__.update(self.__dict__, _params=self._checked_params(params))
        return field

    @property
    def _is_widened(self) -> bool:
        return self._model is not self._given_model

    def _set_widened(self, widened: bool) -> None:
        """Changes a 16-bit field's precision to float32, or back. Its parameters are float32 either way."""
        widens = widened and widening.rounds(self._given_model)
        if widens != self._is_widened:
            Replayer.outdate_all()
        self._model = widening.in_float32(self._given_model) if widens else self._given_model
        self._request = replace(self._request, model=self._model)

    def _config(self) -> dict[str, Any]:
        """All that decides the function of the parameters, apart from `max_level`, as JSON."""
        return copy.deepcopy(self._model.config)

    @classmethod
    def _from_config(
        cls, config: Mapping[str, Any], device: DeviceLike, params: ArrayLike, deterministic: bool = False
    ) -> Field:
        """It takes `params` over, without a copy where it can."""
        field = cls._unplaced(config)
        field._adopt(resolve(device), params, deterministic=deterministic)
        return field

    @classmethod
    def _unplaced(cls, config: Mapping[str, Any]) -> Field:
        """Checks `config`, and allocates nothing."""
        if not isinstance(config, Mapping) or set(config) - {"bounds"} != set(FIELD_KEYS):
            raise checks.refusal("a field's config", f"a dict with the keys {', '.join(FIELD_KEYS)}", config)
        field = object.__new__(cls)
        field._configure(*[config[key] for key in _CONFIG_KEYS if key in config])
        return field

    def _adopt(
        self, device: Device, params: ArrayLike, max_level: float | None = None, deterministic: bool = False
    ) -> None:
        self._place(device, deterministic, max_level)
        self._params = inplace.contiguous(self._checked_params(params))

    def save(self, path: PathLike, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes the config and the parameters to a safetensors file, for `cupynn.load` or `cupynn.torch.load`.

        To resume training later, use `Trainer.save`, which keeps the optimizer's state too.

        Args:
            path: The file to write, such as "field.safetensors".
            metadata: A dict that JSON can hold, by default `self.metadata`. It comes back as `field.metadata`.

        Example:
            >>> cn.Field(2, 3, network=cn.MLP(16, 1)).save("field.safetensors", {"scene": "gear"})
            >>> cn.load("field.safetensors").metadata
            {'scene': 'gear'}
        """
        metadata = self.metadata if metadata is None else metadata
        if not isinstance(metadata, Mapping):
            raise checks.refusal("metadata", "a dict", metadata)
        header = {
            "config": self._config(),
            "max_level": self.max_level,
            "deterministic": self._deterministic,
            "metadata": dict(metadata),
        }
        version = _BOUNDED_VERSION if self._model.bounds else _VERSION
        files.write(path, _FORMAT, version, header, {"params": np.asarray(self._params)})

    def __getstate__(self) -> dict[str, Any]:
        # Releases without bounds would ignore them in "config". They fail on a pickle that lacks that key.
        return {
            "config_with_bounds" if self._model.bounds else "config": self._config(),
            "params": self._params,
            "max_level": self.max_level,
            "deterministic": self._deterministic,
            "metadata": self.metadata,
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        config = state.get("config_with_bounds") or state["config"]
        self._configure(*[config[key] for key in _CONFIG_KEYS if key in config])
        self._adopt(state["params"].device, state["params"], state["max_level"], state["deterministic"])
        self.metadata = state["metadata"]

    def __copy__(self) -> Field:
        return self._copy_to(self._device)

    def __repr__(self) -> str:
        parts = [str(self.n_input_dims), str(self.n_output_dims)]
        named = {"encoding": self._encoding, "network": self._network, "bounds": self.bounds}
        parts += [f"{key}={value!r}" for key, value in named.items() if value]
        parts += [f"precision={self.precision!r}", f"device={self._device.name!r}", f"n_params={self.n_params:_}"]
        return f"Field({', '.join(parts)})"

    def _repr_html_(self) -> str:
        return html_table(repr(self), self._model)


def load(path: PathLike, device: DeviceLike = None) -> Field:
    """Reads a field file. It runs no code from the file, and a damaged one raises `ValueError`.

    Args:
        path: A file that `save` wrote, on a `cupynn.Field` or a `cupynn.torch.Field`.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Returns:
        A `Field` with the saved config, parameters, `max_level` and `metadata`.

    Example:
        >>> cn.Field(2, 3, network=cn.MLP(16, 1)).save("field.safetensors")
        >>> cn.load("field.safetensors")([0.5, 0.5]).shape
        (3,)
    """
    device = resolve(device)
    with files.reading(path, _FORMAT, _BOUNDED_VERSION) as contents:
        field = Field._unplaced(contents.entry("config"))
        field.metadata = contents.entry("metadata", dict)
        params = contents.tensor("params", (field.n_params,), field._dtype)
        deterministic = checks.boolean("deterministic", contents.header.get("deterministic", False))
        field._adopt(device, params, contents.entry("max_level"), deterministic)
    return field


def _initial_params(model: Model, seed: int, init: str, device: Device) -> Array:
    if not isinstance(device, Gpu) or model.n_params <= _ONE_UPLOAD:
        return conversion.asarray(initial.initial_params(model, seed, init), device=device)
    params = Array(device.empty((model.n_params,), model.dtype), device)
    for offset, values in initial.initial_pieces(model, seed, init):
        inplace.assign(params[offset : offset + len(values)], Array(device.upload(values), device))
    return params
