"""Functions that bring their own derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cupynn.autodiff.array import Array
from cupynn.autodiff.batching import BatchTrace, Member, NotMappable, looped, vectorised
from cupynn.autodiff.ops import conversion, creation, reductions
from cupynn.autodiff.tape import (
    Arrays,
    Derivatives,
    DerivativeTrace,
    Operation,
    Trace,
    TraceError,
    Tracer,
    latest_trace,
    outline,
)
from cupynn.autodiff.transforms import Recording, filled, matching
from cupynn.common import trees
from cupynn.common.trees import Tree
from cupynn.runtime.device import Device


class custom_vjp:
    """Decorates a function whose derivative you give with `defvjp`, instead of having its body traced.

    Use it around a kernel of your own, or for a derivative that is more stable than the traced one.

    Args:
        function: A function of arrays, or of nested dicts, tuples and lists of them. Every array that needs a
            gradient must be a positional argument.

    Example:
        >>> @cn.custom_vjp
        ... def cube(x):
        ...     return x * x * x
        >>> cube.defvjp(lambda x: (cube(x), x), lambda x, cotangent: (3 * x**2 * cotangent,))
        >>> float(cn.grad(cube)(2.0))
        12.0
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", "the function")
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """Sets the function's derivative.

        Higher derivatives and `jvp` work too, if both rules are written with cupynn's operations or other `custom_vjp`
        functions, and `backward` is linear in its cotangent.

        Args:
            forward: Takes the function's arguments and returns `(result, residuals)`. The residuals are whatever
                `backward` will need.
            backward: Takes `(residuals, cotangent)`, where the cotangent is the gradient in the result and has its
                shape. It returns a tuple with the gradient of each positional argument, or None for a zero.

        Example:
            Rounding, with the gradient passed straight through:

            >>> quantise = cn.custom_vjp(cn.round)
            >>> quantise.defvjp(lambda x: (quantise(x), None), lambda _, cotangent: (cotangent,))
            >>> value, slope = cn.value_and_grad(quantise)(1.75)
            >>> float(value), float(slope)
            (2.0, 1.0)
        """
        self._rules = forward, backward

    def __call__(self, *args: Tree, **kwargs: Any) -> Tree:
        leaves = trees.leaves(args)
        trace = latest_trace(leaves)
        if trace is None:
            return self._function(*args, **kwargs)
        if isinstance(trace, BatchTrace):
            return self._map(trace, args, kwargs)
        if self._rules is None:
            raise TraceError(f"{self._name} is a custom_vjp with no derivative; call its defvjp(forward, backward)")
        assert isinstance(trace, DerivativeTrace)
        forward, backward = self._rules
        inputs, links = trace.unbox(leaves)
        returned = forward(*trees.rebuild(args, inputs), **kwargs)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"expected the forward rule of {self._name} to return a pair: the result and residuals")
        result, residuals = returned
        if _leaks(returned, trace):
            raise TraceError(f"{self._name} uses a differentiated array that is not among its positional arguments")
        device = next(leaf.device for leaf in inputs if isinstance(leaf, Array) and leaf.dtype.kind == "f")
        outputs = [_output(leaf, device) for leaf in trees.leaves(result)]
        rule = _Rule(
            self._name,
            backward,
            residuals,
            trees.rebuild(args, _outlines(inputs)),
            trees.rebuild(result, _outlines(outputs)),
        )
        return trees.rebuild(result, trace.record(rule, inputs, links, outputs))

    def _map(self, trace: BatchTrace, args: tuple[Tree, ...], kwargs: dict[str, Any]) -> Tree:
        """The function and its rules, each over the whole batch, make another `custom_vjp` for the earlier traces."""
        values, links = trace.unbox(trees.leaves(args))
        mapped = [link is not None for link in links]

        def over_batch(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *leaves: _mapped(
                lambda *slices: function(*trees.rebuild(args, slices), **kwargs), trace.size, leaves, mapped
            )

        def backward(residuals: Tree, cotangent: Tree) -> list[Array | None]:
            def pull(*slices: Any) -> list[Any]:
                gradients = own_backward(*trees.rebuild((residuals, cotangent), slices))
                return trees.matching_leaves(args, gradients, f"gradients from {self._name}")

            leaves = trees.leaves((residuals, cotangent))
            gradients = _mapped(pull, trace.size, leaves, [isinstance(leaf, Array) for leaf in leaves])
            pairs = zip(gradients, mapped, strict=True)
            return [g if has or not isinstance(g, Array) else reductions.sum(g, 0) for g, has in pairs]

        whole = custom_vjp(over_batch(self._function))
        whole._name = self._name
        if self._rules:
            own_forward, own_backward = self._rules
            whole.defvjp(over_batch(own_forward), backward)
        result = whole(*values)
        if _leaks(result, trace):
            raise TraceError(
                f"under vmap, {self._name} draws random numbers or uses a mapped array that is not among its "
                "positional arguments; pass those values as positional arguments"
            )
        return trees.rebuild(result, [Member(x, trace) if isinstance(x, Array) else x for x in trees.leaves(result)])


def _leaks(result: Tree, trace: Trace) -> bool:
    """Whether a function whose arguments were taken out of `trace` has met it, or a later one, by another way."""
    latest = latest_trace(trees.leaves(result))
    return latest is not None and latest.level >= trace.level


def _mapped(function: Callable[..., Tree], size: int, values: Sequence[Any], mapped: Sequence[bool]) -> Tree:
    """A user's own kernel cannot see a batch, so it is launched for one member at a time."""
    try:
        return vectorised(function, size, values, mapped)
    except NotMappable:
        return looped(function, size, values, mapped)


def _output(leaf: Any, device: Device) -> Array:
    return leaf if isinstance(leaf, Array) else conversion.asarray(leaf, device=device)


def _outlines(leaves: Sequence[Any]) -> list[Any]:
    return [outline(leaf) if isinstance(leaf, Array) else "*" for leaf in leaves]


def _traces(array: Array) -> set[Trace]:
    """Those that differentiate it."""
    if not isinstance(array, Tracer):
        return set()
    return _traces(array.value) | ({array.trace} if isinstance(array.trace, DerivativeTrace) else set())


class _Rule(Operation):
    """The derivative of one call. `args` and `result` hold outlines."""

    def __init__(self, name: str, backward: Callable[..., Any], saved: Tree, args: Tree, result: Tree) -> None:
        self.name, self.backward, self.saved, self.args, self.result = name, backward, saved, args, result

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        return [leaf for leaf in trees.leaves(self.saved) if isinstance(leaf, Array)], ()

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        cotangents = filled(trees.leaves(self.result), cotangents)
        returned = self.backward(self.saved, trees.rebuild(self.result, cotangents))
        if not isinstance(returned, tuple | list) or len(returned) != len(self.args):
            raise TypeError(
                f"expected the backward rule of {self.name} to return a tuple of {len(self.args)} gradient(s)"
            )
        given = trees.matching_leaves(self.args, returned, f"gradients from {self.name}")
        gradients = [
            matching([model], [gradient], f"a gradient from {self.name}")[0] if want else None
            for model, gradient, want in zip(trees.leaves(self.args), given, wanted, strict=True)
        ]
        self._check_traced(cotangents, gradients)
        return gradients

    def _check_traced(self, cotangents: Arrays, gradients: Derivatives) -> None:
        """A gradient is linear in the cotangents, so a trace that sees all of them must see it too."""
        seen = [_traces(cotangent) for cotangent in cotangents if cotangent.dtype.kind == "f"]
        if any(gradient is not None and set.intersection(*seen) - _traces(gradient) for gradient in gradients):
            raise TraceError(
                f"cannot differentiate the backward rule of {self.name}: a gradient that it returns does not depend on "
                "its cotangent; write it with cupynn's operations or another custom_vjp, and return None for a zero"
            )

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Derivatives) -> Derivatives:
        """The backward rule is a linear map, and its own gradient is the transpose."""
        wanted = [tangent is not None for tangent in tangents]
        floats = [position for position, output in enumerate(outputs) if output.dtype.kind == "f"]
        directions: list[Array | None] = []

        def pulled(varied: Arrays) -> list[Array]:
            cotangents = dict(zip(floats, varied, strict=True))
            gradients = self.reverse((), (), [cotangents.get(at) for at in range(len(outputs))], wanted)
            directions.extend(t for t, gradient in zip(tangents, gradients, strict=True) if gradient is not None)
            return [gradient for gradient in gradients if gradient is not None]

        origin = [creation.zeros_like(outputs[position]) for position in floats]
        if not origin:
            return [None] * len(outputs)
        pushed = dict(zip(floats, Recording(pulled, origin, origin).pull(directions, release=True), strict=True))
        return [pushed.get(position) for position in range(len(outputs))]
