"""The arithmetic of reductions.

A reducer adds a short run of values in registers, turns the registers into a *state* of 64-bit
*fields*, and merges states. So rounding errors do not grow with the length of a reduction.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from plait.backends.symbols import S
from plait.backends.vmath import decay
from plait.core.dtypes import FLOAT64, INT64, DType

# About the most values that one lane adds before its registers are merged into a state.
RUN = 16

Combine: TypeAlias = Callable[[Any, Any], Any]
# Combines the lanes of a value into one, by `operator.add` or `larger`, say.
Folding: TypeAlias = Callable[[S, Combine], S]


class Reducer(ABC):
    empty: tuple[float, ...]  # The state of no values.
    dtype: DType = FLOAT64  # Of the fields.

    def start(self, first: S) -> list[S]:
        """The registers before a run. `first` is the value that will be added first."""
        return [first.like(field) for field in self.empty]

    @abstractmethod
    def add(self, registers: Sequence[S], x: S) -> list[S]: ...

    @abstractmethod
    def folded(self, registers: Sequence[S], fold: Folding[S]) -> list[S]:
        """The registers of all lanes as those of one. The lanes started from one `first`."""

    @abstractmethod
    def merge(self, a: Sequence[S], b: Sequence[S]) -> list[S]: ...

    def state(self, registers: Sequence[S], count: S) -> list[S]:
        return [register.cast(self.dtype) for register in registers]

    def results(self, state: Sequence[S]) -> list[S]:
        return list(state)


class Fold(Reducer):
    """A reduction by one associative function."""

    def __init__(self, combine: Combine, neutral: float, dtype: DType = FLOAT64) -> None:
        self.combine, self.empty, self.dtype = combine, (neutral,), dtype

    def add(self, registers: Sequence[S], x: S) -> list[S]:
        return [self.combine(registers[0], x)]

    def folded(self, registers: Sequence[S], fold: Folding[S]) -> list[S]:
        return [fold(registers[0], self.combine)]

    def merge(self, a: Sequence[S], b: Sequence[S]) -> list[S]:
        return [self.combine(a[0], b[0])]


def larger(a: S, b: S) -> S:
    return ((b > a) | b.ne(b)).where(b, a)


class MomentsReducer(Reducer):
    """Keeps (count, pivot, sum of x - pivot, sum of its squares). The pivot lies among the data."""

    empty = (0.0, 0.0, 0.0, 0.0)

    def start(self, first: S) -> list[S]:
        pivot = first.cast(FLOAT64)
        return [pivot, pivot.like(0.0), pivot.like(0.0)]

    def add(self, registers: Sequence[S], x: S) -> list[S]:
        pivot, total, squares = registers
        step = x.cast(FLOAT64) - pivot
        return [pivot, total + step, step.fma(step, squares)]

    def folded(self, registers: Sequence[S], fold: Folding[S]) -> list[S]:
        pivot, *sums = registers
        return [fold(pivot, lambda a, _: a), *(fold(x, operator.add) for x in sums)]

    def state(self, registers: Sequence[S], count: S) -> list[S]:
        return [registers[0].like(count), *registers]

    def merge(self, a: Sequence[S], b: Sequence[S]) -> list[S]:
        pivot = a[0].eq(0.0).where(b[1], a[1])
        gap = b[1] - pivot
        total = gap.fma(b[0], b[2])
        return [a[0] + b[0], pivot, a[2] + total, a[3] + gap.fma(b[2] + total, b[3])]

    def results(self, state: Sequence[S]) -> list[S]:
        count, pivot, total, squares = state
        shift = total / count
        variance = squares / count - shift * shift
        return [pivot + shift, (variance < 0.0).where(0.0, variance)]


class ExponentialsReducer(Reducer):
    """Keeps (top, rest): the maximum so far, and the sum of e**(x - top) less the top's own 1."""

    empty = (-math.inf, -1.0)

    def add(self, registers: Sequence[S], x: S) -> list[S]:
        return self.merge(registers, [x, x.like(0.0)])

    def folded(self, registers: Sequence[S], fold: Folding[S]) -> list[S]:
        top, rest = registers
        is_top = top.eq(highest := fold(top, larger))
        ties = fold(is_top.where(top.like(1.0), 0.0), operator.add)
        others = is_top.where(rest, (rest + 1.0) * decay(top - highest))
        return [highest, fold(others, operator.add) + (ties - 1.0)]

    def merge(self, a: Sequence[S], b: Sequence[S]) -> list[S]:
        rises = b[0] > a[0]
        # Equal infinities have no difference.
        factor = decay(a[0].eq(b[0]).where(0.0, -(a[0] - b[0]).magnitude()))
        high, low = rises.where(b[1], a[1]), rises.where(a[1], b[1])
        return [rises.where(b[0], a[0]), (low + 1.0).fma(factor, high)]

    def results(self, state: Sequence[S]) -> list[S]:
        top, rest = state
        return [top, rest + (top - top)]  # An infinite maximum makes the whole sum NaN.


REDUCERS: dict[str, Reducer] = {
    "sum": Fold(operator.add, 0.0),
    "product": Fold(operator.mul, 1.0),
    "max": Fold(larger, -math.inf),
    "moments": MomentsReducer(),
    "exponentials": ExponentialsReducer(),
    "integer_sum": Fold(operator.add, 0, INT64),
    "integer_max": Fold(larger, -(2**63), INT64),
}
