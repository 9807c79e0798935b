"""A forward pass that one plan runs and another differentiates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from plait.core.arrays import CACHE_LINE, AnyArray, address
from plait.core.device_array import Accelerator, DeviceArray
from plait.core.errors import InvalidArgument
from plait.core.layout import channels_last, dense_strides, round_up
from plait.core.spec import Spec
from plait.graph.autodiff import backpropagate, saved_values
from plait.graph.kinds import Elementwise
from plait.graph.nodes import Node, Value
from plait.graph.state import State
from plait.graph.trace import current
from plait.graph.views import Alias, BroadcastTo, Positions, View


class Shelf:
    """Memory that tapes take turns to keep their values in. Its owner runs one plan at a time."""

    def __init__(self) -> None:
        self.memory: AnyArray | None = None
        self._is_busy = False

    @contextmanager
    def reserved(self, nbytes: int, allocate: Callable[[int, str], AnyArray]) -> Iterator[None]:
        """Reserves `nbytes` for the length of a run. If the memory grows, its contents are lost."""
        if self._is_busy:
            raise InvalidArgument("Network: a layer cannot run the phases of its own network")
        if self.memory is None or nbytes > self.memory.nbytes:
            self.memory = None  # The old memory goes before the new comes.
            self.memory = allocate(nbytes, "forward: what the backward pass needs")
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False


class _Shelved(State):
    """A saved value. It lies on a shelf, and only plans read and write it."""

    def __init__(self, value: Value, shelf: Shelf, offset: int) -> None:
        self._spec = Spec(*value.type, dense_strides(value.shape, channels_last(value.ndim)))
        self._shelf, self._offset = shelf, offset

    def host_address(self) -> int:
        memory = self._shelf.memory
        assert isinstance(memory, np.ndarray)
        return address(memory) + self._offset

    def gpu_copy(self, gpu: Accelerator) -> DeviceArray:
        memory = self._shelf.memory
        assert isinstance(memory, DeviceArray)
        return memory.region.window(self._offset, self.shape, self.dtype, self._spec.strides)


class Tape:
    """Saves the values that a later backward pass needs. Make it at the end of a forward trace.

    Gradients may later start at any of `results`, and are wanted for `sources`.
    """

    def __init__(self, results: Sequence[Value], sources: Sequence[Value], shelf: Shelf) -> None:
        trace = current()
        self._nodes = tuple(trace.nodes)
        unchanged = {v: state for state, v in trace.captured.items() if state not in trace.updated}
        made = [*trace.inputs, *trace.captured.values()]
        made += [value for node in self._nodes for value in node.outputs]
        found = backpropagate(self._nodes, [(y, Value(*y.type, trace)) for y in results], sources)
        gradients = [grad for grad in found if grad is not None]
        needed = set(saved_values(trace.nodes[len(self._nodes) :], gradients))
        self._repeated = self._cheap_nodes(needed, set(unchanged))
        for node in self._repeated:
            needed.difference_update(node.outputs)
        # The states that the backward pass reads in place, which must not change before it.
        self.borrowed = [state for value, state in unchanged.items() if value in needed]
        self._states: dict[Value, State] = {}
        self.nbytes = 0
        for value in filter(needed.__contains__, made):
            if value in unchanged:
                self._states[value] = unchanged[value]
                continue
            self._states[value] = state = _Shelved(value, shelf, self.nbytes)
            trace.assign(state, value)
            self.nbytes += round_up(state.spec.nbytes, CACHE_LINE)

    def _cheap_nodes(self, needed: set[Value], at_hand: set[Value]) -> set[Node]:
        """The nodes that the backward pass runs again, so that their results need not be saved.

        Their inputs, which are at hand anyway or are smaller, are added to `needed`.
        """
        for node in reversed(self._nodes):
            if isinstance(node.op, BroadcastTo) and node.outputs[0] in needed:
                needed.update(node.inputs)
        at_hand, cheap, repeated = at_hand | needed, [], set()
        for node in self._nodes:
            is_light = isinstance(node.op, View | Alias | Elementwise | Positions)
            if is_light and at_hand.issuperset(node.inputs):
                at_hand.update(node.outputs)
                cheap.append(node)
        for node in reversed(cheap):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                repeated.add(node)
        return repeated

    def reopen(self) -> tuple[list[Node], Callable[[Value], Value]]:
        """The forward nodes, copied for the current trace, and a function that finds twins.

        A value's *twin* stands for it in the current trace. If the value is neither saved nor
        computed again, no node makes its twin, and no gradient needs it.
        """
        trace, nodes = current(), []
        twins = {value: trace.value_of(state, "backward") for value, state in self._states.items()}

        def twin(value: Value) -> Value:
            return twins.setdefault(value, Value(*value.type, trace))

        for node in self._nodes:
            inputs = tuple(map(twin, node.inputs))
            if node in self._repeated:
                twins.update(zip(node.outputs, trace.add(node.op, inputs), strict=True))
            nodes.append(Node(node.op, inputs, tuple(map(twin, node.outputs)), node.label))
        return nodes, twin
