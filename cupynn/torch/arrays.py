"""Makes a function of cupynn's arrays into a differentiable function of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cupynn.autodiff import determinism, transforms
from cupynn.autodiff.array import Array
from cupynn.autodiff.ops import conversion
from cupynn.common import trees
from cupynn.torch import backend, batching, internals, queue
from cupynn.torch.batching import Tensors

Flat = Callable[..., list[Array]]  # From arrays to a list of arrays.


def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turns a function of `cupynn.Array`s into a function of tensors, which PyTorch can differentiate repeatedly.

    Gradients reach only the tensors among the arguments. Anything but a first plain `backward` runs `function` again,
    so it must give the same results each time: pass random numbers in as arguments.

    Args:
        function: Takes and returns arrays, which may be nested in dicts, tuples and lists. Other values pass through.

    Returns:
        A function with tensors in place of those arrays. It needs at least one tensor, and all on one device.
        `function` gets arrays that share their memory, except that bfloat16 is copied to float32.

    Example:
        >>> import torch
        >>> from cupynn.torch import wrap
        >>> @wrap
        ... def energy(x):
        ...     return cn.sum(x**2)
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> energy(x).backward()
        >>> x.grad.tolist()
        [2.0, 4.0]
    """

    @functools.wraps(function, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        inputs, with_inputs = _split((args, kwargs), Tensor)
        _check(inputs)
        with_outputs: list[Callable[[Sequence[Any]], Any]] = []

        def flat(*arrays: Array) -> list[Array]:
            positional, named = with_inputs(arrays)
            outputs, rebuild = _split(function(*positional, **named), Array)
            with_outputs[:] = [rebuild]
            return outputs

        outputs = _apply(flat, inputs)
        return with_outputs[0](outputs)

    return torch.compiler.disable(wrapped)


def _split(tree: Any, kind: type) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves of that kind, and a function that puts others in their places. It keeps none of them alive."""
    leaves, structure = trees.leaves(tree), trees.structure(tree)
    others = [None if isinstance(leaf, kind) else leaf for leaf in leaves]

    def rebuild(replacements: Sequence[Any]) -> Any:
        supply = iter(replacements)
        return trees.rebuild(structure, [next(supply) if other is None else other for other in others])

    return [leaf for leaf in leaves if isinstance(leaf, kind)], rebuild


def _check(inputs: Sequence[Tensor]) -> None:
    if not inputs:
        raise TypeError("expected at least one tensor among the arguments of a wrapped function, got none")
    for tensor in inputs:
        if tensor.device != inputs[0].device:
            raise ValueError(f"expected tensors on one device, got {inputs[0].device} and {tensor.device}")


@dataclass(eq=False)
class _Wrapped:
    function: Flat
    traced: list[int]  # The inputs that the forward pass records a tape for.
    pull: Callable[..., Any] | None = None  # That tape.


def _apply(function: Flat, inputs: Sequence[Tensor]) -> Tensors:
    records = torch.is_grad_enabled() and not internals.may_be_transformed()
    traced = [index for index, tensor in enumerate(inputs) if records and tensor.requires_grad]
    return WrappedCall.apply(_Wrapped(function, traced), *inputs)


def _partial(function: Flat, inputs: Sequence[Array], places: Sequence[int]) -> Flat:
    """`function` of only the inputs at `places`."""

    def of_some(*some: Array) -> list[Array]:
        replaced = dict(zip(places, some, strict=True))
        return function(*[replaced.get(place, array) for place, array in enumerate(inputs)])

    return of_some


def _spread(count: int, places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    found = dict(zip(places, values, strict=True))
    return [found.get(place) for place in range(count)]


def _places(flags: Sequence[Any]) -> list[int]:
    return [place for place, flag in enumerate(flags) if flag is not None and flag is not False]


class WrappedCall(torch.autograd.Function):
    """Its derivatives are functions of arrays too, and are wrapped in turn."""

    @staticmethod
    def forward(wrapped: _Wrapped, *inputs: Tensor) -> Tensors:
        if internals.is_intercepted() or not backend.are_plain(inputs):
            raise RuntimeError("a wrapped function needs plain tensors, and cannot be traced or exported")
        with _on_current_stream(inputs[0]), determinism.request(torch.are_deterministic_algorithms_enabled()):
            arrays = [conversion.from_dlpack(backend.with_memory(tensor).detach()) for tensor in inputs]
            if wrapped.traced:
                of_traced = _partial(wrapped.function, arrays, wrapped.traced)
                results, wrapped.pull = transforms.vjp(of_traced, *[arrays[place] for place in wrapped.traced])
            else:
                results = wrapped.function(*arrays)
            return _unshared(list(map(_as_tensor, results)), inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.wrapped, ctx.floating = inputs[0], [tensor.is_floating_point() for tensor in output]
        ctx.set_materialize_grads(False)
        # The tape may read the outputs' memory, so autograd must notice a write to that too.
        ctx.save_for_backward(*inputs[1:], *output)
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        batching.refuse_batched_gradients(cotangents)
        wrapped, needed, n_outputs = ctx.wrapped, ctx.needs_input_grad[1:], len(cotangents)
        inputs, present = ctx.saved_tensors[: len(needed)], _places(cotangents)
        seeds, pull = [seed for seed in cotangents if seed is not None], wrapped.pull
        if not seeds:
            return (None,) * (1 + len(inputs))
        if not internals.may_keep_graph():
            wrapped.pull = None
        if pull and not (torch.is_grad_enabled() or any(map(_has_tangent, inputs))):
            gradients = _apply(lambda *arrays: list(pull(_spread(n_outputs, present, arrays))), seeds)
            return None, *_spread(len(inputs), wrapped.traced, gradients)
        wanted, function, count = _places(internals.wanted_gradients(ctx, needed)), wrapped.function, len(inputs)

        def pullback(*arrays: Array) -> list[Array]:
            of_wanted = _partial(function, arrays[:count], wanted)
            _, pull = transforms.vjp(of_wanted, *[arrays[place] for place in wanted])
            return list(pull(_spread(n_outputs, present, arrays[count:])))

        return None, *_spread(count, wanted, _apply(pullback, [*inputs, *seeds]))

    @staticmethod
    def jvp(ctx: Any, _wrapped: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        batching.refuse_batched_gradients(tangents)
        function, count, present = ctx.wrapped.function, len(tangents), _places(tangents)

        def pushforward(*arrays: Array) -> list[Array]:
            of_moving = _partial(function, arrays[:count], present)
            return transforms.jvp(of_moving, [arrays[place] for place in present], arrays[count:])[1]

        results = _apply(pushforward, [*ctx.saved_tensors, *[t for t in tangents if t is not None]])
        return tuple([result if floating else None for result, floating in zip(results, ctx.floating, strict=True)])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], wrapped: _Wrapped, *inputs: Tensor) -> tuple[Tensors, int]:
        if not info.batch_size:
            raise ValueError("a wrapped function cannot be mapped over an axis of length 0")
        return batching.map_slices(
            lambda *some: _apply(wrapped.function, some), inputs, in_dims[1:], info.batch_size
        ), 0


def _as_tensor(array: Array) -> Tensor:
    if array.dtype.kind == "b":  # PyTorch 2.1 cannot take booleans through DLPack.
        return torch.from_dlpack(array.astype("uint8")).view(torch.bool)
    return torch.from_dlpack(array)


def _has_tangent(tensor: Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _unshared(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensors:
    """Copies each output that is a view of an input or of an earlier output, since autograd cannot know that it is."""
    kept = list(inputs)
    for output in outputs:
        kept.append(output.clone() if any(_overlap(output, other) for other in kept) else output)
    return tuple(kept[len(inputs) :])


def _overlap(one: Tensor, other: Tensor) -> bool:
    if not (one.data_ptr() and other.data_ptr()):
        return False
    a, b = one.untyped_storage(), other.untyped_storage()
    return a.data_ptr() < b.data_ptr() + b.nbytes() and b.data_ptr() < a.data_ptr() + a.nbytes()


@contextmanager
def _on_current_stream(tensor: Tensor) -> Iterator[None]:
    """Makes the tensor's device current, and its current stream CuPy's too. Backward runs on a thread of its own."""
    if not tensor.is_cuda:
        yield
        return
    target = queue.current(tensor)
    assert target is not None
    from cupynn.runtime import leases

    with torch.cuda.device(tensor.device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a wrapped function allocates from CuPy's pool, so a CUDA graph cannot capture it")
        with leases.foreign_stream(target.stream, tensor.device.index):
            yield
