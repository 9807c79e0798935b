"""A compiled graph, and the checks of its arrays' overlaps and contents."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence

import numpy as np

from plait.backends.cpu import settings
from plait.backends.cpu.program import Program
from plait.core import arrays
from plait.core.arrays import Array, address, format_bytes, shares_memory
from plait.core.errors import InvalidArgument
from plait.core.layout import Strides, dense_strides, order_of
from plait.core.lru import Lru
from plait.core.spec import Spec
from plait.graph.nodes import Graph, Value
from plait.graph.schedule import RangeCheck, schedule

_compiled: Lru[Executable] = Lru(128)


def strides_like(value: Value, like: Spec | None) -> Strides:
    """Dense strides for a result: in `like`'s memory order if it has as many axes."""
    if value.order is not None:
        return dense_strides(value.shape, value.order)
    follows = like is not None and len(like.shape) == value.ndim
    return dense_strides(value.shape, order_of(like.strides) if like and follows else None)


def compiled(
    graph: Graph, inputs: Sequence[Spec], outputs: Sequence[Strides | None], states: int = 0
) -> Executable:
    """The executable of a graph, shared with every graph that does the same work."""
    key = graph.fingerprint(), tuple(inputs), tuple(outputs), states, settings.current()
    return _compiled.get(key) or _compiled.put(key, Executable(graph, inputs, outputs, states))


class Executable:
    """It never changes after it is made, so any number of threads may run it at once."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Spec], outputs: Sequence[Strides | None], states: int
    ) -> None:
        planned = schedule(graph, [spec.strides for spec in inputs], outputs, states)
        self.inputs = tuple(inputs)
        self.outputs = tuple(Spec(t.shape, t.dtype, t.strides) for t in planned.outputs)
        self._makers = [arrays.maker(y.shape, y.dtype, y.strides) for y in self.outputs]
        self.program = Program(planned, settings.current())
        self.workspace_bytes = self.program.workspace_bytes
        self._in_place, self._checks = planned.in_place, planned.checks

    def explain(self) -> str:
        program = self.program
        summary = (
            f"cpu ({program.settings.machine.target.name}), threads: {program.threads}, "
            f"steps: {len(program.steps)}, arena: {format_bytes(program.arena_bytes)}, "
            f"scratch per thread: {format_bytes(program.scratch_bytes)}, "
            f"derived from state: {format_bytes(program.fixed_bytes)}"
        )
        lines = (f"{n:4} {line}" for n, line in enumerate(program.describe(), 1))
        return "\n".join([summary, *lines])

    def results(self, who: str, outs: Sequence[Array | None] = ()) -> list[Array]:
        """The arrays to run into: the given ones, and new ones for the rest."""
        if not outs:
            return [make(who) for make in self._makers]
        pairs = itertools.zip_longest(self._makers, outs)
        return [make(who) if out is None else out for make, out in pairs]

    def check_overlap(
        self,
        who: str,
        inputs: Sequence[Array],
        outs: Sequence[Array | None],
        replaceable: Container[int],
    ) -> None:
        """Refuses every overlap, unless an `out` is a replaceable input that is safe to replace."""
        for m, out in enumerate(outs):
            if out is None:
                continue
            if any(other is not None and shares_memory(out, other) for other in outs[:m]):
                raise InvalidArgument(f"{who}: two arrays in out overlap")
            for n, array in enumerate(inputs):
                allowed = n in replaceable and (m, n) in self._in_place
                if allowed and array is out:
                    continue
                if shares_memory(out, array) and not (allowed and address(array) == address(out)):
                    raise InvalidArgument(
                        f"{who}: out overlaps input {n}; only elementwise work may write over an "
                        "input, and then out must be that very array"
                    )

    def run(self, tensors: Sequence[int], workspace: int, refresh: bool = False) -> None:
        """Runs on the inputs and then outputs at these addresses, which must match the specs."""
        if self._checks:
            self.check_ranges(tensors)
        self.program.run(workspace, tensors, refresh=refresh)

    def check_ranges(self, tensors: Sequence[int]) -> None:
        for check in self._checks:
            _check_range(check, tensors)


def _check_range(check: RangeCheck, tensors: Sequence[int]) -> None:
    storage = check.tensor.storage
    assert storage is not None
    assert storage.slot is not None
    indices = check.tensor.array(tensors[storage.slot])
    if indices.size and (indices.min() < 0 or indices.max() >= check.count):
        where = tuple(np.argwhere((indices < 0) | (indices >= check.count))[0].tolist())
        sample = f"sample {where[0]}" if where else "the sample"
        inside = f" at {where[1:]}" if where[1:] else ""
        raise InvalidArgument(
            f"{check.who}: {sample} has label {indices[where]}{inside}; with {check.count} "
            f"classes, labels run from 0 to {check.count - 1}"
        )
