"""A schedule compiled for the CPU: native segments between host nodes, over one workspace."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from plait.backends.cpu.jit import compiler
from plait.backends.cpu.jit.scheduler import RunWords
from plait.backends.cpu.jit.team import NativeCall, Segment, scratch_stride
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.lowering import lower
from plait.backends.cpu.overlap import Place, Touched, leads
from plait.backends.cpu.self_check import check_once
from plait.backends.cpu.settings import Settings
from plait.backends.cpu.turns import Turn, in_turns
from plait.backends.steps import ProgramStep, is_timing, run_timed
from plait.core.collector import without_collections
from plait.graph.arena import place
from plait.graph.kinds import Host
from plait.graph.schedule import Schedule
from plait.graph.tasks import FusedTask
from plait.graph.tensors import Storage, Tensor

_LARGE = 1 << 19  # Elements.


@without_collections()
def _steps(
    schedule: Schedule, settings: Settings
) -> tuple[list[ProgramStep[Call]], list[ProgramStep[Call]]]:
    """The steps that depend on state alone, and the steps of every run."""
    fixed, steps, backwards = list[ProgramStep[Call]](), list[ProgramStep[Call]](), True
    for task in schedule.tasks:
        # Large tasks run forwards and backwards in turn, so each starts on data still in cache.
        backwards ^= any(math.prod(part.shape) >= _LARGE for part in task.fragments())
        if isinstance(task.op, Host):
            steps.append(ProgramStep(task, None))
            continue
        for call in lower(task, settings.machine.target, settings.threads):
            if call.made:
                reads = [storage for storage in call.storages() if storage is not call.made]
                call.made.is_fixed = bool(reads) and all(storage.is_fixed for storage in reads)
            is_fixed = task.is_fixed or (call.made and call.made.is_fixed)
            step = ProgramStep(task, replace(call, backwards=backwards))
            (fixed if is_fixed else steps).append(step)
    return fixed, steps


class Program:
    """The fixed steps store their results in one extra tensor, which follows the outputs."""

    def __init__(self, schedule: Schedule, settings: Settings) -> None:
        self.settings = settings
        self.fixed_steps, self.steps = _steps(schedule, settings)
        self._fixed_slot, self._may_replace = schedule.tensors, defaultdict[int, list[int]](list)
        for result, source in schedule.in_place:
            self._may_replace[schedule.tensors - len(schedule.outputs) + result].append(source)
        kept = [storage for step in self.fixed_steps for storage in step.storages()]
        self._fixed_offsets, self.fixed_bytes = place([kept])
        self.turns = in_turns(self.steps, settings.threads, partial(Touched.by, places=self._apart))
        self._offsets, self.arena_bytes = place(
            (storage for storage in step.storages() if not storage.is_fixed)
            for step, _ in self.turns
        )
        self._flush_denormals = not schedule.keeps_denormals
        every = self.fixed_steps + self.steps
        units = {step.call.unit for step in every if step.call and step.call.unit}
        for unit in units:
            check_once(unit, settings)
        # Only where products flush denormals anyway, so that moving data alone changes no bit.
        flushes = self._flush_denormals and any(unit.left == "bfloat16" for unit in units)
        machine = replace(settings.machine, flushes_bfloat16=flushes)
        calls = {id(step): step.call for step in every if step.call}
        kernels = [call.kernel for call in calls.values()]
        codes = compiler.load_all(kernels, machine, settings.cache, settings.threads)
        self._codes = dict(zip(calls, codes, strict=True))
        self.threads = min(settings.threads, max((c.items for c in calls.values()), default=1))
        self.scratch_bytes = scratch_stride(codes)
        self.workspace_bytes = self.arena_bytes + self.threads * self.scratch_bytes
        self._fixed_turns = list(map(Turn.whole, self.fixed_steps))
        self._fixed_parts = self._parts_of(self._fixed_turns)
        self._parts = self._parts_of(self.turns)
        self.holds = schedule.holds("cpu")

    def _parts_of(self, turns: Sequence[Turn]) -> list[Part]:
        """Some of the turns, ready to run."""
        parts, openmp = list[Part](), self.settings.openmp
        for is_native, run in itertools.groupby(turns, lambda turn: turn.step.call is not None):
            if is_native:
                own = list(run)
                segment = Segment(
                    list(map(self._bound, own, self.leads(own))),
                    self.settings.cache,
                    threads=self.threads,
                    flush_denormals=self._flush_denormals,
                    scratch_offset=self.arena_bytes,
                    openmp=None if openmp is None else (openmp, self.settings.threads),
                )
                parts.append(segment)
            else:
                parts += [HostNode(step.task, self._locate) for step, _ in run]
        return parts

    def leads(self, turns: Sequence[Turn]) -> list[int]:
        """How many of the calls before each one need not be finished when it starts."""
        if self.threads == 1 or len(turns) == 1:
            return [0] * len(turns)
        steps = {id(step): step for step, _ in turns}
        touched = {key: Touched.by(step, self._places) for key, step in steps.items()}
        return leads([touched[id(step)] for step, _ in turns])

    def _apart(self, storage: Storage) -> list[Place]:
        """Like `_places`, before any storages share memory."""
        return [(-id(storage), 0, 1)] if storage.slot is None else self._places(storage)

    def _places(self, storage: Storage) -> list[Place]:
        block, start = self._locate(storage, 0)
        if storage.slot is None:
            return [(block, start, start + storage.nbytes)]
        # A result may be the very array of an input.
        slots = storage.slot, *self._may_replace.get(storage.slot, ())
        return [(RunWords.TENSORS + slot, 0, 1) for slot in slots]

    def run(self, workspace: int, tensors: Sequence[int], *, refresh: bool = False) -> None:
        """Runs on memory that matches the schedule. `refresh` first runs the fixed steps."""
        parts = self._fixed_parts + self._parts if refresh else self._parts
        if not self.holds and is_timing() is None:  # Spares an eager call the ExitStack.
            for part in parts:
                part.run(workspace, tensors)
            return
        with ExitStack() as held:
            for hold in self.holds:
                held.enter_context(hold())
            if is_timing() is None:
                for part in parts:
                    part.run(workspace, tensors)
                return
            turns = self._fixed_turns * refresh + self.turns
            alone = [(turn.step, self._parts_of([turn])[0]) for turn in turns]
            run_timed([(step, partial(part.run, workspace, tensors)) for step, part in alone])

    def cut_at(self, kind: type[Host]) -> tuple[Sequence[Part], HostNode, Sequence[Part]]:
        """The one host node of a kind, with what runs before it and after it."""
        ((at, node),) = (
            (n, part)
            for n, part in enumerate(self._parts)
            if isinstance(part, HostNode) and isinstance(part.task.op, kind)
        )
        return self._parts[:at], node, self._parts[at + 1 :]

    def _locate(self, storage: Storage | None, amount: int) -> tuple[int, int]:
        """Which of the `RunWords` holds the base address, and what to add to that address."""
        if storage is None:
            return RunWords.ZERO, amount
        if storage.slot is not None:
            return RunWords.TENSORS + storage.slot, amount
        if storage.is_fixed:
            return RunWords.TENSORS + self._fixed_slot, self._fixed_offsets[storage] + amount
        return RunWords.WORKSPACE, self._offsets[storage] + amount

    def _bound(self, turn: Turn, lead: int) -> NativeCall:
        (step, items), call = turn, turn.step.call
        assert call is not None
        arguments = [self._locate(*own) for own in call.arguments]
        return NativeCall(
            self._codes[id(step)], len(items), call.backwards, arguments, lead, items.start
        )


@dataclass(frozen=True)
class HostNode:
    task: FusedTask
    locate: Callable[[Storage | None, int], tuple[int, int]]

    def run(self, workspace: int, tensors: Sequence[int]) -> None:
        assert isinstance(self.task.op, Host)
        reads, stores = self.places(workspace, tensors)
        self.task.op.run(
            [tensor.array(base) for tensor, base in reads],
            [tensor.array(base, writable=True) for tensor, base in stores],
        )

    def places(self, workspace: int, tensors: Sequence[int]) -> list[list[tuple[Tensor, int]]]:
        """Its inputs and its results, each with the address of its storage."""
        bases = [workspace, *tensors]

        def placed(tensor: Tensor) -> tuple[Tensor, int]:
            position, offset = self.locate(tensor.storage, 0)
            return tensor, offset + bases[position - RunWords.WORKSPACE]

        reads = [tensor for fragment in self.task.operands for tensor in fragment.reads]
        return [list(map(placed, own)) for own in (reads, self.task.epilogue.stores)]


Part: TypeAlias = Segment | HostNode
