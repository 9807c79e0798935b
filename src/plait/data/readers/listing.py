"""Looking through folders, in a fixed order and past what systems and tools leave in them."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from plait.core.errors import DataError
from plait.data import images
from plait.data.readers.parts import split_in, tidy

_STRAYS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db"}
_DEEPEST = 32


class Listing(NamedTuple):
    files: list[Path]
    folders: list[Path]


def listing(folder: Path) -> Listing:
    found = Listing([], [])
    try:
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: tidy(entry.name)):
                if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _STRAYS:
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    (found.folders if is_folder else found.files).append(folder / entry.name)
    except OSError as error:
        raise DataError(f"{folder}: {error.strerror or error}") from error
    return found


def files_below(
    folder: Path, depth: int = _DEEPEST, above: frozenset[str] = frozenset()
) -> Iterator[Path]:
    """A link to a folder is followed, unless it leads back to one that it lies in."""
    if (real := os.path.realpath(folder)) not in above:
        files, folders = listing(folder)
        yield from files
        for below in folders if depth else ():
            yield from files_below(below, depth - 1, above | {real})


def is_image(path: Path) -> bool:
    """By its extension or, if it has none, by its content."""
    suffix = path.suffix.lower()
    if suffix in images.SUFFIXES:
        return True
    return not suffix[1:].isalpha() and images.header(path, with_size=False) is not None


def images_below(folder: Path) -> Iterator[Path]:
    parent = os.path.realpath(folder.parent)
    above = frozenset([parent] if parent != os.path.realpath(folder) else [])
    return filter(is_image, files_below(folder, above=above))


def split_folders(folder: Path, is_fit: Callable[[Path], bool] = bool) -> dict[str, Path]:
    """Those whose names speak of a split. Where several speak of one, they must be classes."""
    named = [(split_in(below.name), below) for below in listing(folder).folders]
    fit = [(split, below) for split, below in named if split and is_fit(below)]
    return dict(fit) if len(dict(fit)) == len(fit) else {}


def has_images(folder: Path) -> bool:
    return any(images_below(folder))
