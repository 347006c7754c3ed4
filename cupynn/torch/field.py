"""`cupynn.Field` as a module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.fields import field as array_field
from cupynn.fields.cuda.device_function import device_function
from cupynn.fields.spec import views
from cupynn.fields.spec.config import EncodingLike, NetworkLike
from cupynn.fields.spec.dicts import parse_encoding, parse_network
from cupynn.torch import owners
from cupynn.torch.function import NO_TORCHSCRIPT
from cupynn.torch.queries import check_params, explain, module_query
from cupynn.torch.queue import DTYPES, default_device
from cupynn.torch.spec import describe, initial_params, read

DeviceLike = torch.device | str | int | None


class Field(torch.nn.Module):
    """A trainable function of points, as a PyTorch module: an encoding, a network, or one feeding the other.

    It takes the arguments of `cupynn.Field`, and starts with the same values. Its values and derivatives are
    differentiable in the points and in `params`, up to the fifth order. Autocast does not change its arithmetic.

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
        deterministic: Gives its gradients the same bits on every run. That is slower on a GPU.
        device: A PyTorch device. By default the current CUDA device, or the CPU if PyTorch has no GPU.

    Attributes:
        params: The one flat `Parameter`, of shape (n_params,). It is the only entry of `state_dict()`.
        n_input_dims, n_output_dims, n_params: The numbers of coordinates, outputs and parameters.
        metadata: A dict of your own, which `save` writes and `cupynn.torch.load` restores.

    Example:
        >>> import torch
        >>> from cupynn.torch import Field
        >>> field = Field(3, 1, cn.HashGrid(n_levels=2, base_resolution=4), cn.MLP(16, 1))
        >>> field(torch.rand(8, 3, device=field.device)).mean().backward()
        >>> field.params.grad.shape == field.params.shape
        True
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
        spec = describe(n_input_dims, n_output_dims, encoding, network, precision, bounds, deterministic=deterministic)
        self._adopt(spec, initial_params(read(spec).model, seed, _resolve(device)))

    def _adopt(self, spec: str, params: Tensor) -> None:
        super().__init__()
        self._spec, model = spec, read(spec).model
        self.n_input_dims, self.n_output_dims = model.n_inputs, model.n_outputs
        self.n_params = model.n_params
        self.metadata: dict[str, Any] = {}
        self.params = torch.nn.Parameter(params)
        self._n_levels = model.n_levels or None
        self._max_level: float | None = self._n_levels
        # Not a buffer: DistributedDataParallel would rewrite that before every forward pass, and spoil earlier ones.
        self._device_max_level = self._max_level_on(params.device, DTYPES[model.dtype])
        owners.enrol(self)

    def forward(
        self,
        x: Tensor,
        params: Tensor | None = None,
        *,
        count: Tensor | int | None = None,
        max_level: Tensor | float | None = None,
    ) -> Tensor:
        """Evaluates the field, which has D inputs and O outputs. Call the module itself, so that its hooks run.

        Args:
            x: The points, as a floating-point tensor of shape (..., D) on the parameters' device.
            params: Parameters to use in place of the field's own, of shape (n_params,).
            count: How many of the points are in use, as an integer or a tensor with one, such as `samples.count`. The
                later points are skipped, and give zeros.
            max_level: Replaces the field's `max_level` for this call: a value for each point, of shape (...) or
                (..., 1), or one for all. There is no derivative in it.

        Returns:
            The values, of shape (..., O).

        Example:
            >>> import torch
            >>> from cupynn.torch import Field
            >>> field = Field(2, 3, network=cn.MLP(16, 1))
            >>> tuple(field(torch.rand(8, 2, device=field.device)).shape)
            (8, 3)
        """
        return self._query("value", x, params, count, max_level)

    def value_and_grad(
        self,
        x: Tensor,
        params: Tensor | None = None,
        *,
        output: int | None = 0,
        count: Tensor | int | None = None,
        max_level: Tensor | float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Evaluates the field, which has D inputs and O outputs, together with its gradient in `x`.

        For one output this is a single pass, and so is its backward, which makes it faster than `torch.autograd.grad`
        with `create_graph=True`. `x` need not require a gradient.

        Args:
            x: The points, as a floating-point tensor of shape (..., D) on the parameters' device.
            params: Parameters to use in place of the field's own, of shape (n_params,).
            output: Which output to differentiate, or None for all of them.
            count: How many of the points are in use, as an integer or a tensor with one, such as `samples.count`. The
                later points are skipped, and give zeros.
            max_level: Replaces the field's `max_level` for this call: a value for each point, of shape (...) or
                (..., 1), or one for all. There is no derivative in it.

        Returns:
            `(values, gradient)`, of shapes (..., O) and (..., D). With `output=None` the gradient is (..., O, D).

        Example:
            >>> import torch
            >>> from cupynn.torch import Field
            >>> field = Field(3, 1, network=cn.MLP(16, 1, "Softplus"))
            >>> distance, normal = field.value_and_grad(torch.rand(8, 3, device=field.device))
            >>> tuple(distance.shape), tuple(normal.shape)
            ((8, 1), (8, 3))
            >>> (normal.norm(dim=-1) - 1).square().mean().backward()
        """
        return self._query("value_and_grad", x, params, count, max_level, output=output)

    def value_grad_laplacian(
        self,
        x: Tensor,
        params: Tensor | None = None,
        *,
        output: int | None = 0,
        axes: Iterable[int] | None = None,
        count: Tensor | int | None = None,
        max_level: Tensor | float | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Evaluates the field, which has D inputs and O outputs, together with its gradient and Laplacian in `x`.

        A grid needs `interpolation="Cubic"`, and a network a smooth activation, for the Laplacian to be continuous.

        Args:
            x: The points, as a floating-point tensor of shape (..., D) on the parameters' device.
            params: Parameters to use in place of the field's own, of shape (n_params,).
            output: Which output to differentiate, or None for all of them.
            axes: The inputs whose second derivatives the Laplacian sums, by default all. The gradient covers every
                input in any case.
            count: How many of the points are in use, as an integer or a tensor with one, such as `samples.count`. The
                later points are skipped, and give zeros.
            max_level: Replaces the field's `max_level` for this call: a value for each point, of shape (...) or
                (..., 1), or one for all. There is no derivative in it.

        Returns:
            `(values, gradient, laplacian)`, of shapes (..., O), (..., D) and (...). With `output=None` the last two are
            (..., O, D) and (..., O).

        Example:
            >>> import torch
            >>> from cupynn.torch import Field
            >>> field = Field(3, 1, network=cn.MLP(16, 1, "Tanh"))
            >>> [tuple(result.shape) for result in field.value_grad_laplacian(torch.rand(8, 3, device=field.device))]
            [(8, 1), (8, 3), (8,)]
        """
        return self._query(
            "value_grad_laplacian",
            x,
            params,
            count,
            max_level,
            output=output,
            axes=tuple(axes) if isinstance(axes, Iterable) else axes,
        )

    def value_grad_hessian(
        self,
        x: Tensor,
        params: Tensor | None = None,
        *,
        output: int | None = 0,
        count: Tensor | int | None = None,
        max_level: Tensor | float | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Evaluates the field, which has D inputs and O outputs, together with its gradient and Hessian in `x`.

        One output takes a single pass over D rows for each point, and so does training on it. A grid needs
        `interpolation="Cubic"`, and a network a smooth activation, for the Hessian to be continuous.

        Args:
            x: The points, as a floating-point tensor of shape (..., D) on the parameters' device.
            params: Parameters to use in place of the field's own, of shape (n_params,).
            output: Which output to differentiate, or None for all of them.
            count: How many of the points are in use, as an integer or a tensor with one, such as `samples.count`. The
                later points are skipped, and give zeros.
            max_level: Replaces the field's `max_level` for this call: a value for each point, of shape (...) or
                (..., 1), or one for all. There is no derivative in it.

        Returns:
            `(values, gradient, hessian)`, of shapes (..., O), (..., D) and (..., D, D). With `output=None` the last two
            are (..., O, D) and (..., O, D, D). The Hessian is exactly symmetric.

        Example:
            >>> import torch
            >>> from cupynn.torch import Field
            >>> field = Field(2, 1, network=cn.MLP(16, 1, "Tanh"))
            >>> [tuple(result.shape) for result in field.value_grad_hessian(torch.rand(8, 2, device=field.device))]
            [(8, 1), (8, 2), (8, 2, 2)]
        """
        return self._query("value_grad_hessian", x, params, count, max_level, output=output)

    def _query(
        self,
        name: str,
        x: Tensor,
        params: Tensor | None,
        count: Tensor | int | None,
        levels: Tensor | float | None,
        **options: Any,
    ) -> Any:
        if count is not None:
            options["count"] = count
        if levels is not None:
            options["levels"] = levels
        params, max_level = self.params if params is None else params, self._device_max_level
        if max_level is not None and isinstance(params, Tensor) and max_level.device != params.device:
            max_level = self._max_level_on(params.device, max_level.dtype)
        return module_query(self, name, self._spec, x, params, max_level, **options)

    def explain(self) -> str:
        """Says in which precision, and with which kernels, each kind of pass runs on this device. It compiles nothing.

        Returns:
            A table to print. It gives the reason wherever a pass cannot take the fastest path.

        Example:
            >>> from cupynn.torch import Field
            >>> Field(2, 3, network=cn.MLP(16, 1)).explain().splitlines()[0].split()
            ['Pass', 'Precision', 'Path', 'Why']
        """
        return explain(self._spec, self.params)

    def device_function(self, name: str) -> str:
        """Writes CUDA source with which any single thread of your own kernel can evaluate the field.

        It is the source of `cupynn.Field.device_function`, and its first lines say how to call it. Pass
        `cupy.from_dlpack(field.params.detach())` to the kernel, and launch that on PyTorch's stream.

        Args:
            name: A C identifier for the function. Each field in one kernel needs a name of its own.

        Returns:
            The source. Making it needs no GPU.

        Example:
            >>> from cupynn.torch import Field
            >>> print(Field(3, 1, network=cn.MLP(16, 1)).device_function("sdf").splitlines()[2])
            //   void sdf(const float* params, const float* x, float* y);
        """
        model = read(self._spec).model
        if self.params.dtype != DTYPES[model.dtype]:
            raise TypeError(f"this field's device function reads {model.dtype} parameters, got {self.params.dtype}")
        return device_function(model, name)

    def views(self, params: Tensor | None = None) -> dict[str, Tensor]:
        """Splits the parameters into each matrix, bias and grid level, by name. Write to one under `torch.no_grad()`.

        Args:
            params: Another tensor of shape (n_params,) to split, such as `params.grad`.

        Returns:
            A dict of views that share the memory of the flat tensor. "layer0.weight" has shape (outputs, inputs), with
            the inputs padded to a multiple of 16, and "grid0.level0" has (entries, n_features_per_level). A network
            that has them also gives "layer0.bias", "layer0.gain" and, for instance, "layer2.skip".

        Example:
            >>> from cupynn.torch import Field
            >>> {name: tuple(view.shape) for name, view in Field(2, 3, network=cn.MLP(32, 1)).views().items()}
            {'layer0.weight': (32, 16), 'layer1.weight': (3, 32)}
        """
        flat = self.params if params is None else params
        check_params(flat, self.n_params)
        return {
            name: flat[block.span].view(block.shape) for name, block in views.blocks(read(self._spec).model).items()
        }

    @property
    def max_level(self) -> float | None:
        """How many levels of each grid or `Planes` are in use, counted from the first. The others give zeros.

        Level l has the weight clip(max_level - l, 0, 1), so a fraction fades a level in. Assign a growing number for
        coarse-to-fine training, which compiles nothing, or None to use all levels. It is None for a field without
        levels. Pickles and `save` keep it, but `state_dict()` does not.
        """
        return self._max_level

    @max_level.setter
    def max_level(self, value: float | None) -> None:
        if self._device_max_level is None:
            if value is not None:
                raise ValueError("this field has no grid, so it has no max_level to set")
            return
        value = checks.max_level("max_level", self._n_levels if value is None else value)
        if value != self._max_level:
            self._device_max_level.fill_(value)  # In place, so that captured and compiled graphs see it.
            self._max_level = value

    def _max_level_on(self, device: torch.device, dtype: torch.dtype) -> Tensor | None:
        return None if self._max_level is None else torch.full((1,), self._max_level, dtype=dtype, device=device)

    def _apply(self, *args: Any, **kwargs: Any) -> Field:
        """Every method of a module that moves it ends here."""
        super()._apply(*args, **kwargs)
        if self._device_max_level is not None and self._device_max_level.device != self.device:
            self._device_max_level = self._max_level_on(self.device, self._device_max_level.dtype)
        return self

    @property
    def bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """The lowest and the highest corner of the domain, each with a number for each input, or None."""
        bounds = read(self._spec).model.bounds
        return bounds.corners if bounds else None

    @property
    def precision(self) -> str:
        """The name of the type in which a GPU multiplies the network's matrices."""
        return read(self._spec).model.precision

    @property
    def deterministic(self) -> bool:
        """Whether the field was asked to give the same gradients, bit for bit, on every run."""
        return read(self._spec).deterministic

    @property
    def device(self) -> torch.device:
        """The device of `params`."""
        return self.params.device

    def _config(self) -> dict[str, Any]:
        return read(self._spec).model.config

    def save(self, path: PathLike, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes the config and the parameters to a safetensors file, for `cupynn.torch.load` or `cupynn.load`.

        Args:
            path: The file to write, such as "field.safetensors".
            metadata: A dict that JSON can hold, by default `self.metadata`. It comes back as `field.metadata`.

        Example:
            >>> from cupynn.torch import Field
            >>> Field(2, 3, network=cn.MLP(16, 1)).save("field.safetensors", {"scene": "gear"})
            >>> cn.load("field.safetensors").metadata
            {'scene': 'gear'}
        """
        values = self.params.detach().to("cpu", DTYPES[read(self._spec).model.dtype]).numpy()
        field = array_field.Field._from_config(self._config(), "cpu", values, self.deterministic)
        field.max_level = self._max_level
        field.save(path, self.metadata if metadata is None else metadata)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(NO_TORCHSCRIPT)

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = read(state["_spec"]).model  # Refuses a newer format now, and not at the first call.
        super().__setstate__(state)
        owners.enrol(self)
        if self._device_max_level is not None:  # Earlier releases kept an integer.
            self._device_max_level = self._device_max_level.to(DTYPES[model.dtype])

    def extra_repr(self) -> str:
        config = self._config()
        parts = {"encoding": parse_encoding(config["encoding"]), "network": parse_network(config["network"])}
        settings = {**parts, "bounds": self.bounds, "precision": self.precision}
        named = [f"{key}={value!r}" for key, value in settings.items() if value]
        return ", ".join([str(self.n_input_dims), str(self.n_output_dims), *named])


def load(path: PathLike, device: DeviceLike = None) -> Field:
    """Reads a field file as a module. It runs no code from the file, and a damaged one raises `ValueError`.

    Args:
        path: A file that `save` wrote, on a `cupynn.Field` or a `cupynn.torch.Field`.
        device: A PyTorch device. By default the current CUDA device, or the CPU if PyTorch has no GPU.

    Returns:
        A `cupynn.torch.Field` with the saved config, parameters, `max_level` and `metadata`.

    Example:
        >>> from cupynn.torch import load
        >>> cn.Field(2, 3, network=cn.MLP(16, 1)).save("field.safetensors")
        >>> list(load("field.safetensors").state_dict())
        ['params']
    """
    target, saved = _resolve(device), array_field.load(path, "cpu")
    field = Field.__new__(Field)
    spec = describe(**saved._config(), deterministic=saved.deterministic)
    field._adopt(spec, torch.from_numpy(saved.params.numpy()).to(target))
    field.max_level, field.metadata = saved.max_level, saved.metadata
    return field


def _resolve(device: DeviceLike) -> torch.device:
    return default_device() if device is None else torch.device(device)
