"""Finding the runs in some folders, as they come and go."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from plait.core.errors import DataError
from plait.monitor.reading import WatchedRun
from plait.train.storage.run_folder import EVENTS, LOG

# The folder may be a data set, given by mistake.
_DEPTH, _MOST_ENTRIES = 3, 20_000


def is_run(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (EVENTS, LOG))


def _runs_in(root: Path) -> Iterator[Path]:
    waiting, left = deque([(root, 0)]), _MOST_ENTRIES
    while waiting:
        folder, depth = waiting.popleft()
        if is_run(folder):
            yield folder
        elif depth < _DEPTH and left:
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in itertools.islice(entries, left):
                    left -= 1
                    if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                        waiting.append((folder / entry.name, depth + 1))


def _readable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


class RunFolders:
    """Each path is a run, or holds runs, or will. A run's name never depends on the other runs."""

    def __init__(self, paths: Iterable[Path]) -> None:
        roots = list(dict.fromkeys(Path(os.path.realpath(path)) for path in paths))
        for root in roots:
            if os.path.lexists(root) and not os.path.isdir(root):
                raise DataError(f"{root}: it is not a run folder, nor a folder of runs")

        def label(root: Path) -> Path:
            ends = (root.parts[-n:] for n in itertools.count(1))
            others = [own.parts for own in roots if own != root]
            return Path(*next(x for x in ends if all(own[-len(x) :] != x for own in others)))

        self._roots = {root: label(root) for root in roots}
        self.runs: dict[str, WatchedRun] = {}

    def __str__(self) -> str:
        return _readable(", ".join(map(str, self._roots.values())))

    def refresh(self) -> None:
        names = dict[Path, str]()
        for root, label in self._roots.items():
            for folder in _runs_in(root):
                is_bare = len(self._roots) == 1 and folder != root
                below = folder.relative_to(root)
                names.setdefault(folder, _readable(str(below if is_bare else label / below)))
        known = {run.folder: run for run in self.runs.values()}
        self.runs = {name: known.get(own) or WatchedRun(own, name) for own, name in names.items()}
        for run in self.runs.values():
            run.refresh()
