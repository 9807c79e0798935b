"""The matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.errors import InvalidArgument
from plait.core.layout import Order, row_major
from plait.graph import views
from plait.graph.call import Recipe, call
from plait.graph.kinds import Anchor, broadcast_shape
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.syntax import MEANINGS
from plait.graph.trace import record
from plait.ops.checks import Blend, Tensor, float_type, only


@dataclass(frozen=True)
class Matmul(Anchor):
    """(..., M, K) times (..., K, N), with equal leading axes."""

    def infer(self, a: Value, b: Value) -> Sequence[Type]:
        return [Type((*a.shape[:-1], b.shape[-1]), a.dtype)]

    def output_order(self, node: Node, wanted: Order | None) -> Order:
        rank = node.outputs[0].ndim
        return wanted if wanted and wanted[-1] >= rank - 2 else row_major(rank)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (a, b), dy = node.inputs, only(grads)
        return [record(self, dy, _transposed(b)), record(self, _transposed(a), dy)]


def _transposed(x: Value) -> Value:
    return record(views.Transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)), x)


@dataclass(frozen=True)
class _BroadcastMatmul(Recipe):
    name = "matmul"

    def record(self, a: Value, b: Value) -> Sequence[Value]:
        float_type(self.name, a=a, b=b)
        if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
            raise InvalidArgument(
                f"matmul: a has shape {a.shape} and b {b.shape}; they must be (..., M, K) and "
                "(..., K, N) with the same K"
            )
        batch = broadcast_shape(self.name, [a.shape[:-2], b.shape[:-2]])
        shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
        a = views.reshape(a, (1, *a.shape)) if a.ndim == 1 else a
        b = views.reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
        a, b = (views.broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
        return [views.reshape(record(Matmul(), a, b), shape)]


def matmul(a: Tensor, b: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """a @ b, by NumPy's rules: leading axes broadcast, and a vector is one row or one column."""
    return call(_BroadcastMatmul(), a, b, out=out, blend=blend)


MEANINGS["@"] = matmul
