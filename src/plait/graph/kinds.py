"""The kinds of operator that the graph's passes tell apart."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from plait.core.arrays import Array
from plait.core.dtypes import FLOAT64, HALVES, INT64, DType, widened
from plait.core.errors import InvalidArgument
from plait.core.layout import Order, Shape
from plait.graph.formula import FormulaRecorder, Term
from plait.graph.nodes import Gradients, Node, Op, Type, Value
from plait.graph.trace import current, record, record_all


class Composite(Op):
    """Has a gradient rule of its own, but runs as simpler operators."""

    def infer(self, *inputs: Any, **_: Any) -> Sequence[Type]:
        """By default there is one result, with the shape and type of the first input."""
        return [inputs[0].type]

    @abstractmethod
    def expand(self, *inputs: Any, **_: Any) -> Sequence[Value]:
        """Records the operators that compute the results."""


class Elementwise(Op):
    """Each result element is a formula of the same element of each input. Inputs broadcast."""

    in_place: ClassVar[bool] = True

    @abstractmethod
    def formula(self, *terms: Any) -> Term | Sequence[Term]: ...

    def check(self, *inputs: Any, **_: Any) -> None:
        """Refuses inputs of the wrong type."""

    @property
    def repeated(self) -> "Elementwise | None":
        """For a gradient of (dy, x): the forward operator, if it does most of that one's work."""
        return None

    def terms(self, inputs: Sequence[Term]) -> Sequence[Term]:
        """The results, computed in the widened type and rounded once to the first input's."""
        return [term.cast(inputs[0].dtype) for term in self.wide_terms(inputs)]

    def wide_terms(self, inputs: Sequence[Term]) -> Sequence[Term]:
        results = self.formula(*(term.widen() for term in inputs))
        return [results] if isinstance(results, Term) else results

    def infer(self, *inputs: Value) -> Sequence[Type]:
        if not current().is_expanding:
            self.check(*inputs)
        shape = broadcast_shape(self.name, [value.shape for value in inputs])
        recorder = FormulaRecorder()
        terms = [recorder.input(n, value.dtype) for n, value in enumerate(inputs)]
        return [Type(shape, term.dtype) for term in self.terms(terms)]


@dataclass(frozen=True)
class Map(Elementwise):
    """A formula with no gradient: a part of a composite, or of an optimiser's update.

    Its results keep the types that the formula gives them.
    """

    function: Callable[..., Term | Sequence[Term]]
    constants: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return self.function.__name__.lstrip("_")

    def formula(self, *terms: Any) -> Term | Sequence[Term]:
        return self.function(*terms, *self.constants)

    def terms(self, inputs: Sequence[Term]) -> Sequence[Term]:
        return self.wide_terms(inputs)


@dataclass(frozen=True)
class Cast(Elementwise):
    """Converts to `dtype`. With the same type, it is the copy that changes a layout."""

    dtype: DType
    is_smooth = True

    def formula(self, x: Term) -> Term:
        return x.cast(self.dtype)

    def terms(self, inputs: Sequence[Term]) -> Sequence[Term]:
        return [self.formula(*inputs)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return grads


class Narrow(Cast):
    """The cast with which mixed precision begins."""

    name = "cast"


class Anchor(Op):
    """An operator with kernels of its own, such as convolution. Elementwise work fuses into them.

    Its results have one shape. The kernels take and give float32 in place of 16-bit floats.
    """

    # Whether 16-bit inputs give float32 results.
    widens: ClassVar[bool] = False
    # Whether it multiplies its two inputs, which matrix units can do.
    is_product: ClassVar[bool] = False
    # If not, its kernels store their results themselves, which may then differ in shape.
    takes_an_epilogue: ClassVar[bool] = True

    def matrix_type(self, inputs: Sequence[Value]) -> DType | None:
        """The 16-bit type to which a product's inputs may be rounded for matrix units."""
        return next((x.dtype for x in inputs if self.is_product and x.dtype in HALVES), None)

    def suits_matrix_units(self, node: Node) -> bool:
        return self.is_product

    def on_bfloat16(self) -> "Anchor":
        """The operator for data that is bfloat16, whose accuracy may allow more rounding."""
        return self

    def input_order(self, inputs: Sequence[Value], position: int) -> Order | None:
        """The memory order that the kernels want an input in, if they care."""
        return None

    @abstractmethod
    def output_order(self, given: Order, wanted: Order | None) -> Order:
        """The results' memory order. The first input's is `given`; the caller's is `wanted`."""

    def model_of(self, result: int) -> int:
        """The input whose memory order is `given` for a result, if it takes no epilogue."""
        return 0

    def fuses_reduction(self, axes: tuple[int, ...], shape: Shape) -> bool:
        """Whether the kernels can reduce their results over `axes` as they make them."""
        return False


Reducer: TypeAlias = Literal[
    "sum", "product", "max", "moments", "exponentials", "integer_sum", "integer_max"
]


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces each input over `axes`, which the results lack, in a fixed order.

    The integer reducers take and give int64, and the others give float64. "moments" gives two
    results: the mean, and the variance with divisor n. So does "exponentials": the maximum, and the
    sum of e**(x - maximum) less 1, which keeps the small terms.
    """

    reducers: tuple[Reducer, ...]
    axes: tuple[int, ...]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        shape = tuple(size for axis, size in enumerate(inputs[0].shape) if axis not in self.axes)
        return [
            Type(shape, INT64 if name.startswith("integer") else FLOAT64)
            for name in self.reducers
            for _ in range(2 if name in ("moments", "exponentials") else 1)
        ]


# Makes a context manager that must be entered for each run of a plan.
Hold: TypeAlias = Callable[[], AbstractContextManager[object]]
# Makes a Hold from the plan's host operators that share this guard, and from "cpu" or "cuda".
Guard: TypeAlias = Callable[[Sequence["Host"], str], Hold]


class Host(Op):
    """An operator that runs in Python, between two stretches of a plan's compiled code."""

    # Whether its inputs and results must be dense and row-major.
    is_dense: ClassVar[bool] = False
    # Whether its results are its leading inputs, in the same memory.
    passes_inputs: ClassVar[bool] = False

    @property
    def guard(self) -> Guard | None:
        return None

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fills `outputs`. All the arrays are views of the plan's memory, valid during the call."""


def mapped(function: Callable[..., Any], *inputs: Any, constants: tuple[Any, ...] = ()) -> Value:
    """Records `function`, a formula with one result, on tensors."""
    return record(Map(function, constants), *inputs)


def sums(axes: Sequence[int], *inputs: Value) -> tuple[Value, ...]:
    """Records the float64 sum of each input over `axes`, all in one pass."""
    return record_all(Reduce(tuple("sum" for _ in inputs), tuple(axes)), *inputs)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else record(Cast(dtype), x)


def wide(x: Value) -> Value:
    return cast(x, widened(x.dtype))


def added(parts: Sequence[Value]) -> Value:
    """Adds the parts from first to last. 16-bit parts are widened to float32 first."""
    return sum(map(wide, parts[1:]), wide(parts[0]))


def broadcast_shape(who: str, shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InvalidArgument(
            f"{who}: shapes {' and '.join(map(str, shapes))} do not broadcast; counted from the "
            "last axis, sizes must be equal or 1, and their product at most 2**56"
        ) from None
