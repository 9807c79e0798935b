"""Tensors inside tuples, lists and dictionaries."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from plait.core.errors import InvalidArgument


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def flattened(tree: Any) -> tuple[list[Any], Hashable]:
    """Nested tuples' leaves, and the nesting as a key. Lists and dicts are leaves; None is not."""
    found: list[Any] = []
    return found, _structure(tree, found)


def _structure(part: Any, found: list[Any]) -> Any:
    # Not a closure: one that calls itself would keep the arrays alive until a garbage collection.
    if isinstance(part, tuple):
        return tuple([_structure(branch, found) for branch in part])
    if part is None:
        return None
    found.append(part)
    return Ellipsis


def in_order_of(model: Any, tree: Any) -> Any:
    """`tree` as nested tuples. A dict's values follow the key order of the same dict in `model`."""
    if isinstance(tree, dict):
        if not isinstance(model, dict) or not tree.keys() <= model.keys():
            wanted = f"the keys {list(model)}" if isinstance(model, dict) else "no dict"
            raise InvalidArgument(
                f"got a dict with the keys {list(tree)}; the results have {wanted}"
            )
        return tuple(in_order_of(branch, tree.get(key)) for key, branch in model.items())
    if not isinstance(tree, tuple | list):
        return tree
    branches = list(model) if isinstance(model, tuple | list) else []
    return tuple(map(in_order_of, branches + [None] * len(tree), tree))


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
