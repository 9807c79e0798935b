"""The graph's nodes that read or add at indices which are known only when the plan runs.

The indices are int64, with as many axes as the data. Along any other axis than `axis`, they have
the data's size or size 1. Kernels stay inside their tensors whatever the indices are: a gather
clamps them, and a scatter skips those outside. Only `guards.InRange` reports a bad one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.dtypes import widened
from plait.core.layout import Order, with_size
from plait.graph.kinds import Anchor, Composite, mapped
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import current, record
from plait.ops.checks import only
from plait.ops.sorting import greatest, sort_key


@dataclass(frozen=True)
class Gather(Anchor):
    """y[..., n, ...] is x[..., indices[..., n, ...], ...]."""

    axis: int

    def infer(self, x: Value, indices: Value) -> Sequence[Type]:
        return [Type(with_size(x.shape, self.axis, indices.shape[self.axis]), x.dtype)]

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return wanted or given

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        x, indices = node.inputs
        return [record(Scatter(self.axis, x.shape[self.axis]), only(grads), indices), None]


@dataclass(frozen=True)
class Scatter(Composite):
    """The adjoint of `Gather`: zeros, of length `size` along `axis`, plus each x at its index."""

    axis: int
    size: int

    def infer(self, x: Value, indices: Value) -> Sequence[Type]:
        return [Type(with_size(x.shape, self.axis, self.size), widened(x.dtype))]

    def expand(self, x: Value, indices: Value) -> Sequence[Value]:
        if not current().is_for_a_gpu:
            return [record(ScatterSum(self.axis, self.size), x, indices)]
        keys = mapped(sort_key, indices, constants=(False,))
        in_order = greatest(keys, self.axis, indices.shape[self.axis])
        return [record(ScatterSum(self.axis, self.size), x, *in_order)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(Gather(self.axis), only(grads), node.inputs[1]), None]


@dataclass(frozen=True)
class ScatterSum(Anchor):
    """Each result is added up by one thread, in the order of its terms, so it needs no atomics.

    On the CPU, a work item picks its own terms out of all the indices. A GPU has too many threads
    for that, so there the indices come sorted: as `sorting.greatest` gives them, for `~indices`.
    """

    name = "scatter"
    axis: int
    size: int

    def infer(self, x: Value, *indices: Value) -> Sequence[Type]:
        return [Type(with_size(x.shape, self.axis, self.size), widened(x.dtype))]

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return wanted or given
