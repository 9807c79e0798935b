"""What both back ends need to know of a pass of attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait.backends.symbols import S
from plait.core.dtypes import BOOL, UINT32, DType
from plait.core.layout import Shape
from plait.graph.tasks import Fragment, FusedTask
from plait.ops.attention_passes import AttentionPass, Operands, Scoring
from plait.ops.dropout import is_kept


@dataclass(frozen=True)
class Heads:
    """The sizes. `batch` has the leading axes, and each of its positions is one *head*."""

    scoring: Scoring
    dtype: DType
    batch: Shape
    queries: int
    keys: int
    features: int  # Of q and k.
    outputs: int  # The features of v.

    @staticmethod
    def of(task: FusedTask) -> tuple[Heads, Operands[Fragment]]:
        """The words of dropout's key get one axis, so that they can be read like any tensor."""
        assert isinstance(task.op, AttentionPass)
        given = task.op.named(task.operands)
        key = tuple(word.through(lambda t: t.window((1,), (0,)), (1,)) for word in given.key)
        (*batch, queries, features), (keys, outputs) = given.q.shape, given.v.shape[-2:]
        sizes = tuple(batch), queries, keys, features, outputs
        return Heads(task.op.scoring, given.q.dtype, *sizes), replace(given, key=key)

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    @property
    def scores(self) -> int:
        return self.count * self.queries * self.keys

    @property
    def has_few_scores(self) -> bool:
        """Whether 32 bits can number them."""
        return self.scores <= 2**32

    def dropped(self, x: S, first: S, key: S, words: Sequence[S]) -> S:
        """x after dropout. `first` is the int64 position of the query's first score."""
        keep, is_short = self.scoring.keep, self.has_few_scores
        if keep == 1:
            return x
        position = first.cast(UINT32) + key.cast(UINT32) if is_short else first + key
        return is_kept(position, words, keep, is_short).where(x * (1 / keep), 0.0)


def additive(mask: S, like: S) -> S:
    """What a mask adds to the scores."""
    return mask.where(like.like(0.0), -math.inf) if mask.dtype == BOOL else mask


def finite_or_zero(highest: S) -> S:
    """What is subtracted from the scores. A query that sees no key then gets weights of 0."""
    return highest.eq(-math.inf).where(0.0, highest)


def inverse_or_zero(total: S) -> S:
    return total.eq(0.0).where(0.0, total.like(1.0) / total)
