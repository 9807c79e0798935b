"""Tensors inside tuples, lists and dictionaries."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def flattened(tree: Any) -> tuple[list[Any], Hashable]:
    """The arguments in nested tuples, where all else but None is a leaf; and their structure."""
    found: list[Any] = []

    def visit(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple([visit(branch) for branch in part])
        found.extend(() if part is None else [part])
        return None if part is None else Ellipsis

    return found, visit(tree)


def several(tree: Any) -> tuple[Any, ...]:
    """A tuple as it is, and anything else as a tuple of one."""
    return tree if isinstance(tree, tuple) else (tree,)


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
