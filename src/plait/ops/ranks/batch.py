"""A batch that is spread over ranks, and batch norm over the whole of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.graph.formula import Term
from plait.graph.kinds import Elementwise, cast
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record, record_all
from plait.ops.batch_norm_parts import merged
from plait.ops.normalization import (
    BatchStatistics,
    DataGradient,
    Normalization,
    Normalize,
    StatisticsGradient,
)
from plait.ops.ranks.collectives import AllGather, AllReduce, joined
from plait.ops.ranks.transfer import Group


@dataclass(frozen=True)
class _Silenced(Elementwise):
    """Unlike a constant, it keeps the collectives that its input comes from in the plan."""

    def formula(self, x: Term) -> Term:
        return x.like(0)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(self, *grads)]


class Spread(NamedTuple):
    """How many samples each rank has. One with none runs on a stand-in, which must not count."""

    group: Group
    counts: tuple[int, ...]
    syncs_batch_norm: bool = False

    @property
    def share(self) -> float:
        return self.counts[self.group.rank] / sum(self.counts)

    def counted(self, x: Value) -> Value:
        """x; or for a stand-in zeros, with a gradient of zeros, whatever it holds."""
        return x if self.share else record(_Silenced(), x)

    def most(self, rows: int) -> int:
        """The longest that any rank has of an axis that has `rows` here."""
        return rows * max(self.counts) // max(self.counts[self.group.rank], 1)

    def whole(self, rows: int) -> int:
        """The whole batch's length along an axis that has `rows` here."""
        return rows * sum(self.counts) // max(self.counts[self.group.rank], 1)


def _stacked(parts: Sequence[Value]) -> Value:
    return joined([part[None] for part in parts], 0)


@dataclass(frozen=True)
class SynchronizedBatchNorm(Normalization):
    """Gives the result, and the whole batch's mean and variance, which have no gradient."""

    batch: Spread
    saved_state = ("mean", "variance")

    def infer(self, x: Value, scale: Value, bias: Value) -> Sequence[Type]:
        return [x.type, *BatchStatistics(self.eps, self.per_activation).infer(x)]

    def expand(self, x: Value, scale: Value, bias: Value) -> Sequence[Value]:
        own = record_all(BatchStatistics(self.eps, self.per_activation), x)
        every = record(AllGather(self.batch.group, 0), _stacked(own)[None])
        samples = sum(self.batch.counts)
        parts = [
            (n / samples, every[r, 0], every[r, 1]) for r, n in enumerate(self.batch.counts) if n
        ]
        statistics = merged(parts)
        y = record(Normalize(self.eps, self.per_activation), x, scale, bias, *statistics)
        return [y, *statistics]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        """Those of scale and bias are this rank's part, like any other parameter's."""
        (x, scale, _), (_, *statistics), dy = node.inputs, node.outputs, grads[0]
        settings = self.eps, self.per_activation
        own = record_all(StatisticsGradient(*settings), x, dy, *statistics)
        sums = record(AllReduce(self.batch.group), self.batch.counted(_stacked(own)))
        op = DataGradient(*settings, self.batch.whole(x.shape[0]))
        dx = record(op, x, dy, scale, *statistics, sums[0], sums[1])
        return [self.batch.counted(dx), *(cast(part, scale.dtype) for part in own)]
