"""Handing a data set's batches to a network, in the form that its model and its loss take."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from plait.core.arrays import Array
from plait.core.dtypes import FLOAT32, FLOAT64
from plait.core.interrupts import contained
from plait.core.layout import Shape, channels_last
from plait.data.changes import MixedTargets
from plait.data.feeding.supply import Portion
from plait.data.workers import ahead
from plait.graph import trace, tree
from plait.graph.nodes import Type, Value
from plait.nn.passes import is_channels_last
from plait.runtime.devices import to_device
from plait.train.step.network import Network
from plait.train.tasks.base import Task

_AHEAD = 2  # Batches that are uploaded before they are needed.


class Taking:
    """`inputs` has the types of one sample's inputs, with their channels first."""

    def __init__(self, net: Network, example: Portion) -> None:
        self._net, self._is_last = net, is_channels_last(net.model)
        is_wide = any(own.dtype == FLOAT64 for own in net.model.parameters().values())
        self._floats = FLOAT64 if is_wide else FLOAT32
        self._rank, self._example = tree.leaves(example.x)[0].ndim, example.x
        self.inputs = [Type(x.shape[1:], self._typed(x).dtype) for x in tree.leaves(example.x)]

    @contained
    def output(self) -> Shape | None:
        """The shape of the model's output for one sample, channels first, if it has just one."""
        with trace.tracing() as now:
            now.is_for_a_cache = True  # It will not run, so the ranks need not agree on it.
            x = tree.mapped(lambda x: now.input(Type(x.shape, x.dtype)), self.x(self._example))
            y = self._net.fused.objective.record(x, None, training=False, with_loss=False).inner
        return y.shape[1:] if isinstance(y, Value) else None

    def _typed(self, array: Array) -> Array:
        return (
            array.astype(self._floats, copy=False) if array.dtype in (FLOAT32, FLOAT64) else array
        )

    def in_layout(self, arrays: Any) -> Any:
        """Whatever has channels, as the images do, gets the model's order of axes."""

        def one(array: Array) -> Array:
            return array.transpose(channels_last(array.ndim)) if array.ndim == self._rank else array

        return tree.mapped(one, arrays) if self._is_last else arrays

    def x(self, x: Any) -> Any:
        return self.in_layout(tree.mapped(self._typed, x))

    def target(self, target: Any, task: Task, output: Shape | None) -> Any:
        if isinstance(target, MixedTargets):
            first, second = (self.target(own, task, output) for own in target[:2])
            return MixedTargets(first, second, target.shares)
        return self.x(task.taught(target, output))

    def batches(self, portions: Iterable[Portion]) -> Iterator[Portion]:
        """With their inputs as the model takes them. A GPU gets those while a step runs."""
        device, portions = self._net.device, (own._replace(x=self.x(own.x)) for own in portions)
        if device == "cpu":
            yield from portions
            return
        uploads = (
            own._replace(x=tree.mapped(lambda x: to_device(x, device), own.x)) for own in portions
        )
        taken = ahead(lambda _: next(uploads, None), range(sys.maxsize), threads=1, depth=_AHEAD)
        with closing(taken):
            while (portion := next(taken)) is not None:
                yield portion
