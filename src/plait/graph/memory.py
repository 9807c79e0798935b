"""Sharing memory: results written over dead inputs."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from plait.graph.formula import identity
from plait.graph.kinds import Host
from plait.graph.tasks import Fragment, FusedTask
from plait.graph.tensors import Storage, Tensor


class Uses:
    """Which task writes each storage, and which is the last to read it."""

    def __init__(self, tasks: Sequence[FusedTask]) -> None:
        self._tasks = tasks
        self.writer: dict[Storage | None, int] = {}
        self.stored: dict[Storage | None, set[Tensor]] = defaultdict(set)
        self.last_reader: dict[Storage | None, int] = {}
        for n, task in enumerate(tasks):
            for fragment in task.fragments():
                self.last_reader.update((tensor.storage, n) for tensor in fragment.reads)
                self.writer.update((tensor.storage, n) for tensor in fragment.stores)
                for tensor in fragment.stores:
                    self.stored[tensor.storage].add(tensor)

    def may_overwrite(self, new: Tensor, old: Tensor) -> bool:
        """Whether `new` can lie exactly where `old` does."""
        same = replace(new, storage=old.storage, dtype=old.dtype) == old
        is_whole = new.storage is not None and new.storage.nbytes == new.nbytes
        if not (same and is_whole and self.stored[new.storage] == {new}):
            return False
        if new.dtype.itemsize != old.dtype.itemsize:
            return False
        written, read = self.writer[new.storage], self.last_reader.get(old.storage, -1)
        if read != written:
            return read < written
        task = self._tasks[written]
        # One task both reads `old` and stores `new`. The fragment that stores may read `old` only
        # at the position that it writes.
        if new in task.epilogue.stores:
            # An anchor reads its operands while the epilogue stores, and a reduction ends later.
            storing = task.epilogue
            others = [fragment for fragment in task.fragments() if fragment is not storing]
            if any(t.storage is old.storage for fragment in others for t in fragment.reads):
                return False
        else:
            assert task.reduction is not None
            storing = task.reduction.finish
        return all(t == old for t in storing.reads if t.storage is old.storage)


def share_storage(
    tasks: Sequence[FusedTask], updates: Sequence[tuple[Tensor, Tensor]], apart: Container[int] = ()
) -> list[FusedTask]:
    """Writes updates straight into their state, and results over inputs that are not read again.

    An update is instead copied at the end if the state's old value is still to be read, or if a
    host operator, which may fail, is still to run. The tasks at the positions in `apart` write over
    no input.
    """
    uses, tasks = Uses(tasks), list(tasks)
    last_host = max((n for n, task in enumerate(tasks) if isinstance(task.op, Host)), default=-1)
    moved: dict[Storage | None, Storage | None] = {}
    for old, new in updates:
        if uses.may_overwrite(new, old) and uses.writer[new.storage] > last_host:
            moved[new.storage] = old.storage
        else:
            tasks.append(_copy(new, old))
    pinned = {new.storage for _, new in updates}

    def is_temporary(tensor: Tensor) -> bool:
        storage = tensor.storage
        if storage is None or storage in pinned:
            return False
        return storage.slot is None and not storage.is_fixed

    for n, task in enumerate(tasks):
        reads = filter(is_temporary, task.epilogue.reads)
        dying = [
            tensor for tensor in reads if uses.last_reader[tensor.storage] == n and n not in apart
        ]
        for new in filter(is_temporary, task.epilogue.stores):
            if dead := next((t for t in dying if uses.may_overwrite(new, t)), None):
                dying.remove(dead)
                moved[new.storage] = moved.get(dead.storage, dead.storage)
    return [
        task.through(lambda t: replace(t, storage=moved[t.storage]) if t.storage in moved else t)
        for task in tasks
    ]


def _copy(source: Tensor, destination: Tensor) -> FusedTask:
    fragment = Fragment(source.shape, identity(source.dtype), (source,), (destination,))
    return FusedTask(None, (), fragment, None, ("copy",))
