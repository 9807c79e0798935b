"""A batch that is spread over ranks, and batch norm over the whole of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.core.dtypes import FLOAT64
from plait.graph import views
from plait.graph.formula import Term
from plait.graph.kinds import Elementwise, added, cast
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
    """Zeros that depend on x, so that the collectives that make x stay in the plan."""

    def formula(self, x: Term) -> Term:
        return x.like(0)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [record(self, *grads)]


class Spread(NamedTuple):
    """How many samples each rank has. A rank with none runs a stand-in, which is ignored."""

    group: Group
    counts: tuple[int, ...]
    syncs_batch_norm: bool = False

    @property
    def share(self) -> float:
        return self.counts[self.group.rank] / sum(self.counts)

    def counted(self, x: Value) -> Value:
        """x, or on a rank without samples, zeros whose gradient is zeros too."""
        return x if self.share else record(_Silenced(), x)

    def most(self, rows: int) -> int:
        """The greatest length on any rank of a batch axis that has `rows` on this rank."""
        return rows * max(self.counts) // max(self.counts[self.group.rank], 1)

    def whole(self, rows: int) -> int:
        """The whole batch's length along an axis that has `rows` here."""
        return rows * sum(self.counts) // max(self.counts[self.group.rank], 1)


@dataclass(frozen=True)
class SynchronizedBatchNorm(Normalization):
    """Gives y, then the whole batch's mean, variance and number of values per statistic.

    Only y has a gradient. Ranks send their own counts, since their images may differ in size.
    """

    batch: Spread
    saved_state = ("mean", "variance", "count")

    def infer(self, x: Value, scale: Value, bias: Value) -> Sequence[Type]:
        statistics = BatchStatistics(self.eps, self.per_activation).infer(x)
        return [x.type, *statistics, Type((), FLOAT64)]

    def expand(self, x: Value, scale: Value, bias: Value) -> Sequence[Value]:
        own = record_all(BatchStatistics(self.eps, self.per_activation), x)
        size, shape = own[0].size, own[0].shape
        sent = [views.reshape(part, (size,)) for part in own]
        sent.append(views.full((1,), x.size // size, FLOAT64))
        every = record(AllGather(self.batch.group, 0), joined(sent, 0)[None])
        rows = [every[rank] for rank, samples in enumerate(self.batch.counts) if samples]
        count = added([row[-1] for row in rows])
        parts = [
            (row[-1] / count, views.reshape(row[:size], shape), views.reshape(row[size:-1], shape))
            for row in rows
        ]
        statistics = merged(parts)
        y = record(Normalize(self.eps, self.per_activation), x, scale, bias, *statistics)
        return [y, *statistics, count]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        """dscale and dbias cover only this rank's samples, like any other parameter's gradient."""
        (x, scale, _), (_, *statistics, count), dy = node.inputs, node.outputs, grads[0]
        settings, samples = (self.eps, self.per_activation), self.batch.whole(x.shape[0])
        own = record_all(StatisticsGradient(*settings), x, dy, *statistics)
        sent = self.batch.counted(joined([part[None] for part in own], 0))
        # DataGradient assumes that all images have this rank's size, so the sums are rescaled.
        assumed = x.size // x.shape[0] // scale.size * samples
        sums = record(AllReduce(self.batch.group), sent) * (assumed / count)
        dx = record(DataGradient(*settings, samples), x, dy, scale, *statistics, sums[0], sums[1])
        return [self.batch.counted(dx), *(cast(part, scale.dtype) for part in own)]
