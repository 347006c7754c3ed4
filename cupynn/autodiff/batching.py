"""`vmap`: a trace whose boxes hide a leading axis. Each operation says how it runs on a whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cupynn.autodiff import views
from cupynn.autodiff.array import Array
from cupynn.autodiff.ops import conversion, shapes, structure
from cupynn.autodiff.tape import Arrays, Operation, Trace, TraceError, Tracer, bind, detach, thread
from cupynn.common import trees
from cupynn.common.trees import Tree
from cupynn.runtime.device import Memory, Shape


class NotMappable(TraceError):
    """Code that needs one member's values met a whole batch."""


class Member(Tracer):
    """Stands for each slice of `value` along its leading axis."""

    __slots__ = ()

    def __init__(self, value: Array, trace: Trace) -> None:
        super().__init__(value, trace, True)
        self.shape = value.shape[1:]

    @property
    def memory(self) -> Memory:
        self.trace.check_running()
        raise NotMappable(
            "under vmap this array has another value for each member of the batch, so it cannot be used outside "
            "cupynn's operations (in an if, as a number, by NumPy or DLPack, or by writing in place); see cupynn.where"
        )

    def detached(self) -> Array:
        value = detach(self.value)
        return self if value is self.value else Member(value, self.trace)


class BatchTrace(Trace):
    """With `draws_apart`, each member gets random numbers of its own."""

    def __init__(self, size: int, draws_apart: bool = False) -> None:
        super().__init__()
        self.size, self.draws_apart = size, draws_apart

    def check_running(self) -> None:
        if not self.running:
            raise TraceError("this array escaped from a function under vmap; return it from that function")

    def process(self, operation: Operation, inputs: Arrays) -> tuple[Array, ...]:
        values, links = self.unbox(inputs)
        mapped = [link is not None for link in links]
        outputs = operation.batched(self.size, values, mapped)
        if outputs is None:
            outputs = looped(lambda *slices: bind(operation, *slices), self.size, values, mapped)
        return tuple([Member(output, self) for output in outputs])

    def leading(self, array: Array) -> Array:
        """Unboxed, with the batch's axis even if it is the same for every member."""
        (value,), (link,) = self.unbox([array])
        return structure.all_mapped(self.size, [value], [link is not None])[0]


def looped(function: Callable[..., Tree], size: int, values: Sequence[Any], mapped: Sequence[bool]) -> Tree:
    """Calls `function` on each slice of the `mapped` values, and stacks the arrays among its results."""
    if not size:  # One made-up member shows the results' shapes.
        one = [structure.sum_to(x, (1, *x.shape[1:])) if has else x for x, has in zip(values, mapped, strict=True)]
        result = looped(function, 1, one, mapped)
        return trees.rebuild(result, [x[:0] if isinstance(x, Array) else x for x in trees.leaves(result)])
    results = [function(*[x[i] if has else x for x, has in zip(values, mapped, strict=True)]) for i in range(size)]
    columns = zip(*map(trees.leaves, results), strict=True)
    return trees.rebuild(results[0], [structure.stack(xs, 0) if isinstance(xs[0], Array) else xs[0] for xs in columns])


def vectorised(function: Callable[..., Tree], size: int, values: Sequence[Any], mapped: Sequence[bool]) -> Tree:
    """As `looped`, in one call."""
    with BatchTrace(size) as trace:
        result = function(*[Member(x, trace) if has else x for x, has in zip(values, mapped, strict=True)])
        return trees.rebuild(result, [trace.leading(x) if isinstance(x, Array) else x for x in trees.leaves(result)])


def for_each_member(draw: Callable[[Shape], Array], shape: Shape) -> Array:
    """Random numbers of that shape, and other ones for each member of any `vmap` that is running."""
    traces = [trace for trace in thread.traces if isinstance(trace, BatchTrace) and trace.draws_apart]
    return functools.reduce(Member, traces, draw((*[trace.size for trace in traces], *shape)))


def _axes_of(axes: Tree, tree: Tree, name: str) -> list[int | None]:
    """One for each leaf of `tree`. A number or None in `axes` stands for all the leaves below that place."""
    if not isinstance(axes, dict | tuple | list):
        return [None if axes is None else views.as_integers(axes)[0]] * len(trees.leaves(tree))
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        return [axis for key in tree for axis in _axes_of(axes[key], tree[key], name)]
    if isinstance(axes, tuple | list) and isinstance(tree, tuple | list) and len(axes) == len(tree):
        return [axis for pair in zip(axes, tree, strict=True) for axis in _axes_of(*pair, name)]
    raise ValueError(f"expected {name} to be a number or to match {trees.structure(tree)}, got {axes}")


def _moved_first(leaf: Any, axis: int, beside: Sequence[Any]) -> Array:
    array = leaf if isinstance(leaf, Array) else conversion.asarray(leaf, device=conversion.common_device(beside))
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"cannot map over axis {axis} of shape {array.shape}; give that argument None in in_axes")
    return shapes.moveaxis(array, axis, 0)


def vmap(function: Callable[..., Any], in_axes: Tree = 0, out_axes: Tree = 0) -> Callable[..., Any]:
    """Makes a function that applies `function` to each slice of its arguments, and stacks the results.

    `function` runs once, and each operation in it handles the whole batch. Each slice draws its own random numbers.

    Args:
        function: Takes and returns arrays, or nested dicts, tuples and lists of them.
        in_axes: The axis to map over in every argument, or a tuple with an entry for each positional argument. None
            passes that argument whole. An entry may be nested as its argument is. Keyword arguments use axis 0.
        out_axes: Where the results get the mapped axis, in the same form. None is for a result that does not vary.

    Returns:
        A function with the same arguments.

    Example:
        >>> scale = cn.vmap(lambda vector, factor: factor * vector / cn.sum(vector), in_axes=(0, None))
        >>> scale(cn.asarray([[1.0, 3.0], [2.0, 2.0]]), 4).tolist()
        [[1.0, 3.0], [2.0, 2.0]]
    """

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, layout = trees.flatten((args, kwargs))
        axes = _axes_of(in_axes, args, "in_axes") + _axes_of(0, kwargs, "in_axes")
        batches = {at: _moved_first(leaves[at], axis, leaves) for at, axis in enumerate(axes) if axis is not None}
        sizes = [batch.shape[0] for batch in batches.values()]
        if not sizes or min(sizes) != max(sizes):
            found = sorted(set(sizes)) or "none to map over"
            raise ValueError(f"expected arguments whose mapped axes have one size, got {found}")
        with BatchTrace(sizes[0], draws_apart=True) as trace:
            members = [Member(batches[at], trace) if at in batches else leaf for at, leaf in enumerate(leaves)]
            inner_args, inner_kwargs = trees.unflatten(layout, members)
            result = function(*inner_args, **inner_kwargs)
            pairs = zip(trees.leaves(result), _axes_of(out_axes, result, "out_axes"), strict=True)
            device = next(iter(batches.values())).device
            return trees.rebuild(result, [_stacked(trace, leaf, axis, device) for leaf, axis in pairs])

    return mapped


def _stacked(trace: BatchTrace, leaf: Any, axis: int | None, device: Any) -> Any:
    if axis is not None:
        array = leaf if isinstance(leaf, Array) else conversion.asarray(leaf, device=device)
        return shapes.moveaxis(trace.leading(array), 0, axis)
    if isinstance(leaf, Array) and trace.unbox([leaf])[1] != [None]:
        raise ValueError("out_axes is None for a result that differs between the members of the batch")
    return leaf
