"""Checks of what a tensor holds, made while a plan runs. One that fails has written no state."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait.core.arrays import Array
from plait.graph.formula import Term
from plait.graph.kinds import Composite, Host, mapped
from plait.graph.nodes import Type, Value
from plait.graph.trace import record


@dataclass(frozen=True)
class Requirement(Host):
    """Raises an error in the name of `who`, or else gives 0."""

    who: str

    @property
    def name(self) -> str:
        return self.who

    @abstractmethod
    def check(self, x: Array) -> None: ...

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type((), x.dtype)]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if inputs[0].size:
            self.check(inputs[0])
        outputs[0][...] = 0


def _first(name: str, wrong: Array) -> tuple[str, tuple[int, ...]]:
    place = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return f"{name}{list(place) or ''}", place


@dataclass(frozen=True)
class InRange(Requirement):
    """Every index lies in `allowed`. `subject` says what they index."""

    allowed: range
    subject: str

    def check(self, x: Array) -> None:
        if int(x.min()) not in self.allowed or int(x.max()) not in self.allowed:
            least, most = self.allowed.start, self.allowed.stop - 1
            name, place = _first("indices", (x < least) | (x > most))
            rule = f"an index must be from {least} to {most}" if self.allowed else "no index fits"
            raise self.refuse(f"{name} is {x[place]}; {self.subject}, so {rule}")


class NotZero(Requirement):
    def check(self, x: Array) -> None:
        if not x.all():
            raise self.refuse(f"{_first('b', x == 0)[0]} is 0; an integer cannot be divided by 0")


@dataclass(frozen=True)
class Guarded(Composite):
    """Its input, once that has passed the rule."""

    rule: Requirement

    @property
    def name(self) -> str:
        return self.rule.who

    def expand(self, x: Value) -> Sequence[Value]:
        return [mapped(_after, x, record(self.rule, x))]


def _after(x: Term, zero: Term) -> Term:
    return x + zero
