"""The steps of a program, as every back end lists them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from plait.core.interrupts import uninterrupted
from plait.graph.tasks import FusedTask
from plait.graph.tensors import Storage


@dataclass(frozen=True, kw_only=True)
class KernelCall(ABC):
    """A kernel with its arguments. Its `items` are the pieces of work that may run at once."""

    items: int
    detail: str  # For `Plan.explain`.
    flops: int = 0
    share: float = 1  # How much it touches of the tensors of its task's epilogue.
    losers: Callable[[], str] | None = None  # Describes the algorithms that were not chosen.

    @abstractmethod
    def storages(self) -> list[Storage]: ...


C = TypeVar("C", bound=KernelCall)
_HELPERS = {
    "stage": "staging",
    "drain": "draining",
    "merge": "merging",
    "sum": "merging",
    "chain": "chain of reductions",
}


@dataclass(frozen=True)
class ProgramStep(Generic[C]):
    """One kernel call of a task. If `call` is None, the task runs in Python."""

    task: FusedTask
    call: C | None

    @property
    def name(self) -> str:
        epilogue = self.task.epilogue
        made = epilogue.stores[0] if epilogue.stores and not epilogue.formula.results else epilogue
        shape = "x".join(map(str, made.shape)) or "scalar"
        how = self.call.detail if self.call else "in Python"
        return f"{' + '.join(self.task.labels)} [{shape}]: {how}"

    @property
    def kind(self) -> str:
        """A few words that kernels with like work share."""
        method = self.call.detail.split()[0].rstrip(",") if self.call else ""
        if method in _HELPERS:
            return _HELPERS[method]
        if self.task.op:
            return self.task.op.name + f" ({method})" * (method in ("Winograd", "depthwise"))
        return "reduction" if self.task.reduction else "elementwise"

    @property
    def nbytes(self) -> int:
        """About the least memory that it must read and write: each tensor that it touches, once."""
        sizes = {storage: storage.nbytes for storage in self.storages()}
        touched = self.call.storages() if self.call else []
        for part in self.task.fragments():
            share = self.call.share if self.call and part is self.task.epilogue else 1
            for tensor in *part.reads, *part.stores:
                if tensor.storage and tensor.storage in touched and tensor.is_streamed:
                    sizes[tensor.storage] = int(tensor.nbytes * share)
        return sum(sizes.values())

    def storages(self) -> Iterator[Storage]:
        """The storages that the step touches, apart from the plan's inputs and outputs."""
        task, call = self.task, self.call
        used = call.storages() if call else [t.storage for t in task.reads + task.stores]
        return (storage for storage in used if storage is not None and storage.slot is None)


Times: TypeAlias = list[tuple[ProgramStep[Any], float]]
_times: ContextVar[Times | None] = ContextVar("times", default=None)
is_timing = _times.get


@contextmanager
def timing() -> Iterator[Times]:
    """Programs in this block run step by step, with the same results, and list their seconds."""
    times: Times = []
    token = _times.set(times)
    try:
        yield times
    finally:
        _times.reset(token)


def run_timed(steps: Iterable[tuple[ProgramStep[Any], Callable[[], float | None]]]) -> None:
    """Times each step's functions. One with a better clock returns the seconds itself."""
    found: dict[int, tuple[ProgramStep[Any], float]] = {}
    times, token = _times.get(), _times.set(None)
    assert times is not None
    try:
        with uninterrupted():
            for step, run in steps:
                start = time.perf_counter()
                seconds = run() or time.perf_counter() - start
                found[id(step)] = step, found.get(id(step), (step, 0))[1] + seconds
    finally:
        _times.reset(token)
        times += found.values()


def described(
    fixed: Sequence[ProgramStep[Any]], steps: Sequence[ProgramStep[Any]]
) -> Iterator[str]:
    """One numbered line for each step, and below it any algorithms that lost.

    The `fixed` steps depend on state alone, so they run only when state has changed.
    """
    every = [*((step, ", when state changes") for step in fixed), *((step, "") for step in steps)]
    for n, (step, when) in enumerate(every, 1):
        yield f"{n:4} {step.name}" + (f", {step.call.items} items{when}" if step.call else "")
        if step.call and step.call.losers and (losers := step.call.losers()):
            yield f"       {losers}"
