"""The two fused expert-parallel matmuls. Each one's movement of data is the other's adjoint."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.graph import views
from plait.graph.kinds import Composite, added, cast, wide
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record, record_all
from plait.graph.views import Assemble, Box, Slice
from plait.ops.activation import Backward, Unary, activated
from plait.ops.checks import only
from plait.ops.matmul import Matmul, transposed
from plait.ops.ranks.collectives import joined
from plait.ops.ranks.stages import Sharding, Stage, runs
from plait.ops.ranks.transfer import Exchange, Group, Transfer, start


class _Parcel(NamedTuple):
    box: Box
    value: Value


def _assembled(shape: Sequence[int], pieces: Sequence[_Parcel]) -> Value:
    boxes, values = zip(*pieces, strict=True)
    return record(Assemble(tuple(shape), boxes), *values)


def _part(x: Value, *leading: range) -> Value:
    box = (*leading, *views.whole(x.shape[len(leading) :]))
    return x if box == views.whole(x.shape) else record(Slice(box), x)


def _with_bias(y: Value, bias: Sequence[Value], experts: range) -> Value:
    for own in bias:
        y = y + views.broadcast(cast(_part(own, experts), y.dtype), y.shape, (0, 2))
    return y


@dataclass(frozen=True)
class _Fused(Composite):
    expert: Group
    tensor: Group
    sharding: Sharding

    def title(self, x: Value, weight: Value) -> str:
        shard = "tokens" if self.sharding.by_tokens else "hidden"
        return f"{self.name} {x.dtype} {x.shape} by {weight.shape}, shard {shard}"

    def positions(self, stage: Stage, sign: int) -> list[int]:
        return [(self.expert.rank + sign * shift) % self.expert.size for shift in stage.shifts]

    def exchange(self, title: str, stage: Stage, pieces: Sequence[Value]) -> Transfer:
        """For each shift s, sends a piece s ranks ahead in the expert group and gets one from s
        ranks behind."""
        if stage.shifts == range(1):
            return start(self.expert, title, [], [])
        sends = list(zip(self.positions(stage, 1), pieces, strict=True))
        receives = [(q, pieces[0].type) for q in self.positions(stage, -1)]
        return start(self.expert, title, sends, receives)


@dataclass(frozen=True)
class AlltoallAllgatherBmm(_Fused):
    """Takes x, the weight and any bias. Gives y, the gathered x, and y before its activation."""

    activation: Unary | None

    def title(self, x: Value, weight: Value) -> str:
        return f"{super().title(x, weight)}, activation {self.activation and self.activation.name}"

    def infer(self, x: Value, weight: Value, *bias: Value) -> Sequence[Type]:
        gathered = self.sharding.gathered_shape
        result = Type((*gathered[:2], weight.shape[2]), x.dtype)
        return [result, Type(gathered, x.dtype), result]

    def expand(self, x: Value, weight: Value, *bias: Value) -> Sequence[Value]:
        sharding, title, tensor = self.sharding, self.title(x, weight), self.tensor
        stages = sharding.stages()
        gathered, results, before = list[_Parcel](), list[_Parcel](), list[_Parcel]()
        sent = [
            [_part(x, *sharding.scattered_box(stage, p)) for p in self.positions(stage, 1)]
            for stage in stages
        ]
        arriving, spreading = list[Transfer](), list[Exchange]()

        def send_up_to(last: int) -> None:
            for n in range(len(arriving), min(last + 1, len(stages))):
                arriving.append(self.exchange(title, stages[n], sent[n]))

        def spread_up_to(last: int) -> None:
            for n in range(len(spreading), min(last + 1, len(stages))):
                # A send's acknowledgement queues behind later stages, so all are awaited last.
                is_last = n == len(stages) - 1
                received = arriving[n].wait(arriving[:n]) if is_last else arriving[n].arrived()
                own = joined(received or sent[n], 1)
                spreading.append(Exchange.start(tensor, title, [own] * tensor.size))

        def multiply(stage: Stage, pieces: Sequence[_Parcel]) -> None:
            pieces = sorted(pieces, key=lambda piece: piece.box[1].start)
            rows = joined([piece.value for piece in pieces], 1)
            product = record(Matmul(), rows, _part(weight, stage.experts))
            y = _with_bias(product, bias, stage.experts)
            result = activated(y, self.activation)
            places = runs([piece.box[1] for piece in pieces])
            for found, value in (gathered, rows), (results, result), (before, y):
                value, ends = cast(value, x.dtype), itertools.accumulate(map(len, places))
                for place, end in zip(places, ends, strict=True):
                    piece = _part(value, range(len(stage.experts)), range(end - len(place), end))
                    found.append(_Parcel((stage.experts, place, range(value.shape[2])), piece))

        local = sum(stage.shifts == range(1) for stage in stages)
        send_up_to(local)
        spread_up_to(local - 1)
        # Where this rank's own rows are whole, they need no transfer at all.
        is_early = sharding.by_tokens and tensor.size > 1
        for stage, swap in zip(stages, spreading[: local * is_early], strict=False):
            multiply(stage, self._rows(stage, {tensor.rank: swap.own}))
        for n, stage in enumerate(stages):
            # Sent all at once, the stages would flood the link and hold up each other's replies.
            send_up_to(n + local + (n >= local or tensor.size > 1))
            spread_up_to(n + (tensor.size > 1))
            shards = dict(enumerate(spreading[n].wait()))
            if is_early and n < local:
                del shards[tensor.rank]
            multiply(stage, self._rows(stage, shards))
        result_type, gathered_type, _ = self.infer(x, weight)
        y1 = _assembled(result_type.shape, results)
        y2 = _assembled(gathered_type.shape, gathered)
        return [y1, y2, _assembled(y1.shape, before) if self.activation else y1]

    def _rows(self, stage: Stage, shards: dict[int, Value]) -> list[_Parcel]:
        """Whole rows of the gathered tensor, from what some tensor ranks have of a stage."""
        if not self.sharding.by_tokens:
            shards = {0: joined(list(shards.values()), 2)}
        experts, height = range(len(stage.experts)), len(stage.rows)
        return [
            _Parcel(
                self.sharding.gathered_box(stage, q, u),
                _part(shard, experts, range(n * height, (n + 1) * height)),
            )
            for n, q in enumerate(self.positions(stage, -1))
            for u, shard in shards.items()
        ]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (_, weight, *bias), (y1, y2, y3), (d1, d2, d3) = node.inputs, node.outputs, grads
        if d1 is not None and self.activation:
            d1 = record(Backward(self.activation), wide(d1), wide(y3))
        given = [grad for grad in (d1, d3) if grad is not None]
        exact = added(given or [views.full(y1.shape, 0, y1.dtype)])
        g, extra = cast(exact, y1.dtype), [] if d2 is None else [d2]
        adjoint = BmmReducescatterAlltoall(self.expert, self.tensor, self.sharding, has_bias=False)
        dx = record(adjoint, g, transposed(weight), *extra)
        dweight = record(Matmul(), transposed(y2), g)
        return [dx, dweight, *(record(views.Sum((1,)), exact) for _ in bias)]


@dataclass(frozen=True)
class BmmReducescatterAlltoall(_Fused):
    """Takes x, the weight, any bias, and any tensor to add to the product before that is sent."""

    has_bias: bool

    def infer(self, x: Value, *others: Value) -> Sequence[Type]:
        return [Type(self.sharding.scattered_shape, x.dtype)]

    def expand(self, x: Value, weight: Value, *others: Value) -> Sequence[Value]:
        sharding, title, tensor = self.sharding, self.title(x, weight), self.tensor
        bias, addends = others[: self.has_bias], others[self.has_bias :]
        # Backwards, the link gets work soon, and the local products overlap with its transfers.
        stages = sharding.stages()[::-1]
        peers = [u for u in range(tensor.size) if u != tensor.rank]
        summing, leaving = list[Transfer](), list[tuple[Transfer, list[Value]]]()

        @functools.cache
        def product(stage: Stage, *holders: int) -> Value:
            positions = self.positions(stage, 1)
            boxes = [sharding.gathered_box(stage, q, u) for u in holders for q in positions]
            rows = joined([_part(x, *box[:2]) for box in boxes], 1)
            columns = _part(weight, stage.experts, range(weight.shape[1]), boxes[0][2])
            extra = [joined([_part(addend, *box) for box in boxes], 1) for addend in addends]
            return added([record(Matmul(), rows, columns), *extra])

        def term(stage: Stage, u: int) -> Value:
            """What this rank adds to tensor rank u's shard. Shards of rows share one product."""
            if sharding.by_tokens:
                return _cut(product(stage, *range(tensor.size)), 1, tensor.size)[u]
            # A product of its own leaves a shard of columns dense, so it is sent without a copy.
            return product(stage, u)

        def send_up_to(last: int) -> None:
            for stage, sums in list(zip(stages, summing, strict=False))[len(leaving) : last + 1]:
                # This rank's product comes after the wait, so that the sum can be its epilogue.
                terms = list(sums.wait())
                terms.insert(tensor.rank, term(stage, tensor.rank))
                y = cast(_with_bias(added(terms), bias, stage.experts), x.dtype)
                pieces = _cut(y, 1, len(stage.shifts))
                leaving.append((self.exchange(title, stage, pieces), pieces))

        for n, stage in enumerate(stages):
            sends = [(u, term(stage, u)) for u in peers]
            summing.append(start(tensor, title, sends, [(u, sent.type) for u, sent in sends]))
            send_up_to(n - (tensor.size > 1))
        send_up_to(len(stages))
        pieces = [
            _Parcel(sharding.scattered_box(stage, q), value)
            for stage, (transfer, own) in zip(stages, leaving, strict=True)
            for q, value in zip(self.positions(stage, -1), transfer.wait() or own, strict=True)
        ]
        return [_assembled(sharding.scattered_shape, pieces)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        (x, weight, *others), sharding, tensor = node.inputs, self.sharding, self.tensor
        adjoint = AlltoallAllgatherBmm(self.expert, tensor, sharding, None)
        dx, dz, _ = record_all(adjoint, only(grads), transposed(weight))
        # This rank added its bias only to its own shard of each expert position's rows.
        sizes = (tensor.size, sharding.rows) if sharding.by_tokens else (sharding.rows, tensor.size)
        apart = views.reshape(dz, (sharding.experts, sharding.ep, *sizes, sharding.width))
        own = apart[:, :, tensor.rank] if sharding.by_tokens else apart[:, :, :, tensor.rank]
        dbias = [record(views.Sum((1, 2)), wide(own))] * self.has_bias
        daddends = [dz] * (len(others) - len(dbias))
        return [dx, record(Matmul(), transposed(x), dz), *dbias, *daddends]


def _cut(x: Value, axis: int, parts: int) -> list[Value]:
    each, whole = x.shape[axis] // parts, views.whole(x.shape[:axis])
    return [_part(x, *whole, range(n * each, (n + 1) * each)) for n in range(parts)]
