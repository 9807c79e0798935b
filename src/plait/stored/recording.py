"""From a model to its stored graph. Each routine is checked against the model's own trace.

The model first gets `FreeSize`s in its shapes. If its code acts differently on those, it gets plain
numbers, and then only the batch is free. Where the code fixes the batch size, as `len(x)` does, it
is recorded at two sizes, and each number that differs becomes a line through its two values.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from plait.core.errors import Error
from plait.core.interrupts import contained
from plait.core.layout import order_of, row_major
from plait.core.notices import muted
from plait.graph import tree
from plait.graph.nodes import Type, Value
from plait.graph.state import State
from plait.graph.trace import Trace, tracing
from plait.nn import Module, Parameter, passes
from plait.nn.noise import Random
from plait.nn.parts import Counter, HasParts, walk
from plait.stored import format
from plait.stored.format import Routine, Step, StoredGraph, StoredPart
from plait.stored.model import GraphModel
from plait.stored.recorder import Constants, GraphRecorder, PythonCodeError, contents
from plait.stored.replay import Player

# Each of these batch sizes gets a routine, unless one covers it already.
_BATCHES = 1, 2, 3
# A routine must cover this size too, or else the batch is not free.
_UNSEEN_BATCH = 60


@contained
def recorded(model: Module, inputs: Sequence[Type]) -> StoredGraph:
    """Raises `PythonCodeError` for a model that a graph cannot stand in for.

    The graph takes its channels first, whatever layout a `Builder` has given the model.
    """
    if type(model) is GraphModel:
        return model.graph
    found: dict[int, tuple[Any, list[str]]] = {}
    for name, part in walk(model):
        if _kind(part):
            found.setdefault(id(part), (part, []))[1].append(name)
    named, constants = {names[0]: part for part, names in found.values()}, Constants()
    with muted():
        modes = [_Mode(model, inputs, on, named, constants).routines() for on in (True, False)]
    if sum(len(routine) for mode in modes for routine in mode) > format.MAX_STEPS:
        raise PythonCodeError(f"its graph has over {format.MAX_STEPS:,} steps")
    parts = [StoredPart(_kind(part), names, _order(part)) for part, names in found.values()]
    return StoredGraph(inputs, parts, modes[0], modes[1], constants.arrays)


def _kind(part: object) -> str:
    if isinstance(part, Parameter):
        return format.FROZEN if part.frozen else format.PARAMETER
    if isinstance(part, Counter):
        return format.COUNTER if part.in_state_dict else ""
    if isinstance(part, Random):
        return format.RANDOM
    return format.BUFFER if isinstance(part, State) else ""


def _order(part: object) -> tuple[int, ...] | None:
    order = order_of(part.spec.strides) if isinstance(part, State) else ()
    return None if order == row_major(len(order)) else order


class _Mode:
    """Records training or inference."""

    def __init__(
        self,
        model: Module,
        inputs: Sequence[Type],
        training: bool,
        parts: dict[str, Any],
        constants: Constants,
    ) -> None:
        self._model, self._inputs, self._training = model, inputs, training
        self._parts, self._constants = parts, constants
        self._names = {id(part): name for name, part in parts.items()}
        self._states: list[State] = []

    def routines(self) -> list[Routine]:
        own = self._inputs[0].shape[0] if self._inputs and self._inputs[0].shape else None
        if own is None:
            return [self._at(0)]
        found: list[Routine] = []
        # A batch of 1 comes late, because code often treats it as a case of its own.
        for batch in dict.fromkeys([max(own, 2), own, *_BATCHES]):
            if not self._covers(found, batch) and self._works_at(batch):
                found.insert(0, self._general(batch) if batch > 1 else self._at(batch))
        if not found:
            self._work(own)  # Raises the model's own error.
        if not self._covers(found, _UNSEEN_BATCH) and self._works_at(_UNSEEN_BATCH):
            raise PythonCodeError("what its forward does depends on the batch size")
        return found

    def _covers(self, routines: Sequence[Routine], batch: int) -> bool:
        player, inputs = self._player(), self._with_batch(batch)
        routine = next((own for own in routines if player.accepts(own, inputs)), None)
        if routine is None or not _has_lines(routine):
            return routine is not None
        return not self._works_at(batch) or self._agrees(routine, batch)

    def _general(self, batch: int) -> Routine:
        """A routine for this batch size, and if possible for others."""
        routine = self._at(batch)
        if self._player().accepts(routine, self._with_batch(3 * batch)):
            return routine
        with suppress(Exception):  # The model's code may raise anything at another size.
            other = self._at(3 * batch)
            fitted = [Step(*x) for x in _lines(routine, other, batch, 3 * batch)]
            if self._agrees(fitted, 2 * batch):
                return fitted
        return routine

    def _at(self, batch: int) -> Routine:
        try:
            if self._agrees(routine := self._recorded(batch, free_sizes=True), batch):
                return routine
        except PythonCodeError:
            raise
        except Exception:  # The model's code may raise anything when it gets a FreeSize.
            pass
        if not self._agrees(routine := self._recorded(batch, free_sizes=False), batch):
            raise PythonCodeError("its forward does not do the same at every call")
        return routine

    def _recorded(self, batch: int, *, free_sizes: bool) -> Routine:
        recorder = GraphRecorder(self._names, self._constants, free_sizes)
        with tracing(recorder), _restoring(self._model):
            return recorder.finish(
                self._forward(list(map(recorder.input, self._with_batch(batch))))
            )

    def _forward(self, inputs: Sequence[Value]) -> Any:
        with passes.passing(self._model, training=self._training):
            return self._model(*inputs)

    def _works_at(self, batch: int) -> bool:
        try:
            self._work(batch)
        except Exception:  # The model's code may raise anything.
            return False
        return True

    def _agrees(self, routine: Routine, batch: int) -> bool:
        try:
            return self._work(batch, routine) == self._work(batch)
        except Error:
            return False

    def _work(self, batch: int, routine: Routine | None = None) -> Hashable:
        """Equal for traces that compute the same."""
        with tracing() as trace, _restoring(self._model):
            inputs = list(map(trace.input, self._with_batch(batch)))
            if routine is None:
                return _outline(trace, self._forward(inputs), self._parts)
            with passes.passing(self._model, training=self._training):
                return _outline(trace, self._player().play(routine, inputs), self._parts)

    def _player(self) -> Player:
        self._states += map(State, self._constants.arrays[len(self._states) :])
        return Player(self._parts, self._states)

    def _with_batch(self, batch: int) -> list[Type]:
        """The inputs that are as long as the first one are taken for batches."""
        first = self._inputs[0].shape[:1] if self._inputs else ()
        return [
            x._replace(shape=(batch, *x.shape[1:])) if first and x.shape[:1] == first else x
            for x in self._inputs
        ]


@contextmanager
def _restoring(model: Module) -> Iterator[None]:
    """Takes back what `forward` leaves in attributes, such as a size."""
    modules = [model, *(part for _, part in walk(model) if isinstance(part, HasParts))]
    before = [(vars(x), dict(vars(x))) for x in modules if hasattr(x, "__dict__")]
    try:
        yield
    finally:
        for attributes, old in before:
            attributes.clear()
            attributes.update(old)


def _outline(trace: Trace, returned: Any, parts: dict[str, Any]) -> Hashable:
    outputs = [trace.value_of(y, "the model's output") for y in tree.leaves(returned)]
    graph, own = trace.graph(outputs), set(map(id, parts.values()))
    keys: dict[Value, Hashable] = {x: ("input", n) for n, x in enumerate(trace.inputs)}
    for state, x in trace.captured.items():
        keys[x] = id(state) if id(state) in own else contents(state.value)
    keys |= {y: n for n, y in enumerate(y for node in graph.nodes for y in node.outputs)}
    return (
        tuple((node.op, *map(keys.get, node.inputs)) for node in graph.nodes),
        tuple(map(keys.get, outputs)),
        frozenset((keys[old], keys[new]) for old, new in graph.updates),
    )


def _lines(a: Any, b: Any, m: int, n: int) -> Any:
    """What is `a` at the batch size m, and `b` at n. A ValueError if no lines can join them."""
    if type(a) is type(b) is int and a != b and not (b - a) % (n - m):
        return {"batch": [slope := (b - a) // (n - m), a - slope * m]}
    if isinstance(a, dict) and a.keys().isdisjoint(["step", "constant", "array"]):
        return {key: _lines(a[key], b[key], m, n) for key in a | b}
    if isinstance(a, list | tuple):
        return [_lines(x, y, m, n) for x, y in zip(a, b, strict=True)]
    if a != b:
        raise ValueError("the routines differ")
    return a


def _has_lines(routine: Routine) -> bool:
    entries = (x for step in routine for x in format.nested([step.arguments, step.options]))
    return any(isinstance(x, dict) and "batch" in x for x in entries)
