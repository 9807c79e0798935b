"""Plans: check, compile and size once, then run as often as wanted."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.backends.cpu import settings
from plait.backends.gpu.device import Gpu
from plait.core.arrays import AnyArray, as_any_array, shares_memory, strides_of
from plait.core.device_array import DeviceArray
from plait.core.errors import InvalidArgument
from plait.core.interrupts import contained
from plait.core.layout import dense_strides
from plait.core.spec import Spec, spec_of
from plait.graph import tree
from plait.graph.inspect import Graph, inspected
from plait.graph.nodes import Type, Value
from plait.graph.trace import active, current, tracing
from plait.graph.views import Named
from plait.runtime import devices
from plait.runtime.budget import Budget
from plait.runtime.compiling import Compilation
from plait.runtime.executable import strides_like
from plait.runtime.inputs import check_match, to_any_array
from plait.runtime.stream import Stream
from plait.runtime.workspace import Workspace


class Plan:
    """A function compiled for inputs of one shape, type and layout. Made by `plait.plan`."""

    @contained
    def __init__(
        self,
        function: Callable[..., Any],
        specs: Sequence[Spec],
        gpu: Gpu | None,
        *,
        who: str = "plan",
        workspace: Workspace | None = None,
        budget: Budget | None = None,
    ) -> None:
        with tracing() as trace:
            returned = function(*(trace.input(Type(s.shape, s.dtype)) for s in specs))
            results = [trace.value_of(x, f"{who}: a result") for x in tree.leaves(returned)]
        self.who, self._count = who, len(specs)
        self._structure = tree.mapped(lambda _: Ellipsis, returned)
        self.states = tuple(trace.captured)
        strides = [strides_like(result, specs[0] if specs else None) for result in results]
        inputs = [*specs, *(state.spec for state in self.states)]
        self.dataflow = trace.graph(results)
        self._workspace, place = workspace or Workspace(), gpu or settings.current()
        job = Compilation(self.dataflow, inputs, strides, place, len(self.states), derives=True)
        if budget is None:
            self.executable = job.compiled()
        else:  # Before the first run, state such as an optimiser's may not have its memory yet.
            change = self._workspace.held_bytes(gpu) or -sum(s.spec.nbytes for s in trace.updated)
            self.executable = budget.compiled(who, job, change)
        self._updated, self.followed = trace.updated, trace.followed
        # What is computed from state alone, and the state's versions that it was computed from.
        self._derived: AnyArray | None = None
        self._versions: list[object] | None = None
        self._refreshing = threading.RLock()

    @property
    def device(self) -> str:
        """Where it runs: "cpu", or a name such as "cuda:0"."""
        return gpu.name if (gpu := self.executable.gpu) else "cpu"

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self.executable.inputs[: self._count]

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """The results in the order returned. Arrays given as `out` must match them."""
        return self.executable.outputs

    @property
    def workspace_bytes(self) -> int:
        """The memory that a run needs for the values inside it."""
        return self.executable.aligned_bytes

    @property
    def derived_bytes(self) -> int:
        """The memory that the plan keeps for what it computes from unchanged parameters."""
        return self.executable.derived_bytes

    @property
    def graph(self) -> Graph:
        """The forward and gradient nodes as they were traced."""
        return inspected(self.dataflow, self._count)

    def explain(self) -> str:
        """The kernels in order: what is fused into each, its algorithm and its work items."""
        return self.executable.explain()

    def __call__(
        self, *inputs: Any, out: Any = None, workspace: Any = None, stream: Stream | None = None
    ) -> Any:
        """Runs the plan, and returns arrays in the structure that the function returned.

        With `stream`, the arrays are checked now and filled when the stream gets to them.
        """
        who, executable = self.who, self.executable
        if active():
            raise InvalidArgument(f"{who}: a plan cannot run while tracing; call its function")
        if len(inputs) != self._count:
            raise InvalidArgument(f"{who}: got {len(inputs)} inputs; the plan takes {self._count}")
        arrays = [to_any_array(source, who) for source in inputs]
        for n, array in enumerate(arrays):
            check_match(who, f"input {n}", array, executable.inputs[n])
        outs = self._outs(out)
        executable.check_places(who, [*arrays, *outs])
        executable.check_overlap(who, arrays, outs, range(self._count))
        results = executable.results(who, arrays, outs)
        room = None if workspace is None else self._checked_workspace(workspace, arrays + results)
        if stream is None:
            self._run(arrays, results, room)
        elif isinstance(stream, Stream):
            if any(isinstance(x, np.ndarray) and not x.flags.aligned for x in inputs):
                raise InvalidArgument(f"{who}: an input on a stream must be aligned to its type")
            if executable.gpu and stream.gpu is not executable.gpu:
                raise InvalidArgument(f"{who}: the plan is for {self.device}; the stream is not")
            stream.call(self._run, [*map(_held, arrays)], [*map(_held, results)], _held(room))
        else:
            raise InvalidArgument(f"{who}: stream is {stream!r}; expected a plait.Stream")
        return tree.rebuilt(self._structure, results)

    def _run(
        self, arrays: Sequence[AnyArray], results: Sequence[AnyArray], room: AnyArray | None
    ) -> None:
        versions = [state.version for state in self.states] if self.derived_bytes else None
        if versions == self._versions:
            self._launch(arrays, results, room, refresh=False)
            return
        with self._refreshing:
            self._launch(arrays, results, room, refresh=versions != self._versions)
            self._versions = versions

    def _launch(
        self, arrays: Sequence[AnyArray], results: Sequence[AnyArray], room: Any, *, refresh: bool
    ) -> None:
        executable = self.executable
        if self._derived is None:
            what = f"{self.who}: the transformed weights"
            self._derived = executable.allocate(self.derived_bytes, what)
        results = [*results, self._derived]
        states = executable.located(self.states)
        self._note_writes()  # Also before the run, since Ctrl-C may cut the call below short.
        try:
            if room is None:
                self._workspace.run(self.who, executable, arrays, states, results, refresh)
            else:
                executable.run(arrays, states, results, room, refresh)
        finally:
            self._note_writes()

    def _note_writes(self) -> None:
        on_a_gpu = self.executable.gpu is not None
        for state in self._updated:
            state.note_write(on_a_gpu=on_a_gpu)

    def _outs(self, out: Any) -> list[AnyArray | None]:
        if out is None:
            return [None] * len(self.outputs)
        given = list(out) if isinstance(out, tuple | list) else [out]
        if len(given) != len(self.outputs):
            raise InvalidArgument(
                f"{self.who}: out has {len(given)} arrays; the plan has {len(self.outputs)} results"
            )
        outs = [None if x is None else as_any_array(x, self.who, writable=True) for x in given]
        for n, (array, spec) in enumerate(zip(outs, self.outputs, strict=True)):
            if array is not None:
                check_match(self.who, f"out {n}", array, spec)
        return outs

    def _checked_workspace(self, workspace: Any, others: Sequence[AnyArray]) -> AnyArray:
        room = as_any_array(workspace, f"{self.who}: workspace")
        place = room.device if isinstance(room, DeviceArray) else "cpu"
        if place != self.device:
            raise InvalidArgument(
                f"{self.who}: the workspace is on {place}, and the plan is for {self.device}"
            )
        is_fit = isinstance(room, DeviceArray) or (room.flags.writeable and room.flags.aligned)
        if not is_fit or strides_of(room) != dense_strides(room.shape):
            raise InvalidArgument(f"{self.who}: the workspace must be contiguous and writable")
        if room.nbytes < self.workspace_bytes:
            raise InvalidArgument(
                f"{self.who}: the workspace has {room.nbytes} bytes; the plan needs "
                f"{self.workspace_bytes}"
            )
        if any(shares_memory(room, other) for other in others):
            raise InvalidArgument(f"{self.who}: the workspace overlaps an input or a result")
        return room


def _held(array: Any) -> Any:
    """A view for a stream to hold. It keeps the memory alive, and the caller cannot resize it."""
    return array.view() if isinstance(array, np.ndarray) else array


def plan(
    function: Callable[..., Any], *specs: Any, device: str | None = None, named: Sequence[str] = ()
) -> Plan:
    """Traces `function` on inputs that `specs` describe, and compiles it. No data is touched.

    Parameters that the function uses are read at every run; plain arrays are copied now.
    `device` is by default that of any arrays among the specs, or else "cpu".
    With `named`, the plan returns a pair: the function's result, and a dict of the values that
    `ops.name` gave those names.
    """
    if not callable(function):
        raise InvalidArgument(f"plan: got {type(function).__name__}; expected a function")
    check_arity("plan: the function", function, *specs)
    given = [s if isinstance(s, Spec) else to_any_array(s, "plan") for s in specs]
    described = [s if isinstance(s, Spec) else spec_of(s) for s in given]
    gpu = devices.chosen("plan", device, given)
    if not isinstance(named, tuple | list) or not all(isinstance(name, str) for name in named):
        raise InvalidArgument(f"plan: named is {named!r}; it must be a list of names")
    if not named:
        return Plan(function, described, gpu)
    return Plan(lambda *inputs: (function(*inputs), _named_values(named)), described, gpu)


def _named_values(names: Sequence[str]) -> dict[str, Value]:
    found: dict[str, list[Value]] = defaultdict(list)
    for node in current().nodes:
        if isinstance(node.op, Named):
            found[node.op.tag] += node.outputs
    for name in names:
        if (count := len(found.get(name, ()))) != 1:
            known = ", ".join(map(repr, found)) or "none"
            raise InvalidArgument(
                f"plan: {count} values are named {name!r}; there must be one (names: {known})"
            )
    return {name: found[name][0] for name in names}


def check_arity(who: str, function: Callable[..., Any], /, *inputs: Any, **options: Any) -> None:
    try:
        expected = inspect.signature(function)
    except (TypeError, ValueError):  # Not every callable has a signature.
        return
    try:
        expected.bind(*inputs, **options)
    except TypeError as error:
        raise InvalidArgument(f"{who}: it cannot take {len(inputs)} inputs: {error}") from None
