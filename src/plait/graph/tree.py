"""Tensors inside tuples, lists and dictionaries."""

from collections.abc import Callable, Iterable
from typing import Any


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def rebuilt(tree: Any, new_leaves: Iterable[Any]) -> Any:
    """`tree` with its leaves replaced, in order."""
    supply = iter(new_leaves)
    return mapped(lambda _: next(supply), tree)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to each leaf. None and plain integers are not leaves."""
    if tree is None or type(tree) is int:
        return tree
    if isinstance(tree, dict):
        return {key: mapped(function, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        branches = [mapped(function, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return function(tree)
