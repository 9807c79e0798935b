"""The graph's nodes for attention. None of them has the matrix of scores as an input or a result.

All tensors have the same leading axes. A mask has as many, and may have size 1 along any axis.
For each query, the forward pass saves the highest score, and the inverse of the sum of
e**(score - highest). From those two the backward passes make each block of weights again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

from plait.core.dtypes import FLOATS, widened
from plait.core.layout import Order, Shape
from plait.graph import views
from plait.graph.formula import Term
from plait.graph.kinds import Anchor, cast, mapped, sums
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record, record_all
from plait.ops.checks import only

T = TypeVar("T")
U = TypeVar("U")


class Scoring(NamedTuple):
    """The options that all passes share."""

    scale: float
    is_causal: bool
    has_mask: bool
    keep: float


@dataclass(frozen=True)
class Operands(Generic[T]):
    """A pass's inputs by name. `key` has the two words of dropout's stream, if there is one."""

    q: T
    k: T
    v: T
    mask: T | None
    key: tuple[T, ...]
    dy: T | None = None
    rows: tuple[T, ...] = ()  # For each query: the highest score, the inverse, and dy . y.

    def mapped(self, change: Callable[[T], U]) -> "Operands[U]":
        mask, dy = (None if x is None else change(x) for x in (self.mask, self.dy))
        q, k, v = map(change, (self.q, self.k, self.v))
        return Operands(
            q, k, v, mask, tuple(map(change, self.key)), dy, tuple(map(change, self.rows))
        )


@dataclass(frozen=True)
class AttentionPass(Anchor):
    scoring: Scoring
    is_product: ClassVar[bool] = True
    takes_an_epilogue: ClassVar[bool] = False
    products: ClassVar[tuple[int, int]]  # How many it has with the features of k, and of v.

    def named(self, inputs: Sequence[T]) -> Operands[T]:
        q, k, v, *rest = inputs
        mask = rest.pop(0) if self.scoring.has_mask else None
        words = 2 * (self.scoring.keep < 1)
        key, backward = tuple(rest[:words]), tuple(rest[words:])
        return Operands(q, k, v, mask, key, backward[0] if backward else None, backward[1:])

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        last = len(given) - 1
        return (*(axis for axis in given if axis != last), last)

    def operations(self, q: Shape, v: Shape) -> int:
        (with_k, with_v), scores = self.products, math.prod(q[:-1]) * v[-2]
        return 2 * scores * (with_k * q[-1] + with_v * v[-1])

    def flops(self, node: Node) -> int:
        return self.operations(node.inputs[0].shape, node.inputs[2].shape)


class Attention(AttentionPass):
    products = 1, 1
    saved_state = ("highest", "inverse")

    def infer(self, q: Value, k: Value, v: Value, *others: Value) -> Sequence[Type]:
        rows = Type(q.shape[:-1], widened(q.dtype))
        return [Type((*q.shape[:-1], v.shape[-1]), q.dtype), rows, rows]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (y, *saved), dy, given = node.outputs, only(grads), self.named(node.inputs)
        dot = cast(sums([y.ndim - 1], mapped(_product, dy, y))[0], widened(y.dtype))
        inputs = *node.inputs, dy, *saved, dot
        found: list[Value | None] = [*record_all(AttentionBackward(self.scoring), *inputs)]
        if (mask := given.mask) is not None and mask.dtype in FLOATS:
            # Adding one number to all of a query's scores changes nothing.
            zeros, op = views.full(mask.shape, 0, mask.dtype), MaskGradient(self.scoring)
            found.append(zeros if mask.shape[-1] == 1 else record(op, *inputs))
        return found + [None] * (len(node.inputs) - len(found))


def _product(dy: Term, y: Term) -> Term:
    return dy * y


class AttentionBackward(AttentionPass):
    products = 3, 2

    def infer(self, q: Value, k: Value, v: Value, *others: Value) -> Sequence[Type]:
        return [q.type, k.type, v.type]

    def model_of(self, result: int) -> int:
        return result


class MaskGradient(AttentionPass):
    """It makes the weights once more, so that one work item has all terms of each of its sums."""

    name = "attention_backward"
    products = 1, 1

    def infer(self, q: Value, k: Value, v: Value, mask: Value, *others: Value) -> Sequence[Type]:
        return [mask.type]

    def model_of(self, result: int) -> int:
        return 3
