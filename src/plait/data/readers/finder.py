"""Finding the image file that a cell of a table names."""

import filecmp
import functools
import itertools
import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from plait.data.pixels.pictures import SUFFIXES
from plait.data.readers.inventory import File, Folder
from plait.data.readers.words import folded, folded_path, tidy


def is_named(cell: str) -> bool:
    """Whether it ends as the name of an image does."""
    return cell[cell.rfind(".") :].lower() in SUFFIXES


class Finder:
    """Finds a file by its path from the table, or else by the end of its path.

    Case, the way accents are stored, the extension and leading zeros do not matter. Of several
    namesakes, those that are `unwanted`, such as masks, come last.
    """

    def __init__(self, root: Folder, images: Sequence[File], unwanted: Collection[File]) -> None:
        self._root, self._images, self._unwanted = root, images, unwanted
        self._folders = dict.fromkeys(file.folder for file in images)
        self._names = {folded(name) for folder in self._folders for name in folder.route}
        self._splits = {folder.split for folder in self._folders}

    @functools.cached_property
    def _by_path(self) -> dict[str, File]:
        return {tidy(str(file)): file for file in self._images}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[File]]:
        """The files by name and by stem, each alone and after the folder's name: "cat/1"."""
        found, above = defaultdict(list), {folder: folded(folder.name) for folder in self._folders}
        for file in self._images:
            for name in {folded(file.name), folded(file.stem)}:
                found[name].append(file)
                found[f"{above[file.folder]}/{name}"].append(file)
        return found

    @functools.cached_property
    def _by_number(self) -> dict[str, str]:
        """A spreadsheet drops the zeros that a name begins with."""
        stems = (file.stem for file in self._images if file.stem.startswith("0"))
        return {stem.lstrip("0") or "0": stem for stem in stems if stem.isdigit()}

    @functools.cached_property
    def _by_folder(self) -> dict[str, list[Folder]]:
        found = defaultdict(list)
        for folder in self._root.walk():
            if folder.name and folder.count and not folder.is_split:
                found[folded(folder.name)].append(folder)
        return found

    def is_folder(self, text: str) -> bool:
        return folded_path(text).rstrip("/").rpartition("/")[2] in self._by_folder

    def in_folder(self, text: str) -> list[File]:
        """The images below the folders that end in this path, except the unwanted ones."""
        steps = folded_path(text).strip("/").split("/")
        named = self._by_folder.get(steps[-1], [])
        if len(named) > 1 and len(steps) > 1:
            named = [x for x in named if list(map(folded, x.route[-2:])) == steps[-2:]]
        every = (file for folder in named for below in folder.walk() for file in below.images)
        return [file for file in every if file not in self._unwanted]

    def _as_here(self, name: str) -> str:
        """The name, or else its stem if the file has another extension or leading zeros."""
        if name in self._by_name:
            return name
        stem = name.rpartition(".")[0] if is_named(name) else name
        stem = stem if stem in self._by_name else self._by_number.get(stem, stem)
        return stem if any(x not in self._unwanted for x in self._by_name.get(stem, ())) else name

    def namesakes(self, text: str) -> list[File]:
        return self._by_name.get(self._as_here(folded_path(text).rpartition("/")[2]), [])

    def find(
        self, text: str, home: Folder, split: str | None = None, beside: Sequence[str] = ()
    ) -> list[File]:
        """`home` is the table's folder, and `beside` the row, which may name the file's folder."""
        text = tidy(text).replace("\\", "/")
        if not text or "\0" in text:
            return []
        if exact := self._exact(text, home):
            return [exact]
        *steps, name = folded(text).split("/")
        name = self._as_here(name)
        # Leading folders that the set lacks are from the machine where the list was made.
        if kept := list(itertools.takewhile(self._names.__contains__, reversed(steps))):
            tail = kept[::-1]
            found = self._by_name.get(f"{tail[-1]}/{name}", [])
            found = [f for f in found if list(map(folded, f.folder.route[-len(tail) :])) == tail]
        else:
            found = self._by_name.get(name, [])
            if len(found) > 1:
                hinted = (self._by_name.get(f"{folded(cell)}/{name}") for cell in beside)
                found = next(filter(None, hinted), found)
            if split and split in self._splits:
                found = [file for file in found if file.folder.split in (split, None)]
        return self._narrowed(found, home, split) if len(found) > 1 else found

    def _exact(self, text: str, home: Folder) -> File | None:
        path = posixpath.normpath(posixpath.join(*home.route, text))
        is_unlisted = path.startswith(("/", "../")) or not self._images
        if is_unlisted and os.path.isfile(real := self._root.path / path):
            path = os.path.relpath(real, self._root.path)
            if path not in self._by_path and is_named(path):
                outside = Folder(real.parent, Path(path).parts[:-1], self._root)
                self._by_path[path] = File(outside, real.name)
        return self._by_path.get(path)

    def _narrowed(self, found: list[File], home: Folder, split: str | None) -> list[File]:
        found = [file for file in found if file not in self._unwanted] or found
        found = [f for f in found if f.folder.route[: len(home.route)] == home.route] or found
        found = [file for file in found if split and file.folder.split == split] or found
        with suppress(OSError):  # Downloads often hold the same files twice.
            if all(filecmp.cmp(found[0].path, file.path, shallow=False) for file in found[1:]):
                return found[:1]
        return found
