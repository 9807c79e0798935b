"""A model checker for the thread team. It tries every interleaving of the generated code itself.

It reports a deadlock, an item that runs twice, never or too early, a use of a finished run's frame,
and a *data race*: two accesses to a word that nothing orders, of which one writes and one is plain.
If all atomics are sequentially consistent and no interleaving has a race, then the program can do
nothing but those interleavings, on ARM as on x86. That is the promise of LLVM's memory model.
"""

from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import NamedTuple

from plait.backends.cpu.jit.scheduler import WORDS_PER_LINE, RunWords, Shared
from plait.backends.cpu.jit.team import NativeCall, call_table
from tests.backends.cpu.stepping import Pause

# Addresses. The memory from `_FRAMES` on is the caller's, and lasts for one run.
_TEAM, _COUNTERS, _HOMES, _FRAMES, _RUN_BYTES = 0x1000, 0x2000, 0x3000, 0x10000, 0x1000
_TABLE_OFFSET, _SCRATCH_BYTES = 0x100, 64
_READ, _WRITE, _ATOMIC_READ, _ATOMIC_WRITE = range(4)
_CONFLICTS = {
    _READ: (_WRITE, _ATOMIC_WRITE),
    _WRITE: (_READ, _WRITE, _ATOMIC_READ, _ATOMIC_WRITE),
    _ATOMIC_READ: (_WRITE,),
    _ATOMIC_WRITE: (_READ, _WRITE),
}
_FUNCTIONS = Shared.LOCK, Shared.UNLOCK, Shared.WAIT, Shared.BROADCAST, Shared.THREAD_NUMBER
_ASLEEP, _WOKEN = 1, 2


class Fault(Exception):
    pass


class Run(NamedTuple):
    threads: int
    calls: list  # Each one's items, and how many calls before it may be unfinished.


class _State(NamedTuple):
    threads: tuple
    words: tuple
    # For each thread and each word that orders: the accesses that it is not ordered after, as bits.
    unseen: tuple
    sleep: tuple
    holder: int | None
    run: int
    finished: int  # The run's items, as bits.


class _Blocked(Exception):
    pass


class Team:
    """Thread 0 is the caller. `homes` has the size of each memory node."""

    def __init__(self, first, others, runs, *, window, homes=None, is_openmp=False):
        self.size = size = max(run.threads for run in runs)
        self.programs, self.runs, self.is_openmp = [first, *[others] * (size - 1)], runs, is_openmp
        self.fixed = {_TEAM + 8 * word: int(word) for word in _FUNCTIONS}
        pointers = {Shared.SPINS: 0, Shared.COUNTERS: _COUNTERS, Shared.HOMES: _HOMES}
        self.fixed |= {_TEAM + 8 * word: value for word, value in pointers.items()}
        nodes = pairwise(accumulate(homes or [size], initial=0))
        self._fill(_HOMES, [end for node in nodes for _ in range(*node) for end in node])
        for n, run in enumerate(runs):
            self._describe(_FRAMES + n * _RUN_BYTES, run)
        shared = [
            Shared.EPOCH,
            Shared.INSIDE,
            *(Shared.DONE + n * WORDS_PER_LINE for n in range(window)),
        ]
        # Only these are trusted to order other accesses. That is stricter, and has fewer states.
        self.ordering = len(shared)
        shared += [Shared.FRAME, Shared.SLEEPERS]
        counters = [thread * WORDS_PER_LINE + n for thread in range(size) for n in range(window)]
        places = [*(_TEAM + 8 * word for word in shared), *(_COUNTERS + 8 * n for n in counters)]
        self.places = {address: n for n, address in enumerate(places)}
        # Only accesses that another could conflict with are worth telling apart.
        self.plain, self.bits = {(_FRAMES, _READ), (_FRAMES, _WRITE)}, {}

    def _fill(self, address, words):
        self.fixed |= {address + 8 * n: int(word) for n, word in enumerate(words)}

    def _describe(self, frame, run):
        calls = [
            NativeCall(
                SimpleNamespace(address=n, scratch_bytes=_SCRATCH_BYTES), items, n % 2, [], lead
            )
            for n, (items, lead) in enumerate(run.calls)
        ]
        self._fill(frame + _TABLE_OFFSET, call_table(calls, run.threads, True, 0))
        words = {RunWords.TABLE: frame + _TABLE_OFFSET, RunWords.TEAM: _TEAM}
        self._fill(frame, [words.get(n, 0) for n in range(RunWords.TENSORS)])

    def bit(self, *event):
        return self.bits.setdefault(event, 1 << len(self.bits))

    def items(self, run, calls):
        """The bits of those calls' items."""
        return sum(self.bit("item", n, m) for n in calls for m in range(self.runs[run].calls[n][0]))

    def check(self):
        """Returns the number of states. It starts again whenever it learns of a plain access."""
        while True:
            known = len(self.plain)
            count = self._explore(known)
            if len(self.plain) == known:
                return count

    def _explore(self, known):
        guests = {"arguments": _FRAMES} if self.is_openmp else {"arguments": _TEAM}
        threads = [self.programs[n].start(item=n, **guests) for n in range(1, self.size)]
        threads.insert(0, self.programs[0].start(arguments=_FRAMES))
        unseen = (0,) * (self.size + self.ordering)
        first = _State(
            tuple(threads), (0,) * len(self.places), unseen, (0,) * self.size, None, 0, 0
        )
        seen, pending = {first}, [first]
        while pending and len(self.plain) == known:
            state = pending.pop()
            following = [
                _Step(self, state, n).taken() for n in range(self.size) if state.threads[n]
            ]
            if not any(following):
                raise Fault("a deadlock")
            for new in following:
                if new and new.run < len(self.runs) and new not in seen:
                    seen.add(new)
                    pending.append(new)
        return len(seen)


class _Step:
    """One thread's next atomic or call of the library, and the plain work that follows it."""

    def __init__(self, team, state, thread):
        self._team, self._me, self._has_synchronised = team, thread, False
        self._threads, self._words, self._unseen, self._sleep = map(list, state[:4])
        self._holder, self._run, self._finished = state[4:]

    def taken(self):
        """The next state, or None if the thread has to wait."""
        team, me, threads = self._team, self._me, self._threads
        try:
            threads[me] = team.programs[me].run(threads[me], self)
        except _Blocked:
            return None
        if team.is_openmp and not any(threads):  # OpenMP's barrier orders the rest.
            self._unseen[0] = 0
            self._end_the_run()
        elif not team.is_openmp and not threads[0]:
            self._end_the_run()
            threads[0] = team.programs[0].start(arguments=_FRAMES + self._run * _RUN_BYTES)
        parts = threads, self._words, self._unseen, self._sleep
        return _State(*map(tuple, parts), self._holder, self._run, self._finished)

    def _end_the_run(self):
        """The caller reads the results, frees the frame and makes the next one."""
        self._me = 0
        self._follow(range(len(self._team.runs[self._run].calls)), "the run ends")
        self._access(_FRAMES, _WRITE)
        self._run, self._finished = self._run + 1, 0

    def _follow(self, calls, what):
        wanted = self._team.items(self._run, calls)
        if wanted & ~self._finished:
            raise Fault(f"{what} too early")
        if wanted & self._unseen[self._me]:
            raise Fault(f"a data race: {what} without seeing earlier items")

    def _happen(self, bit):
        self._unseen = [mask | bit for mask in self._unseen]
        self._unseen[self._me] &= ~bit

    def _access(self, place, kind):
        team = self._team
        if kind in (_READ, _WRITE):
            team.plain.add((place, kind))
        for other in _CONFLICTS[kind]:
            if any(
                team.bits.get((place, other, n), 0) & self._unseen[self._me]
                for n in range(team.size)
            ):
                raise Fault(f"a data race at {place:#x}")
        if kind in (_READ, _WRITE) or any((place, x) in team.plain for x in _CONFLICTS[kind]):
            self._happen(team.bit(place, kind, self._me))

    def _synchronise(self):
        if self._has_synchronised:
            raise Pause
        self._has_synchronised = True

    def load(self, address):
        if address >= _FRAMES:
            if (address - _FRAMES) // _RUN_BYTES != self._run:
                raise Fault("a read of a finished run's frame")
            self._access(_FRAMES, _READ)
        if address in self._team.fixed:
            return self._team.fixed[address]
        self._access(address, _READ)
        return self._words[self._team.places[address]]

    def store(self, address, value):
        self._access(address, _WRITE)
        self._words[n := self._team.places[address]] = value
        if n < self._team.ordering:
            self._unseen[self._team.size + n] = -1  # Reading this value orders nothing.

    def _atomic(self, address, change):
        """`change` gives the new value from the old one, or None to leave it."""
        self._synchronise()
        old = self._words[n := self._team.places[address]]
        if orders := n < self._team.ordering:
            self._unseen[self._me] &= self._unseen[self._team.size + n]
        self._access(address, _ATOMIC_READ if (new := change(old)) is None else _ATOMIC_WRITE)
        if new is not None:
            self._words[n] = new
            if orders:
                self._unseen[self._team.size + n] &= self._unseen[self._me]
        return old

    def atomic_load(self, address):
        fixed = self._team.fixed
        return fixed[address] if address in fixed else self._atomic(address, lambda old: None)

    def atomic_add(self, address, amount):
        return self._atomic(address, lambda old: old + amount)

    def exchange(self, address, expected, new):
        found = self._atomic(address, lambda old: new if old == expected else None)
        return found, found == expected

    def library(self, function):
        me = self._me
        if function == Shared.THREAD_NUMBER:
            return me
        self._synchronise()
        if function == Shared.BROADCAST:
            self._sleep = [_WOKEN if own else 0 for own in self._sleep]
        elif function == Shared.LOCK or self._sleep[me]:
            if self._holder is not None or self._sleep[me] == _ASLEEP:
                raise _Blocked
            self._holder, self._sleep[me] = me, 0
        else:
            assert self._holder == me
            self._holder = None
            if function == Shared.WAIT:  # It stays at this call, to take the mutex again.
                self._sleep[me] = _ASLEEP
                raise Pause
        return 0

    def item(self, call, number, scratch):
        items, lead = self._team.runs[self._run].calls[call]
        assert 0 <= number < items
        assert scratch == self._me * _SCRATCH_BYTES
        self._follow(range(call - lead), "an item starts")
        if self._finished & (bit := self._team.bit("item", call, number)):
            raise Fault("an item runs twice")
        self._finished |= bit
        self._happen(bit)
