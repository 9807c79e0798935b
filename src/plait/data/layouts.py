"""Telling which kind of data set a path holds."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.core.notices import listed, notify
from plait.data import cifar, csv_tables, folders, idx, npz
from plait.data.listing import has_images, is_image, listing
from plait.data.parts import WHOLE, Part, split_in, words

EXPECTED = "class folders of images, images with masks, or CSV, IDX, .npz or CIFAR files"
_READERS: dict[str, Callable[[Path], dict[str, Part]]] = {
    ".csv": csv_tables.read,
    ".tsv": csv_tables.read,
    ".npz": npz.read,
}
# Downloads often unpack into a folder or two of their own.
_WRAPPERS = 3


def find(path: Path) -> dict[str, Part]:
    """The splits that the path holds; or under `WHOLE`, all of it."""
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on some unreadable paths.
        found = idx.read_folder(path) or _in_folder(path, _WRAPPERS)
    elif not os.path.lexists(path):
        raise DataError(f"{path}: there is no such folder or file; expected {EXPECTED}")
    elif reader := (_READERS | {".txt": csv_tables.read}).get(path.suffix.lower()):
        found = reader(path)
    elif not (found := cifar.read([path])):
        raise DataError(f"{path}: this is a file, but not .csv or .npz; give the data set's folder")
    if not found:
        raise DataError(f"{path}: there is no data set here; expected {EXPECTED}")
    return found


def _in_folder(folder: Path, wrappers: int) -> dict[str, Part]:
    files, below = listing(folder)
    if found := cifar.read(files) or folders.mask_pairs(folder):
        return found
    splits = {name: path for name, path in folders.split_folders(folder).items() if _is_set(path)}
    classes = [path for path in below if has_images(path)]
    tables = [path for path in files if path.suffix.lower() in _READERS]
    if "train" in splits or (splits and set(classes) <= set(splits.values())):
        return _from_split_folders(folder, splits, classes)
    is_divided = bool(folders.split_folders(folder).keys() & {"train"})
    if len(classes) > 1 and not is_divided:
        # Beside class folders, a table counts only if its name says that it has the labels.
        tables = [path for path in tables if "labels" in words(path.stem) or split_in(path.stem)]
    if tables:
        return _from_tables(folder, tables)
    inner = classes or below
    if wrappers and len(inner) == 1 and (found := _in_folder(inner[0], wrappers - 1)):
        return found
    if is_divided and classes and set(classes) <= set(folders.split_folders(folder).values()):
        raise DataError(f"{classes[0]}: its images have no labels; put them in a folder per class")
    if part := folders.class_folders(folder):
        return {WHOLE: part}
    if wrappers == _WRAPPERS and any(map(is_image, files)):
        raise DataError(
            f"{folder}: its images have no labels; put them in a folder per class, or list them "
            "with their labels in a CSV file"
        )
    return {}


def _is_set(folder: Path) -> bool:
    """Whether it holds labelled images by itself, rather than being a class or a heap of images."""
    files, below = listing(folder)
    has_table = any(path.suffix.lower() in _READERS for path in files)
    return has_table or any(map(has_images, below)) or bool(folders.mask_pairs(folder))


def _from_split_folders(root: Path, splits: dict[str, Path], others: list[Path]) -> dict[str, Part]:
    for folder in (folder for folder in others if folder not in splits.values()):
        notify(f"{folder}: it is not a labelled split of {root}, so it is left out")
    found = {}
    for split, folder in splits.items():
        # With one class left in a split, its folder must not be taken for a wrapper.
        own = _in_folder(folder, 0)
        if len(own) != 1:
            raise DataError(f"{folder}: expected the one {split} split here, in {EXPECTED}")
        (found[split],) = own.values()
    return found


def _from_tables(folder: Path, tables: Sequence[Path]) -> dict[str, Part]:
    named = [path for path in tables if split_in(path.stem)]
    labels = [path for path in tables if "labels" in words(path.stem)]
    chosen = named or labels or tables
    if len({split_in(path.stem) for path in chosen}) < len(chosen):
        names = listed(path.name for path in chosen)
        raise DataError(f"{folder}: any of {names} could be the data set; give that file's path")
    found: dict[str, Part] = {}
    for path in chosen:
        try:
            own = _READERS[path.suffix.lower()](path)
        except csv_tables.UnlabelledError as error:
            if split_in(path.stem) != "test" or len(chosen) == 1:
                raise
            notify(f"{error}, so it is left out")
        else:
            whole = split_in(path.stem) or WHOLE
            found |= {whole if split == WHOLE else split: part for split, part in own.items()}
    return found
