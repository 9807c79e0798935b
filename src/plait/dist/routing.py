"""Moving tokens to their experts' slots and back.

No kernel uses data as an address, so these run in NumPy. They count and copy, and compute nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait.core.arrays import Array
from plait.core.dtypes import INT64
from plait.graph import views
from plait.graph.kinds import Host
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record


@dataclass(frozen=True)
class AssignSlots(Host):
    """Takes the tokens' choices as (k, tokens). Gives each choice's slot, and each slot's choice.

    In every run of `length` tokens, each expert has `capacity` slots. First choices get slots
    before second ones, and earlier tokens before later ones. -1 means none.
    """

    experts: int
    runs: int
    length: int
    capacity: int

    def infer(self, choices: Value) -> Sequence[Type]:
        slots = self.experts * self.runs * self.capacity
        return [Type((choices.size,), INT64), Type((slots,), INT64)]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        (choices,), (slots, holders) = inputs, outputs
        queues = (choices * self.runs + np.arange(choices.shape[1]) // self.length).ravel()
        order = np.argsort(queues, kind="stable")
        places = np.arange(len(order)) - np.searchsorted(queues[order], queues[order])
        slots[order] = np.where(places < self.capacity, queues[order] * self.capacity + places, -1)
        holders[...] = -1
        holders[slots[slots >= 0]] = np.flatnonzero(slots >= 0)


@dataclass(frozen=True)
class TakeRows(Host):
    """Row n is row `indices[n]` of x stacked `copies` times, or zeros for -1.

    `inverse` has the indices that move the rows back, for the gradient.
    """

    copies: int

    def infer(self, x: Value, indices: Value, inverse: Value) -> Sequence[Type]:
        return [Type((indices.size, x.shape[1]), x.dtype)]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        (x, indices, _), (rows,) = inputs, outputs
        np.take(x, indices, 0, rows, "wrap")
        rows[indices < 0] = 0

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        x, indices, inverse = node.inputs
        stacked = record(TakeRows(1), *grads, inverse, indices)
        dx = record(views.Sum((0,)), views.reshape(stacked, (self.copies, *x.shape)))
        return [dx, None, None]
