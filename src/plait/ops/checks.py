"""The types and checks that operator families share."""

from collections.abc import Callable
from typing import Any, TypeAlias

from plait.core import options
from plait.core.arrays import as_any_array
from plait.core.dtypes import FLOATS, DType, widened
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.graph import views
from plait.graph.autodiff import backpropagate
from plait.graph.nodes import Type, Value
from plait.graph.state import State
from plait.graph.trace import current, record

# A NumPy array, a DLPack tensor, a parameter or a traced value. Results are arrays or values.
Tensor: TypeAlias = Any
Blend: TypeAlias = tuple[Any, Any] | None
PerAxis: TypeAlias = int | tuple[int, ...] | list[int]
Padding: TypeAlias = int | tuple[Any, ...] | list[Any]
Pairs: TypeAlias = tuple[tuple[int, int], ...]


def type_of(who: str, tensor: Tensor) -> Type:
    known = tensor if isinstance(tensor, (Value, State)) else as_any_array(tensor, who)
    return Type(known.shape, known.dtype)


def float_type(who: str, **tensors: Value) -> DType:
    """The one float type that all the tensors have."""
    (first, reference), *others = tensors.items()
    if reference.dtype not in FLOATS:
        raise InvalidArgument(f"{who}: {first} is {reference.dtype}; it must be a float type")
    for name, tensor in others:
        if tensor.dtype != reference.dtype:
            raise InvalidArgument(
                f"{who}: {name} is {tensor.dtype} but {first} is {reference.dtype}; "
                "they must have the same type"
            )
    return reference.dtype


def expect_shape(who: str, name: str, tensor: Value, shape: Shape, reason: str) -> None:
    if tensor.shape != shape:
        raise InvalidArgument(
            f"{who}: {name} has shape {tensor.shape}; it must be {shape}, {reason}"
        )


def spatial_rank(who: str, name: str, shape: Shape) -> int:
    if not 3 <= len(shape) <= 5:
        raise InvalidArgument(
            f"{who}: {name} has shape {shape}; it must be (N, C, ...) with 1 to 3 spatial axes"
        )
    return len(shape) - 2


def padding_pairs(who: str, padding: Any, rank: int) -> Pairs:
    """(before, after) for each axis, from one integer, or one integer or pair per axis."""
    if not isinstance(padding, (tuple, list)):
        both = options.integer(who, "padding", padding, 0)
        return ((both, both),) * rank
    if len(padding) != rank:
        raise InvalidArgument(
            f"{who}: padding is {padding}; it must be one integer, or one integer or "
            f"(before, after) pair for each of the {rank} spatial axes"
        )
    pairs = (options.integers(who, "padding", axis, 2, least=0) for axis in padding)
    return tuple((before, after) for before, after in pairs)


def only(grads: Any) -> Value:
    """The gradient of an operator's first result, where no other result has one."""
    grad: Value = grads[0]
    return grad


def parameter_type(who: str, x: Value, **parameters: Value) -> DType:
    """The one type of some parameters: that of `x`, or float32 beside 16-bit data."""
    dtype = float_type(who, **parameters)
    if dtype not in (x.dtype, widened(x.dtype)):
        float_type(who, x=x, **parameters)
    return dtype


def axis_number(who: str, axis: Any, shape: Shape) -> int:
    if not shape:
        raise InvalidArgument(f"{who}: x has shape (); it needs at least one axis")
    return options.integer(who, "axis", axis, -len(shape), len(shape) - 1) % len(shape)


def pulled_back(who: str, forward: Callable[..., Value], dy: Value, *inputs: Value) -> list[Value]:
    """Records the gradients of `forward`'s inputs, given `dy`. Public backward operators use it."""
    trace = current()
    sources = [record(views.Alias(), value) for value in inputs]
    start = len(trace.nodes)
    y = forward(*sources)
    float_type(who, dy=dy, x=y)
    expect_shape(who, "dy", dy, y.shape, "like the forward result")
    found = backpropagate(trace.nodes[start:], [(y, dy)], sources)
    return [
        views.full(x.shape, 0, x.dtype) if grad is None else grad
        for x, grad in zip(inputs, found, strict=True)
    ]
