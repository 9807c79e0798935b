"""Running sums."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.dtypes import FLOATS, INT64
from plait.core.layout import Order
from plait.graph import views
from plait.graph.call import call
from plait.graph.kinds import Anchor, cast
from plait.graph.nodes import Gradients, Node, Recipe, Type, Value
from plait.graph.trace import record
from plait.ops.checks import Blend, Tensor, axis_number, only, type_of


@dataclass(frozen=True)
class Cumsum(Anchor):
    """Of int64, or of floats, which it adds in float64."""

    axis: int

    def infer(self, x: Value) -> Sequence[Type]:
        return [x.type]

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return wanted or given

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        dy = only(grads)
        backwards = views.Slice(views.along(dy.shape, self.axis, range(dy.shape[self.axis])[::-1]))
        return [record(backwards, record(self, record(backwards, dy)))]


def _cumsum(who: str, op: Cumsum, x: Value) -> Value:
    return record(op, x if x.dtype in FLOATS else cast(x, INT64))


def cumsum(x: Tensor, *, axis: int = -1, out: Tensor = None, blend: Blend = None) -> Tensor:
    """Along `axis`, the sum of each element and all before it. Bools and integers give int64."""
    op = Cumsum(axis_number("cumsum", axis, type_of("cumsum", x).shape))
    return call(Recipe("cumsum", _cumsum, (op,)), x, out=out, blend=blend)
