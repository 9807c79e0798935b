"""The matrix product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from plait.core.dtypes import widened
from plait.core.errors import InvalidArgument
from plait.core.layout import Order, row_major
from plait.graph import views
from plait.graph.call import call, call_all, places
from plait.graph.kinds import Anchor, broadcast_shape, cast
from plait.graph.nodes import Gradients, Node, Recipe, Type, Value
from plait.graph.scaled import Scaled
from plait.graph.trace import record
from plait.ops.checks import Blend, Tensor, float_type, only, pulled_back
from plait.ops.conv_passes import Conv, Geometry
from plait.ops.quantized import integer_product


@dataclass(frozen=True)
class Matmul(Anchor):
    """(..., M, K) times (..., K, N), with equal leading axes."""

    widens: ClassVar[bool] = True
    is_product: ClassVar[bool] = True
    is_smooth = True

    def infer(self, a: Value, b: Value) -> Sequence[Type]:
        return [Type((*a.shape[:-1], b.shape[-1]), widened(a.dtype))]

    def flops(self, node: Node) -> int:
        return 2 * node.outputs[0].size * node.inputs[0].shape[-1]

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return wanted if wanted and wanted[-1] >= len(given) - 2 else row_major(len(given))

    def on_integers(self, x: Scaled, *others: Value) -> Sequence[Value] | None:
        def multiply(a: Value, b: Value) -> Value:
            return record(Conv(Geometry()), a, transposed(b))

        return integer_product(multiply, x, others[0], 1) if others[0].ndim == 2 else None

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (a, b), dy = node.inputs, only(grads)
        return [record(self, dy, transposed(b)), record(self, transposed(a), dy)]


def transposed(x: Value) -> Value:
    return record(views.Transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)), x)


def _matmul(who: str, a: Value, b: Value) -> Value:
    dtype = float_type(who, a=a, b=b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise InvalidArgument(
            f"{who}: a has shape {a.shape} and b {b.shape}; they must be (..., M, K) and "
            "(..., K, N) with the same K"
        )
    batch = broadcast_shape(who, [a.shape[:-2], b.shape[:-2]])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if b.ndim == 2 and a.ndim > 2:
        # One matrix for the whole batch: a single product, whose gradient for b needs no more.
        a, batch = views.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), ()
    a = views.reshape(a, (1, *a.shape)) if a.ndim == 1 else a
    b = views.reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    a, b = (views.broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return views.reshape(cast(record(Matmul(), a, b), dtype), shape)


def _matmul_backward(who: str, a: Value, b: Value, dy: Value) -> Sequence[Value]:
    return pulled_back(who, lambda a, b: _matmul(who, a, b), dy, a, b)


def matmul(a: Tensor, b: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """a @ b, by NumPy's rules: leading axes broadcast, and a vector is one row or one column."""
    return call(Recipe("matmul", _matmul), a, b, out=out, blend=blend)


def matmul_backward(
    a: Tensor,
    b: Tensor,
    dy: Tensor,
    *,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
    parameter_blend: Blend = None,
) -> tuple[Tensor, ...]:
    """(da, db). `blend` goes with da, and `parameter_blend` with db."""
    recipe = Recipe("matmul_backward", _matmul_backward)
    return tuple(call_all(recipe, (a, b, dy), places(recipe.name, out, [blend, parameter_blend])))
