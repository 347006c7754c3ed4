"""`cupynn.Field` as a module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.fields import field as array_field
from cupynn.fields.spec import views
from cupynn.fields.spec.config import EncodingLike, NetworkLike
from cupynn.fields.spec.dicts import parse_encoding, parse_network
from cupynn.torch.queries import check_params, explain, module_query
from cupynn.torch.queue import DTYPES, default_device
from cupynn.torch.spec import describe, initial_params, read

DeviceLike = torch.device | str | int | None


class Field(torch.nn.Module):
    """An encoding, a network, or one feeding the other, with one flat parameter, `params`.

    The arguments are those of `cupynn.Field`. Outputs are float32, also under autocast, unless `precision` is float64.
    Every method is differentiable to any order in `x`, of shape (..., n_input_dims), and in `params`.
    """

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int | None = None,
        encoding: EncodingLike = None,
        network: NetworkLike = None,
        precision: str = "float16",
        *,
        seed: int = 1337,
        deterministic: bool = False,
        device: DeviceLike = None,
    ) -> None:
        spec = describe(n_input_dims, n_output_dims, encoding, network, precision, deterministic=deterministic)
        self._adopt(spec, initial_params(read(spec).model, seed, _resolve(device)))

    def _adopt(self, spec: str, params: Tensor) -> None:
        super().__init__()
        self._spec, model = spec, read(spec).model
        self.n_input_dims, self.n_output_dims = model.n_inputs, model.n_outputs
        self.n_params = model.n_params
        self.metadata: dict[str, Any] = {}
        self.params = torch.nn.Parameter(params)
        self._n_levels = self._max_level = max((len(grid.levels) for grid in views.grids(model)), default=None)
        # Not a buffer: DistributedDataParallel would rewrite that before every forward pass, and spoil earlier ones.
        self._device_max_level = self._max_level_on(params.device)

    def forward(self, x: Tensor, params: Tensor | None = None) -> Tensor:
        """The values, of shape (..., n_output_dims)."""
        return self._query("value", x, params)

    def value_and_grad(
        self, x: Tensor, params: Tensor | None = None, *, output: int | None = 0
    ) -> tuple[Tensor, Tensor]:
        """The values (..., O), and the gradient in x of one output (..., D). `output=None` gives all: (..., O, D).

        This is one pass, and so is its backward. `x` need not require a gradient.
        """
        return self._query("value_and_grad", x, params, output=output)

    def value_grad_laplacian(
        self, x: Tensor, params: Tensor | None = None, *, output: int | None = 0, axes: Iterable[int] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `value_and_grad`, and the Laplacian (...), or (..., O). It sums over `axes`, by default every input."""
        return self._query(
            "value_grad_laplacian", x, params, output=output, axes=tuple(axes) if isinstance(axes, Iterable) else axes
        )

    def _query(self, name: str, x: Tensor, params: Tensor | None, **options: Any) -> Any:
        params, max_level = self.params if params is None else params, self._device_max_level
        if max_level is not None and isinstance(params, Tensor) and max_level.device != params.device:
            max_level = self._max_level_on(params.device)
        return module_query(self, name, self._spec, x, params, max_level, **options)

    def explain(self) -> str:
        """A table of the precision and the kernels that each kind of pass uses on this device, with the reasons."""
        return explain(self._spec, self.params)

    def views(self, params: Tensor | None = None) -> dict[str, Tensor]:
        """Each matrix, bias and grid level by name, such as "layer0.weight" and "grid0.level3". They share memory."""
        flat = self.params if params is None else params
        check_params(flat, self.n_params)
        return {
            name: flat[block.span].view(block.shape) for name, block in views.blocks(read(self._spec).model).items()
        }

    @property
    def max_level(self) -> int | None:
        """How many levels of each grid are in use; the others give zeros. Assign None to use all of them."""
        return self._max_level

    @max_level.setter
    def max_level(self, value: int | None) -> None:
        if self._device_max_level is None:
            if value is not None:
                raise ValueError("this field has no grid, so it has no max_level to set")
            return
        value = checks.max_level("max_level", self._n_levels if value is None else value)
        if value != self._max_level:
            self._device_max_level.fill_(value)  # In place, so that captured and compiled graphs see it.
            self._max_level = value

    def _max_level_on(self, device: torch.device) -> Tensor | None:
        return None if self._max_level is None else torch.full((1,), self._max_level, dtype=torch.int32, device=device)

    def _apply(self, *args: Any, **kwargs: Any) -> Field:
        """Every method of a module that moves it ends here."""
        super()._apply(*args, **kwargs)
        if self._device_max_level is not None and self._device_max_level.device != self.device:
            self._device_max_level = self._max_level_on(self.device)
        return self

    @property
    def precision(self) -> str:
        return read(self._spec).model.precision

    @property
    def deterministic(self) -> bool:
        return read(self._spec).deterministic

    @property
    def device(self) -> torch.device:
        return self.params.device

    def _config(self) -> dict[str, Any]:
        return read(self._spec).model.config

    def save(self, path: PathLike, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes a file for `cupynn.torch.load` or `cupynn.load`. `metadata` is by default `self.metadata`."""
        values = self.params.detach().to("cpu", DTYPES[read(self._spec).model.dtype]).numpy()
        field = array_field.Field._from_config(self._config(), "cpu", values, self.deterministic)
        field.max_level = self._max_level
        field.save(path, self.metadata if metadata is None else metadata)

    def __setstate__(self, state: dict[str, Any]) -> None:
        read(state["_spec"])  # Refuses a newer format now, and not at the first call.
        super().__setstate__(state)

    def extra_repr(self) -> str:
        config = self._config()
        parts = {"encoding": parse_encoding(config["encoding"]), "network": parse_network(config["network"])}
        named = [f"{key}={value!r}" for key, value in {**parts, "precision": self.precision}.items() if value]
        return ", ".join([str(self.n_input_dims), str(self.n_output_dims), *named])


def load(path: PathLike, device: DeviceLike = None) -> Field:
    """The field that `Field.save` wrote, with or without PyTorch. It runs no code from the file."""
    target, saved = _resolve(device), array_field.load(path, "cpu")
    field = Field.__new__(Field)
    spec = describe(**saved._config(), deterministic=saved.deterministic)
    field._adopt(spec, torch.from_numpy(saved.params.numpy()).to(target))
    field.max_level, field.metadata = saved.max_level, saved.metadata
    return field


def _resolve(device: DeviceLike) -> torch.device:
    return default_device() if device is None else torch.device(device)
