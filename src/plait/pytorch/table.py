"""The table of rules, each of which writes some of ATen's operators in Plait's.

A rule's parameters are named as in the operator's schema, except that the first tensor is `x`.
One rule serves all overloads. An option that it does not name must have its default.

A size may be a `FreeSize`. A rule must record the same for that as for the plain number.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from plait import ops
from plait.core.dtypes import DType
from plait.core.errors import Unsupported
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.ops.checks import Tensor
from plait.ops.shape import constant

F = TypeVar("F", bound=Callable[..., Any])

# What the tracer does around a rule:
#   plain      nothing
#   promoting  casts the tensors to the result's type, widened
#   comparing  casts the tensors to the type in which they meet
#   viewing    takes the rule's result for the lenses of a view, or for those of several
#   raw        passes itself and the stand-ins, for a rule that writes to its inputs
Kind: TypeAlias = Literal["plain", "promoting", "comparing", "viewing", "raw"]
# The tracer supplies these: the type of the first result, a function that gives the seed and offset
# of new random numbers, and itself.
SUPPLIED = "dtype", "draw", "tracer"
# These change no value. The type is that of the result, to which every rule's result is cast.
_HARMLESS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_HARMLESS |= {"cudnn_enable", "cudnn_enabled", "implicit"}


class AtenRule(NamedTuple):
    function: Callable[..., Any]
    kind: Kind
    parameters: Collection[str]
    required: set[str]
    takes_the_rest: bool

    def arguments(self, op: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those that the function takes. `given` has the operator's, by their names."""
        taken = {}
        for argument in op._schema.arguments:
            if argument.is_out:
                continue
            name, default = argument.name, argument.default_value
            value = given.get(name, default)
            name = "x" if name in ("self", "input") else name
            if name in self.parameters or self.takes_the_rest:
                taken[name] = value
            elif name not in _HARMLESS and value is not default and not _is_same(value, default):
                raise Unsupported(f"with the option {name}")
        if not self.required <= {*taken, *SUPPLIED}:
            raise Unsupported("in this form")
        return taken


def _is_same(value: Any, default: Any) -> bool:
    return type(value) in (bool, int, float, str, list) and bool(value == default)


# By the operator's name, without its overload.
RULES: dict[str, AtenRule] = {}


def rule(*names: str, kind: Kind = "plain") -> Callable[[F], F]:
    """Adds a rule. With no names, it is for the operator that the function is named after."""

    def add(function: F) -> F:
        parameters = inspect.signature(function).parameters
        takes_the_rest = any(own.kind == own.VAR_KEYWORD for own in parameters.values())
        named = (own for own in parameters.values() if own.kind != own.VAR_KEYWORD)
        required = {own.name for own in named if own.default is own.empty}
        entry = AtenRule(function, kind, set(parameters), required, takes_the_rest)
        RULES.update(dict.fromkeys(names or [function.__name__.strip("_")], entry))
        return function

    return add


def is_tensor(x: Any) -> bool:
    return isinstance(x, Value | State)


def as_type(x: Any, dtype: DType) -> Tensor:
    """A tensor in that type. A number becomes one of shape ()."""
    if not is_tensor(x):
        return constant(x, dtype)
    return x if x.dtype == dtype else x.astype(dtype)


def axis_of(dim: int, x: Tensor) -> int:
    return dim % max(len(x.shape), 1)


def along(x: Tensor, axis: int, index: Any) -> Tensor:
    return ops.slice(x, (*[slice(None)] * axis, index))


def counting(count: Any) -> Tensor:
    """0, 1, 2 and so on. `count` may be a free size."""
    return ops.cumsum(ops.broadcast_to(np.ones((), np.int64), (count,))) - 1


def counting_along(x: Tensor, axis: int) -> Tensor:
    """Each element's position along an axis, in a shape that broadcasts with x."""
    return counting(x.shape[axis]).reshape(x.shape[axis], *[1] * (len(x.shape) - axis - 1))


def with_gradient_of(value: Tensor, source: Tensor) -> Tensor:
    """`value`, through which gradients flow to `source` unchanged."""
    zero = source - ops.stop_gradient(source)
    return ops.stop_gradient(value) + ops.where(ops.equal(zero, 0), zero, 0)
