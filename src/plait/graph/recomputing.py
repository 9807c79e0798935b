"""Fitting a step into less memory, by dropping values and running their tasks again later.

The tasks are walked in order under a cap on the bytes that are alive. When a task would pass it,
the value to go is the one that is cheapest to make again, for its size and for the time until it is
next needed. (After Kirisame and others, "Dynamic Tensor Rematerialization", 2021; but here the
future is known.)

The bits stay the same. A repeated task is the same work on the same data, and no reduction is
repeated. The estimates only decide what is dropped: whatever a task reads is there when it runs.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from plait.graph.formula import Formula
from plait.graph.kinds import Host
from plait.graph.tasks import Chain, FusedTask
from plait.graph.tensors import Storage, Tensor

_FLOPS_PER_BYTE = 16  # Arithmetic that takes as long as moving one byte.
# The limits of what is repeated: as a multiple of the step's own work, and as a chain of tasks.
_MOST_EXTRA_WORK, _DEEPEST = 2, 64
# A value below this share of the largest one is not worth dropping, and so is not counted.
_NEGLIGIBLE = 1 / 256


@dataclass(frozen=True)
class Bundle:
    """Tasks that run as one, and the bytes that their kernels need for themselves."""

    tasks: tuple[FusedTask, ...]
    chain: Chain | None = None
    own_bytes: int = 0


class _TooTight(Exception):
    pass


def _reads(tasks: Iterable[FusedTask]) -> list[Storage]:
    found = (t.storage for task in tasks for t in task.reads)
    return [storage for storage in dict.fromkeys(found) if storage]


def _stores(tasks: Iterable[FusedTask]) -> list[Storage]:
    found = (t.storage for task in tasks for t in task.stores)
    return [storage for storage in dict.fromkeys(found) if storage]


def _moving(places: Mapping[Storage, Storage]) -> Callable[[Tensor], Tensor]:
    return lambda t: (
        replace(t, storage=places[t.storage]) if t.storage and t.storage in places else t
    )


def _work(task: FusedTask) -> float:
    tensors = task.reads + task.stores
    return task.flops / _FLOPS_PER_BYTE + sum(t.nbytes for t in tensors if t.is_streamed)


def _for_repeating(task: FusedTask) -> FusedTask:
    epilogue = task.epilogue
    if task.reduction:
        formula = Formula(epilogue.formula.steps, epilogue.formula.results[: len(epilogue.stores)])
        epilogue = replace(epilogue, formula=formula)
    return replace(task, epilogue=epilogue, reduction=None, labels=("again", *task.labels))


class Lifetimes:
    """When each storage is used, and how it can be made again. None is overwritten yet."""

    def __init__(self, bundles: Sequence[Bundle], updates: Set[Storage | None]) -> None:
        self.bundles = bundles
        self.uses: dict[Storage, list[int]] = defaultdict(list)
        self.makers: dict[Storage, list[Bundle]] = defaultdict(list)
        kept, read = set(updates), set[Storage]()
        for n, bundle in enumerate(bundles):
            for task in bundle.tasks:
                reads, stores = _reads([task]), _stores([task])
                read.update(reads)
                for storage in reads + stores:
                    self.uses[storage].append(n)
                for storage in stores:
                    self.makers[storage].append(
                        Bundle((_for_repeating(task),), None, bundle.own_bytes)
                    )
                # A value that is read while it is still assembled may depend on itself.
                kept.update(storage for storage in stores if storage in read)
                if isinstance(task.op, Host):  # A transfer uses its buffers until a later task.
                    kept.update(reads + stores)
                if task.reduction:
                    kept.update(tensor.storage for tensor in task.reduction.finish.stores)
        own = [s for s in self.makers if s.slot is None and not s.is_fixed and s not in updates]
        least = max((storage.nbytes for storage in own), default=0) * _NEGLIGIBLE
        self.counted = {storage for storage in own if storage.nbytes > least}
        self.repeatable = self.counted - kept
        tasks = {s: [bundle.tasks[0] for bundle in self.makers[s]] for s in self.repeatable}
        self.work = {storage: sum(map(_work, own)) for storage, own in tasks.items()}
        self.sources = {storage: _reads(own) for storage, own in tasks.items()}
        self.total_work = sum(_work(task) for bundle in bundles for task in bundle.tasks)

    def peak(self) -> int:
        """The most bytes that are alive at once if nothing is repeated."""
        changes, alive, most = Counter[int](), 0, 0
        for storage in self.counted:
            changes[self.uses[storage][0]] += storage.nbytes
            changes[self.uses[storage][-1] + 1] -= storage.nbytes
        for n, bundle in enumerate(self.bundles):
            alive += changes[n]
            most = max(most, alive + bundle.own_bytes)
        return most

    def under(self, cap: int) -> list[Bundle] | None:
        """The bundles with repeated ones among them, or None if the cap is too low."""
        try:
            return list(_CappedWalk(self, cap).bundles())
        except _TooTight:
            return None


class _CappedWalk:
    def __init__(self, lifetimes: Lifetimes, cap: int) -> None:
        self._of, self._room, self._now = lifetimes, cap, 0
        self._work_left = lifetimes.total_work * _MOST_EXTRA_WORK
        # Each value that is alive, with the storage that now holds it.
        self._alive: dict[Storage, Storage] = {}
        self._needed = Counter[Storage]()  # By the tasks that are waiting to run.

    def bundles(self) -> Iterator[Bundle]:
        for now, bundle in enumerate(self._of.bundles):
            self._now = now
            reads, stores = _reads(bundle.tasks), _stores(bundle.tasks)
            new = [s for s in stores if self._of.uses[s][0] == now]
            given = [storage for storage in reads + stores if storage not in new]
            yield from self._fetch(given, 0)
            new = [storage for storage in new if storage in self._of.counted]
            self._make_room(sum(storage.nbytes for storage in new) + bundle.own_bytes)
            for storage in new:
                self._keep(storage, storage)
            tasks = (task.through(_moving(self._alive)) for task in bundle.tasks)
            yield replace(bundle, tasks=tuple(tasks))
            self._needed.subtract(given)

    def _fetch(self, values: Sequence[Storage], depth: int) -> Iterator[Bundle]:
        """Makes the missing ones again. All then stay until the caller says otherwise."""
        self._needed.update(values)
        for value in values:
            if value in self._of.repeatable and value not in self._alive:
                yield from self._repeat(value, depth + 1)

    def _repeat(self, value: Storage, depth: int) -> Iterator[Bundle]:
        self._work_left -= self._of.work[value]
        if depth > _DEEPEST or self._work_left < 0:
            raise _TooTight
        yield from self._fetch(sources := self._of.sources[value], depth)
        makers = self._of.makers[value]
        fresh = {s: Storage(s.nbytes) for bundle in makers for s in _stores(bundle.tasks)}
        self._make_room(sum(s.nbytes for s in fresh) + max(bundle.own_bytes for bundle in makers))
        for bundle in makers:
            (task,) = bundle.tasks
            stores = map(_moving(fresh), task.epilogue.stores)
            task = task.through(_moving(self._alive))
            yield Bundle((replace(task, epilogue=replace(task.epilogue, stores=tuple(stores))),))
        for made, storage in fresh.items():
            is_whole = made is value or len(self._of.makers[made]) == 1
            if is_whole and made in self._of.repeatable and made not in self._alive:
                self._keep(made, storage)
        self._needed.subtract(sources)

    def _keep(self, value: Storage, storage: Storage) -> None:
        self._alive[value] = storage
        self._room -= value.nbytes

    def _make_room(self, nbytes: int) -> None:
        while self._room < nbytes:
            idle = [value for value in self._alive if not self._needed[value]]
            victim = next((value for value in idle if self._of.uses[value][-1] < self._now), None)
            if victim is None:
                prices = {value: self._price(value) for value in idle}
                victim = min(prices, key=prices.__getitem__, default=None)
                if victim is None or prices[victim] == math.inf:
                    raise _TooTight
            del self._alive[victim]
            self._room += victim.nbytes

    def _price(self, value: Storage) -> float:
        """The work of making it again when it is next needed, for each byte and task between."""
        of, uses = self._of, self._of.uses[value]
        then = uses[bisect_left(uses, self._now)]
        if value not in of.repeatable or uses[len(of.makers[value]) - 1] >= self._now:
            return math.inf
        work, waiting, seen = 0.0, [value], {value}
        while waiting:
            work += of.work[made := waiting.pop()]
            for source in of.sources[made]:
                is_there = source in self._alive and of.uses[source][-1] >= then
                if is_there or source in seen or source not in of.counted:
                    continue
                if source not in of.repeatable or len(seen) > _DEEPEST:
                    return math.inf
                waiting.append(source)
                seen.add(source)
        return work / (value.nbytes * (then - self._now + 1))
