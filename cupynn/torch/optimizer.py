"""Our Adam as one of PyTorch's optimizers: its settings, its state and its checks. `adam_step.py` takes the step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cupynn.common import checks
from cupynn.common.notices import Notices
from cupynn.runtime.primitive import VECTOR_BYTES
from cupynn.torch import adam_step, owners, queue
from cupynn.training.optimizers import adam
from cupynn.training.settings import below_one, non_negative

_FOREIGN_SWITCHES = "amsgrad", "maximize", "decoupled_weight_decay"  # A state_dict of PyTorch's Adam brings them.
_MOST_RECOMPILES = 4  # In consecutive steps, before a warning.


class Adam(torch.optim.Optimizer):
    """Adam that passes over a table's entries whose gradient is zero, as `cupynn.Adam` and tiny-cuda-nn's do.

    Such an entry keeps its value, its moments and its own step count, so a large table costs little more than reading
    its gradient. The tables are those of `cupynn.torch.Field` and of the tinycudann drop-in. Their networks, and all
    other parameters, take every step.

    Args:
        params: Parameters of float32 or float64, or dicts that give groups of them their own settings.
        lr: The learning rate. A captured CUDA graph sees later changes only if this is a tensor on the GPU.
        betas: The decays of the running means of the gradient and of its square, each from 0 to below 1.
        eps: Added to the root of that second mean, before the mean is corrected for its bias.
        weight_decay: Adds this multiple of a parameter to its gradient, wherever the parameter takes the step.

    Example:
        >>> import torch
        >>> from cupynn.torch import Adam, Field
        >>> field = Field(3, 1, cn.HashGrid(n_levels=2, base_resolution=4), cn.MLP(16, 1))
        >>> optimizer = Adam(field.parameters(), lr=1e-2, betas=(0.9, 0.99), eps=1e-15)
        >>> field(torch.rand(8, 3, device=field.device)).mean().backward()
        >>> optimizer.step()
        >>> sorted(optimizer.state[field.params])
        ['exp_avg', 'exp_avg_sq', 'step']
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._forget()
        for group in self.param_groups:
            _settings(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickling and `load_state_dict` end here."""
        super().__setstate__(state)
        self._forget()
        for group in self.param_groups:
            for key in "fused", "capturable":  # From PyTorch's Adam. They would make a later load cast the counts.
                group.pop(key, None)
            for params in group["params"]:
                if self.state.get(params):
                    _restore(self.state[params], params, _settings(group))

    def _forget(self) -> None:
        self._specs: dict[Tensor, str | None] = {}
        self._clocks: dict[torch.device, Tensor] = {}
        self._latest: dict[int, tuple[adam.Adam, int]] = {}  # A group's settings, and for how many steps they changed.
        self._notices = Notices()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. It never waits for a GPU.

        Args:
            closure: A function that computes the loss and its gradients, and is called first.

        Returns:
            What `closure` returned, or None.

        Example:
            >>> import torch
            >>> from cupynn.torch import Adam
            >>> weight = torch.nn.Parameter(torch.ones(()))
            >>> Adam([weight], lr=0.25).step(lambda: weight.square().backward())
            >>> round(weight.item(), 3)
            0.75
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            groups = [self._prepare(index, group) for index, group in enumerate(self.param_groups)]  # May refuse.
            for rate, tasks in groups:
                adam_step.take(rate, tasks, self._clocks)
        return loss

    def _prepare(self, index: int, group: dict[str, Any]) -> tuple[float | Tensor, list[adam_step.Task]]:
        settings, tasks = _settings(group), []
        for params in group["params"]:
            if params.grad is None or not params.numel():
                continue
            _check(params, params.grad)
            if params not in self._specs:
                self._specs[params] = owners.spec_of(params)
            state = _restore(self.state[params], params, settings)
            tasks.append(adam_step.Task(settings, self._specs[params], params, params.grad, state))
        before, changes = self._latest.get(index, (settings, 0))
        self._latest[index] = settings, (changes := 0 if before is settings else changes + 1)
        if changes > _MOST_RECOMPILES and any(queue.current(task.weights) for task in tasks):
            self._notices.warn(
                "recompiling",
                "Adam compiles a kernel whenever betas, eps or weight_decay change, and they change in every step; "
                "give OneCycleLR or CyclicLR cycle_momentum=False",
            )
        return group["lr"], tasks


def _settings(group: dict[str, Any]) -> adam.Adam:
    """Checks a group. Its learning rate is not among the settings, since those are compiled into the kernel."""
    rate, betas = group["lr"], group["betas"]
    if not isinstance(rate, Tensor):
        non_negative("lr", rate)
    elif rate.numel() != 1 or not rate.is_floating_point():
        raise checks.refusal("lr", "a number, or a floating-point tensor with one element", rate)
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise checks.refusal("betas", "two numbers", betas)
    for switch in filter(group.get, _FOREIGN_SWITCHES):
        raise ValueError(f"cupynn's Adam has no {switch}; use torch.optim for that")
    return _checked_settings(*betas, group["eps"], group["weight_decay"])


@lru_cache(maxsize=256)
def _checked_settings(beta1: float, beta2: float, eps: float, weight_decay: float) -> adam.Adam:
    decay = non_negative("weight_decay", weight_decay)
    betas = below_one("betas[0]", beta1), below_one("betas[1]", beta2)
    return adam.Adam(1.0, *betas, non_negative("eps", eps), decay, non_matrix_l2_reg=decay)


def _check(params: Tensor, gradient: Tensor) -> None:
    """A kernel reads raw memory, and an assignment to `.data` may have changed either tensor."""
    for tensor in params, gradient:
        if tensor.dtype not in adam_step.NUMPY_DTYPES or tensor.layout is not torch.strided:
            raise TypeError(f"expected dense tensors of float32 or float64, got {tensor.dtype} in {tensor.layout}")
        if not (tensor.is_cuda or tensor.is_cpu) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"expected plain tensors on the CPU or a GPU, got {type(tensor).__name__} on {tensor.device}"
            )
    if _form(gradient) != _form(params):
        raise ValueError(f"expected a gradient like its parameter, {_form(params)}, got {_form(gradient)}")


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % VECTOR_BYTES


def _restore(state: dict[str, Any], params: Tensor, settings: adam.Adam) -> dict[str, Tensor]:
    """Makes the state what the kernel takes. It may be new, loaded, or left behind by a move of the parameters."""
    shape, device = params.shape, params.device
    for key, dtype in adam_step.state_dtypes(settings, params.dtype).items():
        value = state.get(key)
        if isinstance(value, Tensor) and _form(value) == (shape, dtype, device) and _is_aligned(value):
            continue
        if params.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("take one step of Adam before capturing it, or every replay would reset its state")
        with torch.inference_mode(False):
            value = torch.as_tensor(0 if value is None else value, device=device)
            if value.ndim and value.shape != shape:
                raise ValueError(f"expected Adam's {key} of shape {tuple(shape)}, got {tuple(value.shape)}")
            if key == "step":
                value = _as_counts(value, dtype)
            state[key] = torch.empty(shape, dtype=dtype, device=device).copy_(value)
    return state


def _as_counts(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernel's counts are unsigned, and stop at their largest value. They are kept as signed integers' bits."""
    if steps.dtype is dtype:
        return steps
    counts = steps.long()  # PyTorch's Adam has one for the whole tensor, as a float.
    if steps.dtype in (torch.int16, torch.int32):
        counts %= 2 ** torch.iinfo(steps.dtype).bits
    return counts.clamp(0, 2 ** torch.iinfo(dtype).bits - 1)
