"""From a path to a data set."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from PIL import Image

from plait.core import options as checks
from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.core.files import as_path
from plait.core.notices import listed, notify
from plait.data import identity, patches, report
from plait.data.changes import Changes
from plait.data.dataset import Dataset, dataset_of
from plait.data.division import divided
from plait.data.framing import Wishes
from plait.data.options import MULTILABEL, NAMES, NONE, REGRESSION, Options, refusal
from plait.data.pixels import pictures
from plait.data.preprocessing import Preprocessing
from plait.data.readers import arrays, decision, values
from plait.data.readers.reading import WHOLE, Part, Reading
from plait.data.readers.words import TEST, TRAIN, VALIDATION
from plait.data.samples import Pools, pooled
from plait.data.source import Origin

_Path: TypeAlias = str | PathLike[str]
_Values: TypeAlias = int | str | Sequence[int | str]
# Labels are suspect if there are more classes than these, and over this share have just one image.
_FEW_CLASSES, _MOST_SINGLE = 8, 0.6


class OwnRules(Preprocessing, ABC):
    """The preprocessing of an older run, which read its files by other rules than today's."""

    @abstractmethod
    def own_data(self, path: Path, given: Options, share: float | None) -> Dataset | None:
        """The data set as the run had it. None if these are not its files."""


def load(
    path: _Path,
    *,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    preprocessing: Preprocessing | None = None,
    hold_out: float | None = None,
    crop: bool | float | None = None,
    alpha: str | None = None,
    patch: int | tuple[int, int] | str | None = None,
    task: str | None = None,
    images: _Path | None = None,
    masks: _Path | None = None,
    labels: _Path | None = None,
    exclude: _Path | Sequence[_Path] | None = None,
    splits: _Path | None = None,
    class_level: int | None = None,
    file_column: str | int | None = None,
    label_column: _Values | None = None,
    group_column: str | int | None = None,
    encoding: str | None = None,
    ignore: _Values | None = None,
    mask_values: _Values | None = None,
    pixel_order: str | None = None,
) -> Dataset:
    """Reads labelled images, in whatever layout the files have. Print the result to see the layout.

    The images get `size` and `channels`, by default ones that suit them; or they are prepared as a
    trained model's `preprocessing` says. Without a validation split, about the share `hold_out` is
    held out: by default a tenth, up to 3,000 images. With `patch`, images with masks keep their own
    size, and are trained on in patches of that size; "auto" does so if shrinking would spoil the
    masks.

    Where the files can be read in more than one way, the error names the options that pick each.
    """
    who, given = "data.load", dict(locals())
    share = None if hold_out is None else checks.number(who, "hold_out", hold_out, 0, 0.5)
    wishes = Wishes.checked(who, size, channels, preprocessing, crop, alpha, patch)
    options = Options.checked(who, {name: given[name] for name in NAMES})
    source = as_path(who, path)
    own = None
    if isinstance(preprocessing, OwnRules) and (size, crop, alpha) == (None, None, None):
        own = preprocessing.own_data(source, options, share)
    return own or loaded(source, options, wishes, share)


def loaded(path: Path, options: Options, wishes: Wishes, share: float | None = None) -> Dataset:
    reading = read(path, options)
    pools = pooled(training_parts(path, reading), wishes, options)
    if options.task is None and reading.task not in (MULTILABEL, REGRESSION):
        _check_classes(path, pools, reading.task)
    pools.preprocessing = patches.chosen(path, pools, wishes)
    division = divided(pools.by_split, share, identity.NOTHING)
    source = Origin(path, options, share, reading, pools, division)
    for line in report.notices(source):
        notify(line)
    return dataset_of(source)


def read(path: Path, options: Options, known: Sequence[str] = ()) -> Reading:
    reading = decision.read(path, options, known)
    if options.splits == NONE and len(reading.parts) > 1:
        reading.parts = {WHOLE: arrays.joined(list(reading.parts.values()))}
    if options.ignore:
        parts = {n: arrays.without_ignored(x, options.ignore) for n, x in reading.parts.items()}
        reading.parts = {name: part for name, part in parts.items() if part}
    if not reading.parts:
        raise refusal(path, "it has no labelled images")
    if options.task not in (None, reading.task):
        cause = f"it is no set for {options.task}"
        raise refusal(path, cause, ("to read it", {"task": reading.task}))
    return reading


def training_parts(path: Path, reading: Reading) -> dict[str, Part]:
    """The reading's parts by split, with the training part first."""
    parts = {TRAIN if name == WHOLE else name: part for name, part in reading.parts.items()}
    if TRAIN not in parts or len(parts) < len(reading.parts):
        cause = f"there are no training images, only {listed(reading.parts)}"
        raise refusal(path, cause, ("to train on these", {"splits": NONE}))
    return {name: parts[name] for name in (TRAIN, VALIDATION, TEST) if name in parts}


def _check_classes(path: Path, pools: Pools, task: str) -> None:
    """Refuses classes that suggest that the files were read in the wrong way."""
    pool, classes = pools.by_split[TRAIN], pools.classes
    labels = None if pool.part.has_masks else np.asarray(pool.targets.labels)
    used = classes if labels is None else [classes[n] for n in np.unique(labels)]
    as_it_is = "to load it as it is", {"task": task}
    if len(used) == 1:
        cause = f"there is only the class {used[0]!r}; it takes two to learn from"
        raise refusal(path, cause, as_it_is)
    if labels is None:
        return
    if _are_mostly_single(labels):
        cause = (
            f"its {len(pool.rows):,} images would have {len(used):,} classes, such as "
            f"{listed(map(repr, used[:3]))}, so those are more likely names or measurements"
        )
        raise refusal(path, cause, as_it_is)
    if pool.part.names is None and values.task_of([classes[n] for n in labels], "") == REGRESSION:
        what = f"its labels are measurements, such as {listed(used[:3])}"
        raise values.other_task(path, REGRESSION, what, values.AS_CLASSES)


def _are_mostly_single(labels: Array) -> bool:
    counts = np.unique(labels, return_counts=True)[1]
    return len(counts) > _FEW_CLASSES and bool(np.mean(counts == 1) > _MOST_SINGLE)


def read_image(path: _Path | IO[bytes] | Image.Image, preprocessing: Preprocessing) -> Array:
    """An image as a batch of one, ready for the model that `preprocessing` belongs to.

    It takes a path, a file that is open for reading bytes, or an image of Pillow's.
    """
    source: Any = path
    is_open = isinstance(source, Image.Image) or hasattr(source, "read")
    file = pictures.in_memory(source, "read_image") if is_open else as_path("read_image", path)
    if not isinstance(preprocessing, Preprocessing):
        raise InvalidArgument(f"read_image: got {preprocessing!r}; expected Preprocessing")
    return preprocessing.prepared(preprocessing.read(file)[0][None], Changes())
