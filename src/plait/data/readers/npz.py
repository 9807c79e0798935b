"""NumPy's archives of arrays. Arrays of Python objects are refused, since they are pickled."""

import math
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.notices import listed, notify
from plait.data.readers import parts
from plait.data.readers.parts import SPLITS, WHOLE, Part

_ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data", "inputs", "arr 0"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target", "masks", "arr 1"), "labels"),
    **dict.fromkeys(("classes", "class names", "label names", "target names"), "names"),
}


def read(path: Path) -> dict[str, Part]:
    arrays = _arrays(path)
    names = arrays.pop((WHOLE, "names"), None)
    found = {}
    for split in dict.fromkeys(split for split, role in arrays if role == "images"):
        if (split, "labels") in arrays:
            found[split] = _part(path, arrays[split, "images"], arrays[split, "labels"], names)
        elif split == "test":
            notify(f"{path}: the test images have no labels, so they are left out")
        else:
            raise DataError(f"{path}: there are no labels to go with {arrays[split, 'images'][0]}")
    return found


def _arrays(path: Path) -> dict[tuple[str, str], tuple[str, Array]]:
    """Each array that has a role, with its name, by its split and role."""
    found: dict[tuple[str, str], tuple[str, Array]] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            names = {member.removesuffix(".npy"): member for member in archive.namelist()}
            for name, member in names.items():
                role = _ROLES.get(" ".join(w for w in parts.words(name) if w not in SPLITS))
                if role is None:
                    continue
                if (key := (parts.split_in(name) or WHOLE, role)) in found:
                    raise DataError(f"{path}: {found[key][0]} and {name} could each be the {role}")
                found[key] = name, _array(path, archive, member)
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
        shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(
            file
        )
    if dtype.kind not in "biufUS":
        kind = "pickled objects, which could run code" if dtype.hasobject else dtype
        raise DataError(f"{path}: {member} holds {kind}; save it as numbers or text")
    parts.check_fits(path, f"{member} has shape {shape}", math.prod(shape) * dtype.itemsize)
    with archive.open(member) as file:
        array: Array = npy.read_array(file, allow_pickle=False)
    return array.astype(np.uint8 if dtype.kind == "b" else dtype.newbyteorder("="), copy=False)


def _texts(array: Array) -> list[str]:
    decoded = (x.decode("utf-8", "replace") if isinstance(x, bytes) else x for x in array.flat)
    return [parts.tidy(str(text)) for text in decoded]


def _part(
    path: Path, x: tuple[str, Array], y: tuple[str, Array], names: tuple[str, Array] | None
) -> Part:
    (x_name, images), (y_name, labels) = x, y
    if images.dtype.kind in "US" or not images.size:
        raise DataError(f"{path}: {x_name} is {images.dtype} {images.shape}; it must hold pixels")
    images = (parts.unflattened if images.ndim == 2 else parts.as_images)(
        f"{path}: {x_name}", images
    )
    own = None if names is None else tuple(_texts(names[1]))
    if labels.dtype.kind in "US":
        part = Part.named(path, images, _texts(labels))
        labels, own = np.asarray(part.labels).reshape(labels.shape), part.names
    elif labels.ndim == 2 and labels.shape[1] > 1 and _is_one_hot(labels):
        labels = labels.argmax(1)
    labels = parts.as_labels(f"{path}: {y_name}", labels, images)
    if own is not None and labels.max() >= len(own):
        raise DataError(
            f"{path}: {y_name} has label {labels.max()}, but {len(own)} classes are named"
        )
    return Part(path, images, labels, own)


def _is_one_hot(labels: Array) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())
