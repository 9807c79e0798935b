"""Values, the operators that make them, and the graphs that they form."""

from __future__ import annotations

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeAlias

import numpy as np

from plait.core.dtypes import DType
from plait.core.errors import InvalidArgument, Unsupported
from plait.core.layout import Order, Shape
from plait.graph.syntax import Syntax, calls


class Type(NamedTuple):
    shape: Shape
    dtype: DType


class Value(Syntax):
    """A tensor while a function is traced: a shape and a type, but no data."""

    __slots__ = ("dtype", "order", "shape", "trace")

    def __init__(self, shape: Shape, dtype: DType, trace: object) -> None:
        self.shape, self.dtype, self.trace = shape, dtype, trace
        self.order: Order | None = None  # Its memory order, if that is fixed from outside.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {self.shape})"

    def _needs_data(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArgument(
            f"{self!r} has no data: the function is traced once, before any array is seen. "
            "Use Plait's operators on it, and branch only on shapes and types"
        )

    __bool__ = __array__ = __float__ = __int__ = __index__ = __iter__ = _needs_data
    __hash__ = object.__hash__

    # Values are told apart by `is`. Sets and dicts do that by themselves, and lists do not.
    def __eq__(self, other: object) -> Any:
        return calls("equal")(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return calls("not_equal")(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no axis, and so no length")
        return self.shape[0]


# The operators refuse a list. Python would call it unequal, and the plan would use that False.
_COMPARABLE = int, float, list, np.generic, np.ndarray, Syntax
Gradients: TypeAlias = Sequence["Value | None"]


class Op(ABC):
    """An operator with its options. Subclasses are frozen dataclasses, so they serve as keys."""

    # Whether an eager call may write its result over one of its inputs.
    in_place: ClassVar[bool] = False
    # The input whose memory order an eager call gives its results.
    leading_input: ClassVar[int] = 0
    # Whether it only picks elements of its inputs, as a maximum does, and so rounds nothing.
    selects: ClassVar[bool] = False
    # Whether it only does arithmetic, so that inputs a rounding apart serve it equally well.
    is_smooth: ClassVar[bool] = False
    # Names for the results after the first, such as "argmax", which `Plan.graph` shows.
    saved_state: ClassVar[tuple[str, ...]] = ()

    @property
    def name(self) -> str:
        """The name that errors and `Plan.explain` use."""
        return _snake_case(type(self).__name__)

    @property
    def keeps_denormals(self) -> bool:
        """Whether a plan with this operator must run with full IEEE arithmetic."""
        return False

    @abstractmethod
    def infer(self, *inputs: Any, **_: Any) -> Sequence[Type]:
        """Checks the inputs, and returns the types of the results."""

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        """Records the gradient of each input, given `grads`, the gradients of the results.

        The caller drops the gradients that it does not need, and casts each to its input's type.
        """
        raise Unsupported(f"{self.name}: this operator has no gradient")

    @property
    def has_gradient(self) -> bool:
        return type(self).gradient is not Op.gradient

    def on_integers(self, x: Any, *others: Any) -> Sequence[Value] | None:
        """Records it for a first input that is `Scaled` by one number, if that saves work."""
        return None

    def index_limits(self, node: Node) -> Iterable[IndexLimit]:
        """The integer inputs whose range a plan must check before it runs."""
        return ()

    def flops(self, node: Node) -> int:
        """The multiplications and additions of a product, by the plain algorithm."""
        return 0

    def refuse(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self.name}: {problem}")


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().lstrip("_")


class Recipe(NamedTuple):
    """A public operator that checks its inputs and records nodes, each with its own gradient rule.

    It is called as `function(name, *options, *inputs)`, with the optional inputs as `keywords`.
    `in_place`, `leading_input` and `selects` mean what they do in `Op`.
    """

    name: str
    function: Callable[..., Value | Sequence[Value]]
    options: tuple[Any, ...] = ()
    in_place: bool = False
    leading_input: int = 0
    selects: bool = False
    keywords: tuple[str, ...] = ()


class IndexLimit(NamedTuple):
    """Every element of `value` must be at least 0 and below `limit`, or else `ignored`."""

    who: str
    value: Value
    limit: int
    ignored: int | None = None


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    # The traced operator that this node is a part of.
    label: str = ""
    # The node whose gradient rule recorded this one.
    forward: Node | None = None
    # The path of the layer that recorded this node or its `forward` node. "" is the whole model.
    layer: str | None = None

    def place_of(self, result: Value) -> int:
        return next(n for n, value in enumerate(self.outputs) if value is result)


@dataclass(frozen=True, eq=False)
class Dataflow:
    """A graph, its nodes in running order. An update pairs a state input with its next value."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    updates: tuple[tuple[Value, Value], ...] = ()
    # Once it is expanded: the values that may stay unrounded, and those that may not. See `loose`.
    loose: frozenset[Value] = frozenset()
    exact: frozenset[Value] = frozenset()

    def pruned(self) -> Dataflow:
        """Without the nodes that no output or update needs."""
        needed = {*self.outputs, *(new for _, new in self.updates)}
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return Dataflow(self.inputs, tuple(reversed(kept)), self.outputs, self.updates)

    def fingerprint(self) -> Hashable:
        """Equal for graphs that do the same work."""
        values = [*self.inputs, *(value for node in self.nodes for value in node.outputs)]
        number = {value: n for n, value in enumerate(values)}.__getitem__
        return (
            tuple(value.type for value in self.inputs),
            tuple((node.op, node.layer, *map(number, node.inputs)) for node in self.nodes),
            tuple(map(number, self.outputs)),
            tuple((number(old), number(new)) for old, new in self.updates),
        )
