"""Listing a data set's files once, in a fixed order, and picking some of them by a pattern."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from plait.core.errors import DataError
from plait.data.pixels import pictures
from plait.data.readers.words import folded, folded_path, tidy, without_splits, words

MAX_DEPTH = 32
_STRAYS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db"}
_RUN_FILES = {"log.jsonl", "last.safetensors", "best.safetensors", "events.jsonl"}
# Links can lead to one folder by very many ways, so it is listed at most this often.
_MOST_VISITS = 8
_TRIED_ON = 997


@dataclass(eq=False, slots=True)
class Folder:
    """`route` has the names from the root down to it. `count` is of the images in and below it.

    `split` is the split that it lies in, and `is_split` tells whether its own name gives that.
    """

    path: Path
    route: tuple[str, ...] = ()
    parent: Folder | None = None
    folders: list[Folder] = field(default_factory=list)
    images: list[File] = field(default_factory=list)
    others: list[File] = field(default_factory=list)
    count: int = 0
    split: str | None = None
    is_split: bool = False

    @property
    def name(self) -> str:
        return self.route[-1] if self.route else ""

    @property
    def filled(self) -> list[Folder]:
        return [below for below in self.folders if below.count]

    def walk(self) -> Iterator[Folder]:
        yield self
        for below in self.folders:
            yield from below.walk()

    def line(self) -> list[Folder]:
        """The folders from just below the root down to this one."""
        return [*self.parent.line(), self] if self.parent else []


@dataclass(eq=False, slots=True)
class File:
    folder: Folder
    name: str

    @property
    def path(self) -> Path:
        return self.folder.path / self.name

    @property
    def stem(self) -> str:
        """An image may lack an extension, and have a dot elsewhere."""
        stem, _, ending = self.name.rpartition(".")
        return stem if stem and not ending.isdigit() else self.name

    @property
    def suffix(self) -> str:
        return self.name[len(self.stem) :].lower()

    def __str__(self) -> str:
        return "/".join((*self.folder.route, self.name))


class Inventory:
    """All but hidden files, what systems and tools leave behind, and the folders of runs."""

    def __init__(self, path: Path, *, is_searched: bool = True) -> None:
        self.images: list[File] = []
        self.others: list[File] = []
        self._visits = Counter[str]()
        self.root = Folder(path)
        if is_searched:
            self._listed(self.root, Path(os.path.realpath(path)))

    def include(self, path: Path) -> str:
        """Lists a file or folder too, if it lies outside. Returns the pattern that picks it."""
        route = Path(os.path.relpath(path, self.root.path)).parts
        if route[:1] == ("..",):
            if os.path.isdir(path):
                self._listed(Folder(path, route, self.root), Path(os.path.realpath(path)))
            else:
                self.others.append(File(Folder(path.parent, route[:-1], self.root), path.name))
            return "/".join(route)
        return "/".join((".", *route))

    def remove(self, unwanted: Collection[File]) -> None:
        self.images = [file for file in self.images if file not in unwanted]
        self.others = [file for file in self.others if file not in unwanted]
        for folder in reversed(list(self.root.walk())):
            folder.images = [file for file in folder.images if file not in unwanted]
            folder.count = len(folder.images) + sum(below.count for below in folder.folders)

    def _listed(self, folder: Folder, *above: Path) -> Folder:
        """`above` has the real paths down to the folder's own."""
        if len(above) > MAX_DEPTH + 1:
            raise DataError(f"{folder.path}: it lies over {MAX_DEPTH} folders deep, the limit")
        files, folders = _entries(folder.path)
        if folder.parent and len(_RUN_FILES.intersection(files)) > 1:
            return folder
        for name in files:
            file = File(folder, name)
            (folder.images if _is_image(file) else folder.others).append(file)
        self.images += folder.images
        self.others += folder.others
        for name, is_link in folders:
            real = Path(os.path.realpath(folder.path / name)) if is_link else above[-1] / name
            self._visits[str(real)] += 1
            leads_back = is_link and any(path.is_relative_to(real) for path in above)
            if not leads_back and self._visits[str(real)] <= _MOST_VISITS:
                below = Folder(folder.path / name, (*folder.route, tidy(name)), folder)
                folder.folders.append(self._listed(below, *above, real))
        folder.count = len(folder.images) + sum(below.count for below in folder.folders)
        return folder


def _entries(path: Path) -> tuple[list[str], list[tuple[str, bool]]]:
    """The files, and the folders with whether each is a link."""
    files, folders = [], []
    try:
        with os.scandir(path) as entries:
            for entry in sorted(entries, key=lambda entry: tidy(entry.name)):
                if entry.name.startswith((".", "~$")) or entry.name.lower() in _STRAYS:
                    continue
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    folders.append((entry.name, entry.is_symlink()))
                else:
                    files.append(entry.name)
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}") from error
    return files, folders


def _is_image(file: File) -> bool:
    """By its extension or, if it has none, by its content."""
    if (suffix := file.suffix) in pictures.SUFFIXES:
        return True
    return not suffix[1:].isalpha() and pictures.is_image(file.path)


def matching(files: Sequence[File], pattern: str) -> list[File]:
    """By a wildcard; else by whole names in the path; else by words in it. Case does not matter."""
    text = folded_path(pattern).rstrip("/")
    is_anchored, text = text.startswith("./"), text.removeprefix("./")
    paths = [f"/{folded(str(file))}/" for file in files]
    start = "/" if is_anchored else "*/"
    wildcard = text if "*" in text else glob.escape(text)
    whole = re.compile(fnmatch.translate(f"{start}{wildcard}/*")).match
    found = [file for file, path in zip(files, paths, strict=True) if whole(path)]
    if found or is_anchored or "*" in text or not (wanted := " ".join(words(pattern))):
        return found
    return [
        file
        for file in files
        if any(f" {wanted} " in f" {' '.join(own(str(file)))} " for own in (words, without_splits))
    ]


def pattern_for(wanted: Sequence[File], unwanted: Iterable[File]) -> str:
    """A short pattern that picks these files, and none of the others."""
    wanted, others = (own[:: len(own) // _TRIED_ON + 1] for own in (wanted, list(unwanted)))
    first, every = wanted[0], [*wanted, *others]
    route, cuts = first.folder.route, [cut.start() for cut in re.finditer(r"[\W_]", first.stem)]
    tails = [first.stem[cut:] for cut in reversed(cuts)]
    guesses = [
        *reversed(route),
        *(tail[1:] for tail in tails),
        *(first.stem[:cut] for cut in cuts),
        first.stem,
        *re.split(r"[\W_]+", first.stem),
        *("/".join(route[-n:]) for n in range(2, len(route) + 1)),
        *(f"*{tail}.*" for tail in tails),
        *(f"*[0-9]{tail}.*" for tail in tails),
        f"*{first.suffix}",
        *(f"*{name}" for name in words("/".join(route))),
        "/".join((".", *route)),
    ]
    fit = (guess for guess in guesses if guess and matching(every, guess) == list(wanted))
    return next(fit, guesses[-1])
