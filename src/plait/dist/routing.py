"""Moving tokens to their experts' slots and back."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.dtypes import INT64, UINT64
from plait.graph import views
from plait.graph.formula import Term, where
from plait.graph.kinds import Composite, cast, mapped
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record
from plait.ops.cumsum import Cumsum
from plait.ops.lookups import Gather, Scatter

_NONE = -1


@dataclass(frozen=True)
class AssignSlots(Composite):
    """Takes the tokens' choices as (k, tokens). Gives each choice's slot, and each slot's choice.

    In every run of `length` tokens, each expert has `capacity` slots. First choices get slots
    before second ones, and earlier tokens before later ones. -1 means none.
    """

    experts: int
    runs: int
    length: int
    capacity: int

    @property
    def count(self) -> int:
        return self.experts * self.runs * self.capacity

    def infer(self, choices: Value) -> Sequence[Type]:
        return [Type((choices.size,), INT64), Type((self.count,), INT64)]

    def expand(self, choices: Value) -> Sequence[Value]:
        (k, tokens), runs, length = choices.shape, self.runs, self.length
        padded = views.embed(choices, (k, runs * length), views.whole(choices.shape), _NONE)
        queues = padded.reshape(k, runs, length).swapaxes(0, 1).reshape(runs, k * length, 1)
        wanted = cast(queues == record(views.Positions((self.experts,))), INT64)
        arrivals = record(Gather(2), record(Cumsum(1), wanted), queues)
        run = record(views.Positions((runs, 1, 1)))
        found = mapped(_slot, queues, run, arrivals, constants=(runs, self.capacity))
        slots = found.reshape(runs, k, length).swapaxes(0, 1).reshape(k, -1)[:, :tokens].flatten()
        numbers = mapped(_plus, record(views.Positions(slots.shape)), constants=(-_NONE,))
        holders = record(Scatter(0, self.count), numbers, slots)
        return [slots, mapped(_plus, holders, constants=(_NONE,))]


def _slot(expert: Term, run: Term, arrivals: Term, runs: int, capacity: int) -> Term:
    """`arrivals` counts this choice and those before it that want the same expert."""
    return where(arrivals <= capacity, (expert * runs + run) * capacity + arrivals - 1, _NONE)


def _plus(x: Term, amount: int) -> Term:
    return x + amount


@dataclass(frozen=True)
class TakeRows(Composite):
    """Row n is row `indices[n]` of x stacked `copies` times, or zeros for -1.

    `inverse` has the indices that move the rows back, so the gradient is a gather too.
    """

    copies: int

    def infer(self, x: Value, indices: Value, inverse: Value) -> Sequence[Type]:
        return [Type((indices.size, x.shape[1]), x.dtype)]

    def expand(self, x: Value, indices: Value, inverse: Value) -> Sequence[Value]:
        column = indices[:, None]
        rows = record(Gather(0), x, mapped(_unstacked, column, constants=(len(x), self.copies)))
        return [cast(mapped(_unless_none, rows, column), x.dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        x, indices, inverse = node.inputs
        stacked = record(TakeRows(1), *grads, inverse, indices)
        dx = record(views.Sum((0,)), views.reshape(stacked, (self.copies, *x.shape)))
        return [dx, None, None]


def _unstacked(index: Term, rows: int, copies: int) -> Term:
    if copies == 1:
        return index
    return index - (index.cast(UINT64) // rows).cast(INT64) * rows


def _unless_none(x: Term, index: Term) -> Term:
    return where(index.eq(_NONE), 0, x)
