"""The collectives as nodes. Sums run on kernels, in the order of the ranks.

The gradient rules differentiate the sum of all the ranks' losses.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.layout import ceil_div
from plait.graph import views
from plait.graph.kinds import Composite, added, cast
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record
from plait.ops.checks import float_type, only
from plait.ops.pieces import concat, split
from plait.ops.ranks.transfer import Exchange, Group, start

# Up to this many bytes in all, one round of whole tensors beats two rounds of pieces.
_GATHERED_BYTES = 1 << 16


def joined(parts: Sequence[Value], axis: int) -> Value:
    whole: Value = parts[0] if len(parts) == 1 else concat(parts, axis=axis)
    return whole


class Summing:
    """An all-reduce in three steps, between which other work can go."""

    def __init__(self, group: Group, title: str, x: Value) -> None:
        self._group, self._title, self._x = group, title, x
        self._is_cut = group.size > 2 and x.size * x.dtype.itemsize * group.size > _GATHERED_BYTES
        pieces: Sequence[Value] = [x] * group.size
        if self._is_cut:
            flat, length = views.reshape(x, (x.size,)), ceil_div(x.size, group.size) * group.size
            padded = flat if length == x.size else views.embed(flat, (length,), (range(x.size),), 0)
            pieces = split(padded, group.size, axis=0)
        self._swap = Exchange.start(group, title, pieces)

    def add(self) -> None:
        self._sum = cast(added(self._swap.wait()), self._x.dtype)
        if self._is_cut:
            self._swap = Exchange.start(self._group, self._title, [self._sum] * self._group.size)

    def result(self) -> Value:
        if not self._is_cut:
            return self._sum
        return views.reshape(joined(self._swap.wait(), 0)[: self._x.size], self._x.shape)


@dataclass(frozen=True)
class _Collective(Composite):
    group: Group

    def title(self, x: Value) -> str:
        options = [f"{name}={value}" for name, value in vars(self).items() if name != "group"]
        return " ".join([self.name, f"{x.dtype} {x.shape}", *options])


class AllReduce(_Collective):
    in_place = True

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.shape, float_type(self.name, x=x))]

    def expand(self, x: Value) -> Sequence[Value]:
        summing = Summing(self.group, self.title(x), x)
        summing.add()
        return [summing.result()]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(self, *grads)]


@dataclass(frozen=True)
class _AlongAxis(_Collective):
    axis: int

    def resized(self, x: Value, times: int, parts: int) -> Sequence[Type]:
        if x.shape[self.axis] % parts or not x.shape[self.axis]:
            raise self.refuse(f"axis {self.axis} of {x.shape} does not make {parts} equal pieces")
        shape = list(x.shape)
        shape[self.axis] = shape[self.axis] * times // parts
        return [Type(tuple(shape), x.dtype)]

    def scattered(self, x: Value) -> list[Value]:
        pieces = split(x, self.group.size, axis=self.axis)
        return Exchange.start(self.group, self.title(x), pieces).wait()


class AllGather(_AlongAxis):
    def infer(self, x: Value) -> Sequence[Type]:
        return self.resized(x, self.group.size, 1)

    def expand(self, x: Value) -> Sequence[Value]:
        parts = Exchange.start(self.group, self.title(x), [x] * self.group.size).wait()
        return [joined(parts, self.axis)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(ReduceScatter(self.group, self.axis), *grads)]


class ReduceScatter(_AlongAxis):
    def infer(self, x: Value) -> Sequence[Type]:
        float_type(self.name, x=x)
        return self.resized(x, 1, self.group.size)

    def expand(self, x: Value) -> Sequence[Value]:
        return [cast(added(self.scattered(x)), x.dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(AllGather(self.group, self.axis), *grads)]


class AllToAll(_AlongAxis):
    def infer(self, x: Value) -> Sequence[Type]:
        return self.resized(x, self.group.size, self.group.size)

    def expand(self, x: Value) -> Sequence[Value]:
        return [joined(self.scattered(x), self.axis)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(self, *grads)]


@dataclass(frozen=True)
class Broadcast(_Collective):
    root: int

    def expand(self, x: Value) -> Sequence[Value]:
        if self.group.size == 1:
            return [x]
        # The root sends to itself too, so that its result depends on the transfer.
        sends = [(rank, x) for rank in range(self.group.size) if self.group.rank == self.root]
        transfer = start(self.group, self.title(x), sends, [(self.root, x.type)])
        # The other ranks must also keep the nodes that make x, which may include transfers.
        return transfer._replace(held=[x]).wait()

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(AllReduce(self.group), only(grads)) * int(self.group.rank == self.root)]
