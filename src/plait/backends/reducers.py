"""The arithmetic of reductions.

A reducer adds a short run of values in registers, turns the registers into a *state* of float64
*fields*, and merges states. So rounding errors do not grow with the length of a reduction.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from plait.backends.symbols import S
from plait.core.dtypes import FLOAT64

# About the most values that one lane adds before its registers are merged into a state.
RUN = 16


class Reducer(ABC):
    empty: tuple[float, ...]  # The state of no values.

    @abstractmethod
    def start(self, first: S) -> list[S]:
        """The registers before a run. `first` is the value that will be added first."""

    @abstractmethod
    def add(self, registers: Sequence[S], x: S) -> list[S]: ...

    @abstractmethod
    def merge(self, a: Sequence[S], b: Sequence[S]) -> list[S]: ...

    def state(self, registers: Sequence[S], count: S) -> list[S]:
        return [register.cast(FLOAT64) for register in registers]

    def results(self, state: Sequence[S]) -> list[S]:
        return list(state)


class Fold(Reducer):
    """A reduction by one associative function."""

    def __init__(self, combine: Callable[[Any, Any], Any], neutral: float) -> None:
        self.combine = combine
        self.empty = (neutral,)

    def start(self, first: S) -> list[S]:
        return [first.like(self.empty[0])]

    def add(self, registers: Sequence[S], x: S) -> list[S]:
        return [self.combine(registers[0], x)]

    def merge(self, a: Sequence[S], b: Sequence[S]) -> list[S]:
        return [self.combine(a[0], b[0])]


def _larger(a: S, b: S) -> S:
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


REDUCERS: dict[str, Reducer] = {
    "sum": Fold(operator.add, 0.0),
    "product": Fold(operator.mul, 1.0),
    "max": Fold(_larger, -math.inf),
    "moments": MomentsReducer(),
}
