"""From a path to a data set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path
from plait.core.notices import listed, notify
from plait.data import images, lazy
from plait.data.dataset import Dataset, Split
from plait.data.framing import Framed, framed, has_masks, natural_frame
from plait.data.images import Frame
from plait.data.preprocessing import MAX_SIDE, Preprocessing, rescaled, white_of
from plait.data.readers import layouts
from plait.data.readers.parts import WHOLE

_HELD_SHARE, _MOST_HELD = 0.1, 3000


def load(
    path: str | PathLike[str],
    *,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    preprocessing: Preprocessing | None = None,
    hold_out: float | None = None,
) -> Dataset:
    """Reads class folders, images with masks, or CSV, IDX, .npz or CIFAR files.

    The images get `size` and `channels`, by default ones that suit them; or they are prepared as a
    trained model's `preprocessing` says. Without a validation split, the share `hold_out` of
    each class is held out: by default a tenth, up to 3,000 images. Every run holds out the same.
    """
    who, source = "data.load", as_path("data.load", path)
    share = None if hold_out is None else options.number(who, "hold_out", hold_out, 0, 0.5)
    wanted, channels = _checked_frame(who, size, channels, preprocessing)
    parts = layouts.find(source)
    if WHOLE in parts and "train" not in parts:
        parts["train"] = parts.pop(WHOLE)
    if "train" not in parts or WHOLE in parts:
        raise DataError(f"{source}: there are no training images, only {listed(parts)}")
    frame = natural_frame(parts["train"], wanted, channels)
    if preprocessing and not has_masks(parts["train"]):
        frame = frame._replace(crop=preprocessing.crop)
    frame = frame._replace(interpolation=(preprocessing or frame).interpolation)
    for split, part in parts.items():
        _check_alike(split, part, parts["train"], wanted)
    ready = {split: framed(part, frame) for split, part in parts.items()}
    skipped = _report([line for part in ready.values() for line in part.skipped])
    train = ready["train"]
    classes = train.names or tuple(map(str, range(int(np.max(train.labels)) + 1)))
    splits = {name: _labelled(part, classes, f"the {name} split") for name, part in ready.items()}
    if preprocessing is None or (train.white is None and preprocessing.white):
        preprocessing = replace(Preprocessing.measure(train.images), white=train.white)
    preprocessing = replace(
        rescaled(preprocessing, train.white, source),
        size=frame.size,
        crop=frame.crop,
        interpolation=frame.interpolation,
    )
    whole, held = splits["train"], splits.get("validation")
    if held is None:
        whole, held = set_aside(whole, share)
    data = Dataset(
        whole,
        validation=held,
        test=splits.get("test"),
        classes=classes,
        preprocessing=preprocessing,
    )
    data.skipped = skipped
    return data


def read_image(path: str | PathLike[str], preprocessing: Preprocessing) -> Array:
    """An image file as a batch of one, ready for the model that `preprocessing` belongs to."""
    file = as_path("read_image", path)
    if not isinstance(preprocessing, Preprocessing):
        raise InvalidArgument(f"read_image: got {preprocessing!r}; expected Preprocessing")
    frame, prepare = for_files(preprocessing, file)
    return prepare(images.decode(file, frame)[0].transpose(2, 0, 1)[None])


def for_files(preprocessing: Preprocessing, who: object) -> tuple[Frame, Preprocessing]:
    """How to decode files for a model, and how to prepare the pixels that this gives."""
    frame = Frame.of(preprocessing, who)
    if frame.channels not in (1, 3):
        raise DataError(f"{who}: the model takes {frame.channels} channels; files give 1 or 3")
    return frame, rescaled(preprocessing, 255.0, who)


def load_for_scoring(
    path: str | PathLike[str], classes: Sequence[str], preprocessing: Preprocessing
) -> tuple[str, Dataset]:
    """The test split, else the validation split, else what there is: as a data set's `train`."""
    parts = layouts.find(as_path("evaluate", path))
    name = next(name for name in ("test", "validation", "train", WHOLE) if name in parts)
    part = framed(parts[name], Frame.of(preprocessing, path))
    split = _labelled(part, classes, "it", against="the model")
    # As in training, the training images tell the scale of all the splits.
    pixels = parts.get("train", parts[name]).images
    white = part.white if isinstance(pixels, list) else white_of(pixels)
    data = Dataset(split, classes=classes, preprocessing=rescaled(preprocessing, white, path))
    data.skipped = _report(part.skipped)
    return name, data


def _checked_frame(who: str, size: Any, channels: Any, preprocessing: Any) -> tuple[Any, Any]:
    if preprocessing is not None:
        if not isinstance(preprocessing, Preprocessing):
            raise InvalidArgument(f"{who}: preprocessing is {preprocessing!r}; expected one")
        if channels not in (None, len(preprocessing.mean)):
            raise InvalidArgument(f"{who}: channels is {channels}, unlike the preprocessing's")
        size, channels = preprocessing.size if size is None else size, len(preprocessing.mean)
    if size is not None:
        size = options.integers(who, "size", size, 2)
        options.integer(who, "size", max(size), most=MAX_SIDE)
    return size, None if channels is None else options.integer(who, "channels", channels, most=4)


def _check_alike(name: str, part: Any, train: Any, size: object) -> None:
    if has_masks(part) != has_masks(train):
        raise DataError(f"{part.origin}: only one of the train and {name} splits has masks")
    # Unlike files, arrays of two sizes are more likely two data sets than one.
    shapes = [getattr(each.images, "shape", ())[1:] for each in (part, train)]
    if size is None and all(shapes) and shapes[0] != shapes[1]:
        raise DataError(f"{part.origin}: {name}: the images are {shapes[0]}; expected {shapes[1]}")


def _report(skipped: Sequence[str]) -> tuple[str, ...]:
    for line in skipped:
        notify(f"skipped {line}")
    if skipped:
        notify(f"skipped {len(skipped):,} {'file' if len(skipped) == 1 else 'files'} in all")
    return tuple(skipped)


def _labelled(
    part: Framed, classes: Sequence[str], role: str, against: str = "the train split"
) -> Split:
    """The part, with its classes matched by name. Numbers can also count named classes."""
    index = {name: n for n, name in enumerate(classes)}
    names = part.names or tuple(map(str, range(int(np.max(part.labels)) + 1)))
    if part.is_numbered and all(map(str.isdigit, names)) and not any(map(str.isdigit, classes)):
        index = {str(n): n for n in range(len(classes))}
    table = np.array([index.get(name, -1) for name in names], np.int64)
    is_lazy = isinstance(part.labels, lazy.LazyArray)
    used = range(len(names)) if is_lazy else np.unique(part.labels)
    if unknown := [repr(names[n]) for n in used if table[n] < 0]:
        raise DataError(
            f"{part.origin}: {role} has the class {listed(unknown)}, which {against} lacks; its "
            f"classes are {listed(classes)}. Rename that class, or move it away"
        )
    labels = lazy.transformed(part.labels, table.take) if is_lazy else table[part.labels]
    return Split(part.images, labels)


def set_aside(split: Split, share: float | None = None) -> tuple[Split, Split | None]:
    """A class of three or more gives at least one image."""
    share = min(_HELD_SHARE, _MOST_HELD / len(split)) if share is None else share
    kinds = np.asarray(split.labels) if split.labels.ndim == 1 else np.zeros(len(split), int)
    shuffled = np.random.default_rng(0).permutation(len(split))
    by_class = shuffled[np.argsort(kinds[shuffled], kind="stable")]
    held = np.zeros(len(split), bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(kinds[by_class])) + 1):
        least = int(share > 0 and len(members) > 2)
        held[members[: max(int(share * len(members)), least)]] = True
    return (split.take(~held), split.take(held)) if held.any() else (split, None)
