"""Nested dicts, tuples, lists and named tuples. None is a tree with no leaves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

Tree = Any


def leaves(tree: Tree) -> list[Any]:
    if tree is None:
        return []
    if isinstance(tree, dict | tuple | list):
        return [leaf for child in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(child)]
    return [tree]


def rebuild(tree: Tree, new_leaves: Iterable[Any]) -> Tree:
    """The structure of `tree`, around other leaves."""
    return _rebuild(tree, iter(new_leaves))


def _rebuild(tree: Tree, supply: Iterator[Any]) -> Tree:
    if isinstance(tree, dict):
        items = {key: _rebuild(child, supply) for key, child in tree.items()}
        return defaultdict(tree.default_factory, items) if isinstance(tree, defaultdict) else type(tree)(items)
    if isinstance(tree, tuple | list):
        children = [_rebuild(child, supply) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return None if tree is None else next(supply)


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
