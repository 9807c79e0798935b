"""The process's team of worker threads, and the way into native code."""

import array
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from plait.backends.cpu.jit import compiler
from plait.backends.cpu.jit.cache import DiskCache
from plait.backends.cpu.jit.host import host_machine
from plait.backends.cpu.jit.placement import homes
from plait.backends.cpu.jit.scheduler import (
    MAX_ARGUMENTS,
    WINDOW,
    WORDS_PER_LINE,
    CallWords,
    Guest,
    Leader,
    Shared,
    Worker,
)
from plait.core.arrays import CACHE_LINE, Array, address, allocate
from plait.core.errors import DeviceError, Unsupported
from plait.core.interrupts import uninterrupted
from plait.core.layout import round_up
from plait.core.limits import memory_nodes, usable_processors

# ctypes releases the GIL for the length of such a call.
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
# A few hundred microseconds: enough to bridge a barrier, or the Python between two steps.
_SPINS = 10_000
# Where threads outnumber processors, a spinning thread keeps a working one waiting.
_CROWDED_SPINS = 100


class NativeCall(NamedTuple):
    code: compiler.Native
    items: int
    backwards: bool
    arguments: Sequence[tuple[int, int]]  # A position in the frame, and an amount to add.
    lead: int = 0  # How many calls before it may be unfinished when it starts. Less than `WINDOW`.
    first: int = 0  # The number of its first item.


def scratch_stride(codes: Iterable[compiler.Native]) -> int:
    """The scratch memory that each thread needs for these kernels."""
    return round_up(max((code.scratch_bytes for code in codes), default=0), CACHE_LINE)


def call_table(
    calls: Sequence[NativeCall], threads: int, flush_denormals: bool, scratch_offset: int
) -> Array:
    """The words that `CallWords` describes."""
    words = [0] * CallWords.GOALS
    words[CallWords.COUNT] = len(calls)
    words[CallWords.THREADS] = threads
    words[CallWords.FLUSH_DENORMALS] = flush_denormals
    words[CallWords.SCRATCH_OFFSET] = scratch_offset
    words[CallWords.SCRATCH_STRIDE] = scratch_stride(call.code for call in calls)
    for n, call in enumerate(calls):
        words.append(call.items + (words[-WINDOW] if n >= WINDOW else 0))
    for n, (code, items, backwards, arguments, lead, first) in enumerate(calls):
        if len(arguments) > MAX_ARGUMENTS:
            raise Unsupported(f"cpu: a kernel takes at most {MAX_ARGUMENTS} arguments")
        words += [code.address, items, backwards, n - lead, first, len(arguments)]
        words += [word for argument in arguments for word in argument]
    return np.array(words, np.int64)


class Segment:
    """Kernel calls that run in order, in one visit to native code."""

    def __init__(
        self,
        calls: Sequence[NativeCall],
        cache: DiskCache,
        *,
        threads: int,
        flush_denormals: bool,
        scratch_offset: int,
        openmp: tuple[ctypes.CDLL, int] | None = None,
    ) -> None:
        """`openmp` is a library whose threads to use, and the number that its team always has."""
        self._calls = tuple(calls)  # Keeps their code loaded.
        self._threads = min(threads, max(call.items for call in calls))
        self._cache = cache
        self._leader = compiler.load(Leader(), host_machine(), cache)
        self._openmp = openmp and (*openmp, compiler.load(Guest(), host_machine(), cache))
        self._enter = _Function(self._leader.address)
        self._table = call_table(calls, self._threads, flush_denormals, scratch_offset)
        self._address = address(self._table)

    def run(self, workspace: int, tensors: Sequence[int]) -> None:
        """Runs the calls on the memory at these addresses, which the caller has checked."""
        if self._threads == 1:
            self._enter(self._frame(0, workspace, tensors), 0, None)
            return
        if self._openmp:
            library, size, guest = self._openmp
            with (team := _guests).lock:
                frame = self._frame(team.reset(self._threads, library), workspace, tensors)
                # A smaller team would make OpenMP end its other threads, and start them again.
                library.GOMP_parallel(ctypes.c_void_p(guest.address), frame, size, 0)
            return
        team = _team
        with team.lock:
            shared = team.prepare(self._threads, self._cache)
            self._enter(self._frame(shared, workspace, tensors), 0, None)

    def _frame(self, team: int, workspace: int, tensors: Sequence[int]) -> bytes:
        """The run's words, in the order of `RunWords`."""
        return array.array("Q", (self._address, team, 0, workspace, *tensors)).tobytes()


class _Team:
    """Workers start when first needed, and stay parked in native code until the process ends."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._words = _zeroed_words(Shared.SIZE)
        self._address = address(self._words)
        self._counters = _zeroed_words(0)
        self._homes = _zeroed_words(0)
        self._workers: list[threading.Thread] = []
        self._placed = 0  # The size of the team when its threads were last given their homes.
        libc = ctypes.CDLL(None)
        for word, function in (
            (Shared.LOCK, libc.pthread_mutex_lock),
            (Shared.UNLOCK, libc.pthread_mutex_unlock),
            (Shared.WAIT, libc.pthread_cond_wait),
            (Shared.BROADCAST, libc.pthread_cond_broadcast),
        ):
            self._words[word] = ctypes.cast(function, ctypes.c_void_p).value
        libc.pthread_mutex_init(ctypes.c_void_p(address(self._words[Shared.MUTEX :])), None)
        libc.pthread_cond_init(ctypes.c_void_p(address(self._words[Shared.CONDITION :])), None)

    def prepare(self, threads: int, cache: DiskCache) -> int:
        """Makes the team fit for a run, and returns the address of its shared words."""
        self._make_room(threads)
        while (number := len(self._workers) + 1) < threads:
            code = compiler.load(Worker(), host_machine(), cache)
            worker = threading.Thread(
                target=self._serve, args=(code, number), name="plait-worker", daemon=True
            )
            # Counted first: an interrupt may skip a worker's number, but must never repeat one.
            self._workers.append(worker)
            try:
                worker.start()
            except RuntimeError as error:
                raise DeviceError(
                    f"cpu: cannot start thread {number + 1} of {threads} ({error}); "
                    "set PLAIT_THREADS lower"
                ) from error
        self._place(threads, memory_nodes)
        return self._address

    def reset(self, threads: int, openmp: ctypes.CDLL) -> int:
        """Like `prepare`, for a run on OpenMP's threads."""
        self._make_room(threads)
        self._place(threads, list)  # Their owner binds those threads.
        self._counters[:] = self._words[Shared.DONE :] = 0
        function = ctypes.cast(openmp.omp_get_thread_num, ctypes.c_void_p)
        self._words[Shared.THREAD_NUMBER] = function.value
        return self._address

    def _make_room(self, threads: int) -> None:
        if threads * WORDS_PER_LINE > len(self._counters):
            counters = _zeroed_words(threads * WORDS_PER_LINE)
            self._words[Shared.SPINS] = _SPINS if threads <= usable_processors() else _CROWDED_SPINS
            with uninterrupted():
                self._counters, self._words[Shared.COUNTERS] = counters, address(counters)

    def _place(self, threads: int, nodes: Callable[[], list[set[int]]]) -> None:
        """The caller's thread stays unbound, since its children would inherit the binding."""
        if threads <= self._placed:
            return
        found = homes(threads, nodes())
        table = np.array([(home.threads.start, home.threads.stop) for home in found], np.int64)
        with uninterrupted():
            self._homes, self._words[Shared.HOMES] = table, address(table)
        for worker, home in zip(self._workers, found[1:], strict=False):
            if sys.platform == "linux" and home.processors and worker.native_id:
                with suppress(OSError):
                    os.sched_setaffinity(worker.native_id, home.processors)
        self._placed = threads

    def _serve(self, code: compiler.Native, number: int) -> None:
        _Function(code.address)(self._address, number, None)


def _zeroed_words(count: int) -> Array:
    words = allocate(8 * count, "the thread team").view(np.int64)
    words[:] = 0
    return words


def _start_afresh() -> None:
    """A forked child has none of its parent's threads."""
    global _team, _guests
    _team, _guests = _Team(), _Team()


_team, _guests = _Team(), _Team()
os.register_at_fork(after_in_child=_start_afresh)
