"""Nested dicts, tuples, lists and named tuples. None is a tree with no leaves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

Tree = Any
# A tree without its leaves: None, _LEAF, or a container's (constructor, keys or None, layouts of its children).
Layout = Any

_LEAF = "*"
_CONTAINERS = dict, tuple, list


def flatten(tree: Tree, subclasses: bool = True) -> tuple[list[Any], Layout]:
    """The leaves, depth first, and the layout from which `unflatten` makes the tree again.

    With `subclasses=False`, a subclass of dict, tuple or list is a leaf unless it is a named tuple. Trees of the same
    shape then have layouts that are equal and hashable.
    """
    found: list[Any] = []
    return found, _walk((tree,), found, subclasses)[0]


def _walk(nodes: Iterable[Tree], found: list[Any], subclasses: bool) -> tuple[Layout, ...]:
    """Takes siblings together, so that a leaf costs no call: `Trainer.step` flattens its arguments every time."""
    layouts: list[Layout] = []
    for node in nodes:
        kind: Any = type(node)
        if node is None:
            layouts.append(None)
        elif not (isinstance(node, _CONTAINERS) and (subclasses or kind in _CONTAINERS or hasattr(kind, "_make"))):
            found.append(node)
            layouts.append(_LEAF)
        elif isinstance(node, dict):
            kind = partial(defaultdict, node.default_factory) if isinstance(node, defaultdict) else kind
            layouts.append((kind, tuple(node), _walk(node.values(), found, subclasses)))
        else:
            layouts.append((kind, None, _walk(node, found, subclasses)))
    return tuple(layouts)


def unflatten(layout: Layout, new_leaves: Iterable[Any]) -> Tree:
    return _build(layout, iter(new_leaves))


def _build(layout: Layout, supply: Iterator[Any]) -> Tree:
    if layout is None:
        return None
    if layout is _LEAF:
        return next(supply)
    kind, keys, layouts = layout
    children = [_build(child, supply) for child in layouts]
    if keys is not None:
        return kind(dict(zip(keys, children, strict=True)))
    return kind._make(children) if hasattr(kind, "_make") else kind(children)


def paths(layout: Layout, prefix: str = "") -> list[str]:
    """The keys and indices that lead to each leaf, as in "layers.0". A tree that is one leaf has an empty path."""
    if layout is None:
        return []
    if layout is _LEAF:
        return [prefix]
    _, keys, layouts = layout
    named = enumerate(layouts) if keys is None else zip(keys, layouts, strict=True)
    return [path for key, child in named for path in paths(child, f"{prefix}.{key}" if prefix else str(key))]


def leaves(tree: Tree) -> list[Any]:
    return flatten(tree)[0]


def rebuild(tree: Tree, new_leaves: Iterable[Any]) -> Tree:
    """The structure of `tree`, around other leaves."""
    return unflatten(flatten(tree)[1], new_leaves)


def structure(tree: Tree) -> Tree:
    """`tree` without its leaves, for keeping after they are freed."""
    return rebuild(tree, ["*"] * len(leaves(tree)))


def matching_leaves(model: Tree, tree: Tree, name: str) -> list[Any]:
    """What `tree` holds at each leaf of `model`. A None in `tree` stands for None at every leaf below it."""
    if tree is None or model is None:
        return [None] * len(leaves(model))
    if isinstance(model, dict) and isinstance(tree, dict) and model.keys() == tree.keys():
        return [leaf for key in model for leaf in matching_leaves(model[key], tree[key], name)]
    if isinstance(model, tuple | list) and isinstance(tree, tuple | list) and len(model) == len(tree):
        return [leaf for part, child in zip(model, tree, strict=True) for leaf in matching_leaves(part, child, name)]
    if isinstance(model, dict | tuple | list) or isinstance(tree, dict | tuple):
        raise ValueError(f"expected {name} with the structure {structure(model)}, got {structure(tree)}")
    return [tree]
