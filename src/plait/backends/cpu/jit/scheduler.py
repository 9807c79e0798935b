"""The native loop that runs a list of kernel calls, alone or with a team of threads.

A call's work items are cut into one stretch for each thread. A thread so keeps to the same samples
from call to call, and finds them in its own caches. When its stretch is used up, it claims from the
others', first on its own memory node. A call opens once the calls that it waits for are done,
whoever did them, so a thread that is asleep or descheduled holds nobody up.

Up to `WINDOW` calls are open at once. Calls that far apart share their counters, which only grow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Ptr
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.symbols import maximum, minimum
from plait.core.dtypes import INT32, INT64

MAX_ARGUMENTS = 4096
WORDS_PER_LINE = WINDOW = 8


class RunWords(IntEnum):
    """The words that describe one run: its *frame*. The addresses of its tensors follow them."""

    TABLE = 0
    TEAM = 1  # 0 runs everything on the caller's thread.
    ZERO = 2  # The base of arguments that are plain integers.
    WORKSPACE = 3
    TENSORS = 4


class CallWords(IntEnum):
    """The words that describe a list of calls.

    For each call there is first its *goal*: its items, and those of all earlier calls that share
    its counters. Then each call is its function, its number of items, whether they are taken
    backwards, how many calls from the first on it waits for, its first item, its number of
    arguments, and for each of those a position in the frame and an amount to add to the word there.
    """

    COUNT = 0
    THREADS = 1
    FLUSH_DENORMALS = 2
    SCRATCH_OFFSET = 3
    SCRATCH_STRIDE = 4
    GOALS = 5


class Shared(IntEnum):
    """The words that a team shares. Those that change often have a cache line each."""

    LOCK = 0  # The addresses of four pthread functions.
    UNLOCK = 1
    WAIT = 2
    BROADCAST = 3
    SPINS = 4
    FRAME = 5
    COUNTERS = 6
    THREAD_NUMBER = 7  # The address of OpenMP's function that gives it.
    HOMES = 8  # The address of two words for each thread: where its node's threads start and stop.
    EPOCH = 16  # Odd while a run is open.
    INSIDE = 24  # Workers that may be reading the frame.
    SLEEPERS = 32
    MUTEX = 40  # It has 128 bytes, as has the next. macOS's are the largest, with 64 and 48.
    CONDITION = 56
    DONE = 72  # The finished items, on a line for each call of the window.
    SIZE = DONE + WINDOW * WORDS_PER_LINE


@dataclass(frozen=True)
class Leader:
    """Runs a frame on the calling thread, with its team's help. Returns when all is done."""

    def emit(self, k: Builder) -> None:
        frame = k.arguments
        table = k.at(frame[RunWords.TABLE], INT64)
        with k.when(frame[RunWords.TEAM].eq(0)):
            with _float_mode(k, table), _calls(k, frame, 0) as call:
                with k.loop(call.items) as n:
                    call.run(n, 0, call.items)
        with k.when(frame[RunWords.TEAM].ne(0)):
            team = _TeamState(k, k.at(frame[RunWords.TEAM], INT64))
            with k.loop(WINDOW) as number:
                team.done(number)[0] = 0
                with k.loop(table[CallWords.THREADS]) as thread:
                    team.counter(thread, number)[0] = 0
            team.words[Shared.FRAME] = frame.address
            team.add(Shared.EPOCH, 1)
            team.wake()
            team.work(frame, 0)
            team.wait_for_calls(table, 0, table[CallWords.COUNT])
            team.add(Shared.EPOCH, 1)
            team.wait(lambda: team.read(Shared.INSIDE).eq(0))


@dataclass(frozen=True)
class Worker:
    """Helps with every run of a team, and never returns. Its item is its thread number."""

    def emit(self, k: Builder) -> None:
        team, seen = _TeamState(k, k.arguments), k.variable(0)

        def is_new(epoch: Val) -> Val:
            return (epoch & 1).ne(0) & epoch.ne(seen.value)

        with k.repeat(lambda: k.item > 0):
            team.wait(lambda: is_new(team.read(Shared.EPOCH)))
            team.add(Shared.INSIDE, 1)
            # The run may have closed meanwhile. If it is open now, it waits for this thread.
            epoch = team.read(Shared.EPOCH)
            with k.when(is_new(epoch)):
                seen.value = epoch
                frame = k.at(team.words[Shared.FRAME], INT64)
                with k.when(k.item < k.at(frame[RunWords.TABLE], INT64)[CallWords.THREADS]):
                    team.work(frame, k.item)
            with k.when(team.add(Shared.INSIDE, -1).eq(1)):
                team.wake()


@dataclass(frozen=True)
class Guest:
    """Runs a frame on one thread of an OpenMP team. The caller has reset the team's counters."""

    def emit(self, k: Builder) -> None:
        frame = k.arguments
        team = _TeamState(k, k.at(frame[RunWords.TEAM], INT64))
        number = Val(k, INT32, 0, k.call(k.at(team.words[Shared.THREAD_NUMBER]), "i32")).cast(INT64)
        with k.when(number < k.at(frame[RunWords.TABLE], INT64)[CallWords.THREADS]):
            team.work(frame, number)


@dataclass(frozen=True)
class _OpenCall:
    number: Index
    items: Val
    waits_for: Val
    run: Callable[[Index, Index, Index], object]  # Takes a number in a stretch, and its two ends.


@contextmanager
def _calls(k: Builder, frame: Ptr, thread: Index) -> Iterator[_OpenCall]:
    """Loops over the frame's calls, resolving each one's arguments."""
    table = k.at(frame[RunWords.TABLE], INT64)
    own = table[CallWords.SCRATCH_OFFSET] + table[CallWords.SCRATCH_STRIDE] * thread
    scratch = k.at(frame[RunWords.WORKSPACE] + own)
    arguments, position = k.stack(MAX_ARGUMENTS, INT64), k.variable(0)
    records = table + (table[CallWords.COUNT] + int(CallWords.GOALS))
    with k.loop(table[CallWords.COUNT]) as number:
        record = records + position.value
        function, items, backwards, count = k.at(record[0]), record[1], record[2].ne(0), record[5]
        with k.loop(count) as n:
            arguments[n] = frame[record[6 + 2 * n]] + record[7 + 2 * n]
        position.value += 6 + 2 * count

        def run(n: Index, start: Index, stop: Index) -> None:
            numbers = n, minimum(n + 1, stop - start - 1)
            item, following = (backwards.where(k.index(stop - 1 - m), start + m) for m in numbers)
            k.call(function, "void", arguments, record[4] + item, scratch, record[4] + following)

        yield _OpenCall(number, items, record[3], run)


@contextmanager
def _float_mode(k: Builder, table: Ptr) -> Iterator[None]:
    """Rounds to nearest, masks traps and maybe flushes denormals; then restores the old mode."""
    flush = table[CallWords.FLUSH_DENORMALS].ne(0)
    if k.machine.is_x86:
        saved, wanted = k.stack(1, INT32), k.stack(1, INT32)
        wanted[0] = flush.where(0x9FC0, 0x1F80).cast(INT32)
        k.call("llvm.x86.sse.stmxcsr", "void", saved)
        k.call("llvm.x86.sse.ldmxcsr", "void", wanted)
        yield
        k.call("llvm.x86.sse.ldmxcsr", "void", saved)
    else:
        control = Val(k, INT64, 0, k.call("llvm.aarch64.get.fpcr", "i64"))
        k.call("llvm.aarch64.set.fpcr", "void", flush.where(1 << 24, 0))
        yield
        k.call("llvm.aarch64.set.fpcr", "void", control)


def _isb(k: Builder) -> None:
    k.call("llvm.aarch64.isb", "void", k.const(15, INT32))


@dataclass(frozen=True)
class _TeamState:
    k: Builder
    words: Ptr

    def read(self, word: Shared) -> Val:
        return (self.words + word).atomic_load()

    def add(self, word: Shared, amount: Index) -> Val:
        return (self.words + word).atomic_add(amount)

    def counter(self, thread: Index, call: Index) -> Ptr:
        """The items claimed from the thread's stretch, plus the goal of the last call to use it."""
        counters = self.k.at(self.words[Shared.COUNTERS], INT64)
        return counters + (thread * WORDS_PER_LINE + call % WINDOW)

    def done(self, call: Index) -> Ptr:
        return self.words + (call % WINDOW * WORDS_PER_LINE + int(Shared.DONE))

    def wait_for_calls(self, table: Ptr, first: Index, stop: Index) -> None:
        """A call that is done stands for the earlier ones that share its counters."""
        first = maximum(stop - WINDOW, first)
        with self.k.loop(stop - first) as n:
            done, goal = self.done(first + n), (table + CallWords.GOALS)[first + n]
            self.wait(lambda: done.atomic_load() >= goal)

    def work(self, frame: Ptr, thread: Index) -> None:
        k, known = self.k, self.k.variable(0)
        table = k.at(frame[RunWords.TABLE], INT64)
        home = k.at(self.words[Shared.HOMES], INT64) + 2 * thread
        first, last = home[0], home[1]
        if not k.machine.is_x86:
            # Without this, an ARM core may run stale instructions where another has linked new
            # code.
            _isb(k)
        with _float_mode(k, table), _calls(k, frame, thread) as call:
            done, goal = self.done(call.number), (table + CallWords.GOALS)[call.number]
            stretches, mine = k.index(minimum(table[CallWords.THREADS], call.items)), k.variable(0)
            # A thread without a stretch stays out. Thread 0, the caller, is there for every call.
            with k.when(stretches > thread):
                self.wait_for_calls(table, known.value, call.waits_for)
                known.value = maximum(known.value, call.waits_for)
                near = k.index(minimum(last, stretches) - first)
                with k.loop(stretches) as n:
                    at_home = first + (thread - first + n) % near
                    owner = (near > n).where(at_home, (first + n) % stretches)
                    start, stop = (call.items * end // stretches for end in (owner, owner + 1))
                    counter = self.counter(owner, call.number)
                    with self._claims(counter, goal - call.items, stop - start) as claimed:
                        call.run(claimed, start, stop)
                        mine.value += 1
            with k.when(mine.value > 0):
                with k.when((done.atomic_add(mine.value) + mine.value).eq(goal)):
                    self.wake()

    @contextmanager
    def _claims(self, counter: Ptr, base: Val, count: Val) -> Iterator[Index]:
        """Loops over the items that this thread wins. A late thread finds the counter too high."""
        k, seen = self.k, self.k.variable(counter.atomic_load())
        with k.repeat(lambda: seen.value < base + count):
            expected = seen.value
            claimed = k.index(maximum(expected, base))
            seen.value = counter.compare_exchange(expected, claimed + 1)
            with k.when(seen.value.eq(expected)):
                yield claimed - base
                seen.value = counter.atomic_load()

    def wait(self, ready: Callable[[], Val]) -> None:
        """Spins for a while, then sleeps until `ready`."""
        k, spins = self.k, self.k.variable(self.read(Shared.SPINS))
        with k.repeat(lambda: ~ready() & (spins.value > 0)):
            spins.value -= 1
            if k.machine.is_x86:
                k.call("llvm.x86.sse2.pause", "void")
            else:
                _isb(k)  # ARM's own YIELD takes no time.
        with k.when(~ready()):
            self._pthread(Shared.LOCK, Shared.MUTEX)
            self.add(Shared.SLEEPERS, 1)
            with k.repeat(lambda: ~ready()):
                self._pthread(Shared.WAIT, Shared.CONDITION, Shared.MUTEX)
            self.add(Shared.SLEEPERS, -1)
            self._pthread(Shared.UNLOCK, Shared.MUTEX)

    def wake(self) -> None:
        """Wakes the sleepers after a change. None is missed: each counts itself, then looks."""
        with self.k.when(self.read(Shared.SLEEPERS) > 0):
            self._pthread(Shared.LOCK, Shared.MUTEX)
            self._pthread(Shared.BROADCAST, Shared.CONDITION)
            self._pthread(Shared.UNLOCK, Shared.MUTEX)

    def _pthread(self, function: Shared, *objects: Shared) -> None:
        arguments = (self.words + word for word in objects)
        self.k.call(self.k.at(self.words[function]), "i32", *arguments)
