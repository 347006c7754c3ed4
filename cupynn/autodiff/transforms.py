"""Derivatives of functions. They nest to any order, and take arrays or trees of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cupynn.autodiff import views
from cupynn.autodiff.array import Array
from cupynn.autodiff.ops import conversion, creation, inplace
from cupynn.autodiff.tape import (
    Arrays,
    Derivatives,
    ForwardTrace,
    Leaf,
    ReverseTrace,
    Trace,
    Tracer,
    backward,
    detach,
    outline,
    thread,
)
from cupynn.common import trees
from cupynn.common.trees import Tree
from cupynn.runtime.device import CPU

Function = Callable[..., Any]

_seen: set[object] = set()  # The code of the functions that have been differentiated. Their kernels are compiled.


def stop_gradient(tree: Tree) -> Tree:
    """Makes arrays constants for every enclosing transform. It copies nothing.

    Args:
        tree: An array, or nested dicts, tuples and lists of arrays.

    Returns:
        The same structure and values. No derivative flows through them.

    Example:
        >>> float(cn.grad(lambda x: x * cn.stop_gradient(x))(3.0))
        3.0
    """
    return trees.rebuild(tree, [detach(leaf) if isinstance(leaf, Array) else leaf for leaf in trees.leaves(tree)])


def _arrays(leaves: list[Any], context: Tree) -> list[Array]:
    """Numbers and host data go to the device of the first Array in `context`."""
    if all([type(leaf) in (Array, Tracer) for leaf in leaves]):
        return leaves
    device = next((leaf.device for leaf in trees.leaves(context) if isinstance(leaf, Array)), None)
    return [conversion.as_array(leaf, device) for leaf in leaves]


def _differentiable(tree: Tree, context: Tree) -> list[Array]:
    arrays = _arrays(trees.leaves(tree), context)
    for array in arrays:
        if array.dtype.kind != "f":
            raise TypeError(f"can only differentiate with respect to floats, got an array of {array.dtype}")
    return arrays


def matching(models: Arrays, given: Sequence[Any], name: str) -> Derivatives:
    """Tangents or cotangents for `models`, with their dtypes and devices. None stays None."""
    pairs = zip(models, given, strict=True)
    arrays = [
        None if x is None or like.dtype.kind != "f" else conversion.asarray(x, like.dtype, like.device)
        for like, x in pairs
    ]
    for model, array in zip(models, arrays, strict=True):
        if array is not None and array.shape != model.shape:
            raise ValueError(f"expected {name} of shape {model.shape}, got {array.shape}")
    return arrays


def filled(models: Arrays, derivatives: Derivatives) -> list[Array]:
    return [creation.zeros_like(model) if x is None else x for model, x in zip(models, derivatives, strict=True)]


def _split_aux(trace: Trace, result: Any, has_aux: bool) -> tuple[Tree, tuple[Tree, ...]]:
    if not has_aux:
        return result, ()
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"with has_aux=True, expected the function to return a pair, got {type(result).__name__}")
    return result[0], (trees.rebuild(result[1], trace.unbox(trees.leaves(result[1]))[0]),)


class Recording:
    """One run of `function(arguments)` on the tape, where `arguments` has the given `structure` around `inputs`."""

    def __init__(
        self, function: Function, structure: Tree, inputs: Arrays, *, has_aux: bool = False, sinks: Arrays = ()
    ) -> None:
        self.leaves = [Leaf(sink) for sink in sinks] or [Leaf() for _ in inputs]
        self.inputs, self.layout = [outline(array) for array in inputs], trees.flatten(structure)[1]
        with ReverseTrace() as trace:
            tracers = [Tracer(array, trace, leaf) for array, leaf in zip(inputs, self.leaves, strict=True)]
            result, self.aux = _split_aux(trace, function(trees.unflatten(self.layout, tracers)), has_aux)
            leaves, layout = trees.flatten(result)
            self.outputs, self.sources = trace.unbox(_arrays(leaves, inputs))
        self.value = trees.unflatten(layout, self.outputs)

    def pull(self, cotangents: Derivatives, *, release: bool) -> Derivatives:
        gradients = backward(self.sources, cotangents, release=release)
        return [gradients.get(leaf) for leaf in self.leaves]

    def gradients(self) -> Derivatives:
        """Those of a scalar result. The tape is gone afterwards."""
        value = self.value
        if not isinstance(value, Array) or value.shape or value.dtype.kind != "f":
            found = f"{value.dtype} of shape {value.shape}" if isinstance(value, Array) else type(value).__name__
            raise TypeError(f"a gradient needs a function that returns one float scalar, got {found}")
        return self.pull([creation.ones_like(value)], release=True)

    def as_arguments(self, gradients: Derivatives) -> Tree:
        return trees.unflatten(self.layout, filled(self.inputs, gradients))


@functools.lru_cache(maxsize=64)
def _places(argnums: int | tuple[int, ...], count: int) -> tuple[int, ...]:
    if not all(-count <= position < count for position in views.as_integers(argnums)):
        raise TypeError(f"argnums is {argnums}, but the function got {count} positional argument(s)")
    return views.as_axes(argnums, count)


def record(function: Function, argnums: Any, has_aux: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
    """A run whose inputs are the tuple of the arguments at `argnums`."""
    places = _places(argnums if type(argnums) is int else views.as_integers(argnums), len(args))

    def with_chosen(chosen: Sequence[Tree]) -> Any:
        replaced = dict(zip(places, chosen, strict=True))
        return function(*[replaced.get(place, arg) for place, arg in enumerate(args)], **kwargs)

    chosen = tuple([args[place] for place in places])
    return Recording(with_chosen, chosen, _differentiable(chosen, args), has_aux=has_aux)


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Makes a function that returns both the result of `function` and its gradient.

    Args:
        function: Returns one float scalar, of shape (). The arguments to differentiate are float arrays or numbers, or
            nested dicts, tuples and lists of them.
        argnums: The position of the argument to differentiate. A sequence of positions gives a tuple of gradients.
        has_aux: Whether `function` returns `(scalar, aux)`, where `aux` is anything else that you want back.

    Returns:
        A function with the same arguments, which returns `(value, gradient)`, or `((value, aux), gradient)` with
        `has_aux`. A gradient has the structure and the shapes of its argument.

    Example:
        >>> def loss(weights, x):
        ...     return cn.sum((weights["scale"] * x) ** 2)
        >>> value, gradient = cn.value_and_grad(loss)({"scale": 3.0}, cn.ones(2))
        >>> float(value), float(gradient["scale"])
        (18.0, 12.0)
    """
    views.as_integers(argnums)  # A wrong type is refused now, and not at the first call.

    code = getattr(function, "__code__", type(function))

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        if code not in _seen:
            _seen.add(code)
            with next((each.device for each in trees.leaves(args) if isinstance(each, Array)), CPU).compiling_ahead():
                return differentiated(*args, **kwargs)
        recording = record(function, argnums, has_aux, args, kwargs)
        gradients = recording.as_arguments(recording.gradients())
        value = (recording.value, *recording.aux) if has_aux else recording.value
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return differentiated


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Makes a function that returns the gradient of `function`. Apply it again for a higher derivative.

    Args:
        function: Returns one float scalar, of shape (). The arguments to differentiate are float arrays or numbers, or
            nested dicts, tuples and lists of them.
        argnums: The position of the argument to differentiate. A sequence of positions gives a tuple of gradients.
        has_aux: Whether `function` returns `(scalar, aux)`, where `aux` is anything else that you want back.

    Returns:
        A function with the same arguments, which returns the gradient, or `(gradient, aux)` with `has_aux`. A gradient
        has the structure and the shapes of its argument.

    Example:
        >>> cn.grad(lambda x: cn.sum(x**2))(cn.asarray([1.0, 2.0])).numpy().tolist()
        [2.0, 4.0]
        >>> float(cn.grad(cn.grad(lambda x: x**3))(2.0))
        12.0
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return differentiated


def vjp(function: Function, *args: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """Runs a function, and prepares its vector-Jacobian product (reverse mode).

    Args:
        function: Returns an array of any shape, or nested dicts, tuples and lists of arrays.
        *args: Its arguments, which are all differentiated: float arrays or numbers, nested in the same way.
        has_aux: Whether `function` returns `(result, aux)`, where `aux` is anything else that you want back.

    Returns:
        `(result, pull)`, or `(result, pull, aux)` with `has_aux`. `pull(cotangent)` takes a gradient in the result,
        with the result's structure and shapes, and returns a tuple with the gradient in each argument. You may call it
        any number of times.

    Example:
        >>> y, pull = cn.vjp(cn.square, cn.asarray([1.0, 2.0]))
        >>> (gradient,) = pull(cn.asarray([1.0, 10.0]))
        >>> y.numpy().tolist(), gradient.numpy().tolist()
        ([1.0, 4.0], [2.0, 40.0])
    """
    recording = Recording(lambda traced: function(*traced), args, _differentiable(args, args), has_aux=has_aux)

    def pull(cotangent: Tree) -> tuple[Tree, ...]:
        given = trees.matching_leaves(recording.value, cotangent, "a cotangent")
        return recording.as_arguments(recording.pull(matching(recording.outputs, given, "a cotangent"), release=False))

    return recording.value, pull, *recording.aux


def jvp(function: Function, args: Sequence[Tree], tangents: Sequence[Tree], has_aux: bool = False) -> tuple[Any, ...]:
    """Runs a function together with its derivative in one direction (forward mode).

    Args:
        function: Returns an array of any shape, or nested dicts, tuples and lists of arrays.
        args: A tuple of its arguments: float arrays or numbers, nested in the same way.
        tangents: The direction, as a tuple with the structure and shapes of `args`. None stands for a zero.
        has_aux: Whether `function` returns `(result, aux)`, where `aux` is anything else that you want back.

    Returns:
        `(result, derivative)`, or `(result, derivative, aux)` with `has_aux`. The derivative is shaped like the result.

    Example:
        >>> y, slope = cn.jvp(cn.square, (cn.asarray([1.0, 2.0]),), (cn.ones(2),))
        >>> y.numpy().tolist(), slope.numpy().tolist()
        ([1.0, 4.0], [2.0, 4.0])
    """
    if not isinstance(args, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            f"expected tuples of arguments and tangents, got {type(args).__name__} and {type(tangents).__name__}"
        )
    inputs = _differentiable(args, (args, tangents))
    directions = matching(inputs, trees.matching_leaves(args, tangents, "tangents"), "a tangent")
    with ForwardTrace() as trace:
        tracers = [x if t is None else Tracer(x, trace, t) for x, t in zip(inputs, directions, strict=True)]
        result, aux = _split_aux(trace, function(*trees.rebuild(args, tracers)), has_aux)
        outputs, derivatives = trace.unbox(_arrays(trees.leaves(result), inputs))
    return trees.rebuild(result, outputs), trees.rebuild(result, filled(outputs, derivatives)), *aux


def accumulate_gradients(function: Function, leaves: Arrays, sinks: Arrays) -> Array:
    """Returns the scalar `function(*leaves)`, and adds each leaf's gradient to its sink in place."""
    if [leaf.shape for leaf in leaves] != [sink.shape for sink in sinks]:
        raise ValueError(f"expected sinks of shapes {[x.shape for x in leaves]}, got {[x.shape for x in sinks]}")
    arguments = tuple(leaves)
    recording = Recording(lambda traced: function(*traced), arguments, _differentiable(arguments, ()), sinks=sinks)
    for sink, gradient in zip(sinks, recording.gradients(), strict=True):
        if gradient is not None:
            (thread.runner or inplace).accumulate(sink, gradient)
    return recording.value
