"""Passing Plait's free sizes through PyTorch, as its symbolic numbers.

A `torch.SymInt` hands all its arithmetic to a node. PyTorch's own nodes reason with SymPy, which
takes many seconds for a deep network. These only compute on `FreeSize`s.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from plait.stored.sizes import FreeSize, larger, plain, smaller

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "mod", "neg", "pos", "abs"]},
    **{name: getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]},
    **dict.fromkeys(["truediv", "int_truediv", "float_truediv"], operator.truediv),
    **dict.fromkeys(["floordiv", "int_floordiv"], operator.floordiv),
    **dict.fromkeys(["pow", "pow_by_natural", "float_pow"], operator.pow),
    **dict.fromkeys(["and_", "sym_and", "bitwise_and"], operator.and_),
    **dict.fromkeys(["or_", "sym_or", "bitwise_or"], operator.or_),
    **dict.fromkeys(["trunc", "sym_int"], math.trunc),
    "floor": math.floor,
    "ceil": math.ceil,
    "round": lambda x, digits=None: round(x) if digits is None else round(float(x), digits),
    "sym_not": lambda x: x == 0,
    "sym_float": lambda x: x * 1.0,
    "sym_sqrt": lambda x: x**0.5,
    "sym_max": larger,
    "sym_min": smaller,
    "sym_ite": lambda condition, a, b: a if condition else b,
    "sym_sum": lambda _, terms: sum(term.number for term in terms),
    "is_integer": lambda x: x % 1 == 0,
    "clone": lambda x: x,
}
# Each of these asks for the value itself, which makes it a condition of the graph.
_GUARDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["guard_int", "int_"], int),
    "guard_float": float,
    **dict.fromkeys(["guard_bool", "bool_", "expect_true", "guard_size_oblivious"], bool),
    **dict.fromkeys(["guard_or_false", "guard_or_true"], bool),
}


class _SizeNode:
    """`number` is a `FreeSize`, or a plain number."""

    shape_env = None

    def __init__(self, number: Any) -> None:
        self.number, self.hint = number, plain(number)
        self.constant = None if isinstance(number, FreeSize) else number

    def __getattr__(self, name: str) -> Any:
        if name in _GUARDS:
            return lambda *place: _GUARDS[name](self.number)
        if name in _ARITHMETIC:
            return functools.partial(self._combined, _ARITHMETIC[name])
        if name.startswith("wrap_"):
            return _SizeNode
        raise AttributeError(f"a free size has no {name}")

    def _combined(self, function: Callable[..., Any], *others: Any) -> _SizeNode:
        return _SizeNode(function(self.number, *(getattr(x, "number", x) for x in others)))

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return self.constant is not None

    def is_symbolic(self) -> bool:
        return self.constant is None

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> Any:
        return self.constant

    def statically_known_true(self, *place: Any) -> bool:
        return bool(self.constant)

    def __repr__(self) -> str:
        return repr(self.hint)

    str = _graph_repr = __repr__


def as_symint(size: Any) -> Any:
    return torch.SymInt(_SizeNode(size)) if isinstance(size, FreeSize) else size


def as_size(number: Any) -> Any:
    """The `FreeSize` behind a symbolic number. Anything else stays as it is."""
    return number.node.number if isinstance(number, _SYMBOLIC) else number
