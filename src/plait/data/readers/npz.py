"""NumPy's archives of arrays. Arrays of Python objects are refused, since they are pickled."""

import math
import sys
import zipfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import MULTILABEL, NONE, REGRESSION, Options, UnmatchedError, refusal
from plait.data.readers import columns, stored, words
from plait.data.readers.cells import Row
from plait.data.readers.reading import VALUE, WHOLE, Part, Reading
from plait.data.readers.text import check_fits, readings

_ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data", "inputs", "arr 0"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target", "masks", "arr 1"), "labels"),
    **dict.fromkeys(("classes", "class names", "label names", "target names"), "names"),
    **dict.fromkeys(("split", "splits"), "splits"),
}

# An array with its name in the archive.
_Named = tuple[str, Array]


def read(path: Path, options: Options, reading: Reading) -> dict[str, Part]:
    arrays = _arrays(path, options)
    names = arrays.pop((WHOLE, "names"), None)
    found = {}
    for split in dict.fromkeys(split for split, role in arrays if role == "images"):
        images = arrays[split, "images"]
        if (split, "labels") in arrays:
            found[split] = part = _part(path, images, arrays[split, "labels"], names, options)
            if groups := arrays.get((split, "groups")):
                if groups[1].size != len(part.images):
                    raise DataError(f"{path}: {groups[0]} must have a group for each image")
                part.groups = _texts(path, groups[1], options)
        elif split == words.TEST:
            reading.leave([f"{images[0]} in {path.name}"], "without a label")
        else:
            raise DataError(f"{path}: there are no labels to go with {images[0]}")
    if list(found) == [WHOLE] and (WHOLE, "splits") in arrays and options.splits != NONE:
        found = _divided(path, found[WHOLE], _texts(path, arrays[WHOLE, "splits"][1], options))
    if options.group_column not in (None, NONE) and not any(x.groups for x in found.values()):
        raise UnmatchedError(path, "group_column", options.group_column, "array")
    return found


def _divided(path: Path, whole: Part, cells: list[str]) -> dict[str, Part]:
    if len(cells) != len(whole.images):
        raise DataError(f"{path}: its array of splits must have one for each image")
    given = np.array(columns.splits_of(path, "", [Row(n, [x]) for n, x in enumerate(cells, 1)], 0))
    return {str(split): whole.taken(given == split) for split in np.unique(given)}


def _roles(path: Path, names: Collection[str], options: Options) -> dict[str, str]:
    """`label_column` and `group_column` name arrays here."""
    roles = {name: _ROLES.get(_plain(name), "") for name in names}
    if asked := options.label_column:
        if not (chosen := [name for name in names if _plain(name) == _plain(asked)]):
            raise UnmatchedError(path, "label_column", asked, f"array; it has {listed(names)}")
        roles = {name: "" if role == "labels" else role for name, role in roles.items()}
        roles |= dict.fromkeys(chosen, "labels")
    if asked := options.group_column:
        roles |= {name: "groups" for name in names if _plain(name) == _plain(asked)}
    return {name: role for name, role in roles.items() if role}


def _plain(name: str) -> str:
    return " ".join(words.without_splits(name))


def _arrays(path: Path, options: Options) -> dict[tuple[str, str], _Named]:
    """The arrays that have a role, by their split and role."""
    found: dict[tuple[str, str], _Named] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            names = {member.removesuffix(".npy"): member for member in archive.namelist()}
            for name, role in _roles(path, names, options).items():
                if (key := (words.split_in(name) or WHOLE, role)) in found:
                    both = (found[key][0], name) if role == "labels" else ()
                    choices = [(f"for {own}", {"label_column": own}) for own in both]
                    cause = f"{found[key][0]} and {name} could each be the {role}"
                    raise refusal(path, cause, *choices)
                found[key] = name, _array(path, archive, names[name])
    except (DataError, MemoryError):
        raise
    except Exception as error:  # The archive, its compression and NumPy each have their own.
        cause = getattr(error, "strerror", None) or f"it is damaged, or not an .npz file ({error})"
        raise DataError(f"{path}: {cause}") from error
    if not any(role == "images" for _, role in found):
        raise DataError(
            f"{path}: it has the arrays {listed(names)}; expected names such as images and labels, "
            "or x_train and y_train"
        )
    return found


def _array(path: Path, archive: zipfile.ZipFile, member: str) -> Array:
    with archive.open(member) as file:
        is_first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.kind not in "biufUS":
        kind = "pickled objects, which could run code" if dtype.hasobject else dtype
        raise DataError(f"{path}: {member} holds {kind}; save it as numbers or text")
    check_fits(path, f"{member} has shape {shape}", math.prod(shape) * dtype.itemsize)
    with archive.open(member) as file:
        array: Array = npy.read_array(file, allow_pickle=False)
    array = array.astype(np.uint8 if dtype.kind == "b" else dtype.newbyteorder("="), copy=False)
    if dtype.kind == "U":  # NumPy would make broken strings of code points beyond Unicode.
        largest = np.frombuffer(array.tobytes(), np.uint32).max(initial=0)
        if largest > sys.maxunicode:
            raise DataError(f"{path}: {member} is damaged: it has a character that does not exist")
    return array


def _texts(path: Path, array: Array, options: Options) -> list[str]:
    encoding = options.encoding or "utf-8"
    try:
        texts = [x.decode(encoding) if isinstance(x, bytes) else str(x) for x in array.flat]
    except UnicodeDecodeError as error:
        raise refusal(path, f"a name is not {encoding} text", *readings(error)) from error
    return list(map(words.tidy, texts))


def _part(path: Path, x: _Named, y: _Named, names: _Named | None, options: Options) -> Part:
    (x_name, images), (y_name, labels) = x, y
    if images.dtype.kind in "US" or not images.size:
        raise DataError(f"{path}: {x_name} is {images.dtype} {images.shape}; it must hold pixels")
    if images.ndim == 2:
        images = stored.unflattened(f"{path}: {x_name}", images, options.pixel_order)
    else:
        images = stored.as_images(f"{path}: {x_name}", images)
    own = None if names is None else tuple(_texts(path, names[1], options))
    is_rows = labels.ndim == 2 or (labels.ndim == 1 and options.task == REGRESSION)
    is_rows = is_rows and labels.dtype.kind not in "US" and len(labels) == len(images)
    if is_rows and labels.size and options.task in (MULTILABEL, REGRESSION):
        rows = stored.as_rows(f"{path}: {y_name}", labels, str(options.task))
        if own is not None and len(own) != rows.shape[1]:
            raise DataError(f"{path}: {y_name} has {rows.shape[1]} columns, and {len(own)} names")
        is_lone = options.task == REGRESSION and rows.shape[1] == 1
        return Part(path, images, rows, own or ((VALUE,) if is_lone else None), task=options.task)
    is_signed = labels.ndim == 1 and labels.dtype.kind in "if" and set(np.unique(labels)) == {-1, 1}
    if is_signed:
        labels = labels.astype(int).astype(str)
    if labels.dtype.kind in "US":
        part = Part.named(path, images, _texts(path, labels, options))
        labels, own = np.asarray(part.labels).reshape(labels.shape), part.names
    elif labels.ndim == 2 and labels.shape[1] > 1 and _is_one_hot(labels):
        labels = labels.argmax(1)
    labels = stored.as_labels(f"{path}: {y_name}", labels, images)
    if own is not None and labels.ndim == 1 and labels.max() >= len(own):
        raise DataError(
            f"{path}: {y_name} has label {labels.max()}, but {len(own)} classes are named"
        )
    return Part(path, images, labels, own)


def _is_one_hot(labels: Array) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())
