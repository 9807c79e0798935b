"""Telling which kind of data set a path holds."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.core.notices import listed, notify
from plait.data.readers import cells, cifar, file_lists, folders, idx, masks, npz, pixel_rows
from plait.data.readers.columns import UnlabelledError, is_number
from plait.data.readers.listing import has_images, images_below, is_image, listing, split_folders
from plait.data.readers.parts import WHOLE, Part, split_in, words

EXPECTED = "class folders of images, images with masks, or CSV, IDX, .npz or CIFAR files"
_TABLES = ".csv", ".tsv", ".npz"
# Downloads often unpack into a folder or two of their own.
_WRAPPERS = 3
_SAMPLED_ROWS = 40


def find(path: Path) -> dict[str, Part]:
    """The splits that the path holds; or under `WHOLE`, all of it."""
    if os.path.isdir(path):
        found = idx.read_folder(path) or _in_folder(path, _WRAPPERS)
        if not found and has_images(path):
            raise _unlabelled(path)
    elif not os.path.lexists(path):
        raise DataError(f"{path}: there is no such folder or file; expected {EXPECTED}")
    elif path.suffix.lower() in (*_TABLES, ".txt"):
        found = _in_table(path)
    elif not (found := cifar.read([path])):
        raise DataError(f"{path}: this is a file, but not .csv or .npz; give the data set's folder")
    if not found:
        raise DataError(f"{path}: there is no data set here; expected {EXPECTED}")
    return found


def _unlabelled(folder: Path) -> DataError:
    return DataError(
        f"{folder}: its images have no labels; put them in a folder per class, or list them with "
        "their labels in a CSV file"
    )


def _in_table(path: Path) -> dict[str, Part]:
    if path.suffix.lower() == ".npz":
        return npz.read(path)
    rows = cells.rows(path)
    sample = list(itertools.islice(rows, _SAMPLED_ROWS))
    last, numbers = sample[-1].cells, max(sum(map(is_number, row.cells)) for row in sample[-3:])
    is_pixels = numbers >= max(len(last) - 3, 5) and not any(map(file_lists.is_named, last))
    return (pixel_rows.read if is_pixels else file_lists.read)(path, sample, rows)


def _in_folder(folder: Path, wrappers: int) -> dict[str, Part]:
    files, below = listing(folder)
    if found := cifar.read(files) or masks.in_folders(folder):
        return found
    filled = [path for path in below if has_images(path)]
    tables = [path for path in files if path.suffix.lower() in _TABLES]
    splits = split_folders(folder, _is_set)
    if not splits and len(twins := [x.name for x in below if _split(x) and _is_set(x)]) > 1:
        raise DataError(f"{folder}: of {listed(twins)}, two could be the same split")
    # Among several other folders, a lone "train" is a class of vehicles.
    others = [path for path in filled if not split_in(path.name)]
    if len(splits) > 1 or (splits and len(others) < 1 + ("train" in splits)):
        return _from_split_folders(folder, splits, filled, tables)
    are_classes = len(others) > 1 or bool(
        others and len(filled) > 1 and "train" not in map(_split, filled)
    )
    if found := _from_tables_beside(folder, tables, filled, are_classes):
        return found
    inner = _wrapped(filled or below)
    if wrappers and inner and (found := _in_folder(inner, wrappers - 1)):
        for path in (path for path in filled if path != inner):
            notify(f"{path}: the data set is in {inner}, so this is left out")
        return found
    if not others and "train" in map(_split, filled):
        raise _unlabelled(filled[0])
    return folders.read(folder)


def _split(folder: Path) -> str | None:
    return split_in(folder.name)


def _wrapped(inner: Sequence[Path]) -> Path | None:
    """The only folder; or the only one with folders in it, beside a few stray pictures."""
    if len(inner) == 1:
        return inner[0]
    deep = [path for path in inner if listing(path).folders]
    if len(deep) != 1 or any(map(is_image, listing(deep[0]).files)):
        return None
    counts = {path: sum(1 for _ in images_below(path)) for path in inner}
    is_most = counts[deep[0]] > 0.9 * sum(counts.values())
    return deep[0] if is_most and len(listing(deep[0]).folders) > 1 else None


def _is_set(folder: Path) -> bool:
    """Whether it holds labelled images by itself, rather than being a class or a heap of images."""
    files, below = listing(folder)
    if any(path.suffix.lower() in _TABLES for path in files) or any(map(has_images, below)):
        return True
    return masks.side_by_side(folder, list(filter(is_image, files))) is not None


def _from_split_folders(
    root: Path, splits: dict[str, Path], filled: Sequence[Path], tables: Sequence[Path]
) -> dict[str, Part]:
    found = {}
    for split, folder in splits.items():
        # A split may be left with one class, whose folder must not be taken for a wrapper.
        below = listing(folder).folders
        own = _in_folder(folder, int([path.name for path in below] == [folder.name]))
        if len(own) != 1:
            raise DataError(f"{folder}: expected the one {split} split here, in {EXPECTED}")
        (found[split],) = own.values()
    if rest := [path for path in tables if split_in(path.stem) not in (None, *found)]:
        found |= _from_tables(root, rest, has_others=True)
    for folder in filled:
        if folder not in splits.values() and _split(folder) not in found:
            notify(f"{folder}: it is not a labelled split of {root}, so it is left out")
    return found


def _from_tables_beside(
    folder: Path, tables: Sequence[Path], filled: Sequence[Path], are_classes: bool
) -> dict[str, Part]:
    """Beside what may be class folders, a table must say that it has the labels, and have most."""
    if are_classes:
        tables = [path for path in tables if "labels" in words(path.stem) or split_in(path.stem)]
    try:
        found = _from_tables(folder, tables)
    except file_lists.UnrelatedError:
        if not any(listing(path).folders for path in filled) and not are_classes:
            raise
        return {}
    except DataError:
        if are_classes and not _lists_most(tables, filled):
            return {}
        raise
    count = sum(len(part.images) for part in found.values())
    # With a row for each folder below, it gives the classes' names.
    is_legend = [len(listing(path).folders) for path in filled] == [count]
    return {} if (are_classes or is_legend) and not _lists_most(tables, filled) else found


def _lists_most(tables: Sequence[Path], filled: Sequence[Path]) -> bool:
    lines = sum(1 for path in tables if path.suffix.lower() != ".npz" for _ in cells.rows(path))
    return 2 * lines > sum(1 for path in filled for _ in images_below(path))


def _from_tables(folder: Path, tables: Sequence[Path], has_others: bool = False) -> dict[str, Part]:
    named = [path for path in tables if split_in(path.stem)]
    labels = [path for path in tables if "labels" in words(path.stem)]
    chosen = named or labels or tables
    if len({split_in(path.stem) for path in chosen}) < len(chosen):
        names = listed(path.name for path in chosen)
        raise DataError(f"{folder}: any of {names} could be the data set; give that file's path")
    found: dict[str, Part] = {}
    for path in chosen:
        try:
            own = _in_table(path)
        except UnlabelledError as error:
            if split_in(path.stem) != "test" or not (has_others or len(chosen) > 1):
                raise
            notify(f"{error}, so it is left out")
        else:
            whole = split_in(path.stem) or WHOLE
            found |= {whole if split == WHOLE else split: part for split, part in own.items()}
    return found
