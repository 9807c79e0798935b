"""Runs in checkpoint format 1, which keep the rules that they were started with.

Those rules cut deep files to 8 bits one by one, had no value to ignore, read no lists of splits,
and held out images by their places. Such a checkpoint has no record of its images either, only a
fingerprint of the training split, by which the split is found again.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from plait import nn
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.data import Dataset, Preprocessing, identity, loading
from plait.data.dataset import dataset_of, intact_origin
from plait.data.division import Division
from plait.data.framing import Wishes
from plait.data.options import CLASSIFICATION, NONE, SEGMENTATION, Options
from plait.data.pixels import masks, pictures
from plait.data.pixels.frame import Corners, Frame, Note
from plait.data.preprocessing import as_record
from plait.data.readers.words import TRAIN, VALIDATION
from plait.data.samples import Pool, pooled
from plait.data.source import Origin
from plait.nn.parts import walk
from plait.train.step.ranks import BATCH_NORM, BY_BATCH, BY_RANK
from plait.train.storage.settings import COMMAND, was_trained_on

HINT = (
    ". It is from an earlier release, whose splits you get from plait.data.load(path, "
    "preprocessing=plait.load_checkpoint(run).preprocessing)"
)
# Format 1 knew fewer names of splits and no lists, and took class folders where it was in doubt.
_LAYOUTS: Sequence[dict[str, Any]] = (
    {"exclude": ("eval*",)},
    {"exclude": ("holdout*",)},
    {},
    {"exclude": ("*.txt",)},
    {"splits": "folders"},
    {"labels": "folders", "splits": "folders"},
    {"class_level": 1},
    {"splits": NONE},
)
# The share that was held out is not stored.
_SHARES = *(n / 100 for n in range(51)), 1 / 3, 1 / 6, 1 / 8


@dataclass(frozen=True)
class _FirstFrame(Frame):
    channels: int = 3

    def decode(self, path: pictures.File, *, with_hashes: bool = False) -> tuple[Array, Note]:
        with pictures.opened(path) as file:
            pixels = own = identity.shortened(hashlib.file_digest(file, "sha256"))
            with suppress(Exception):  # Pillow may read what the decoders of today refuse.
                pixels = identity.of_picture(pictures.read(file).values) if with_hashes else own
            image = pictures.open_image(file)
            size = pictures.upright_size(image)
            image.draft(None, (round(2 * max(self.size) / (self.crop or 1)),) * 2)
            if image.mode[0] in "IF":
                shallow = _in_8_bits(pictures.upright(image))
                shown = shallow.convert("L" if self.channels == 1 else "RGB")
            else:
                shown = pictures.shown(image, self.channels)
            return np.atleast_3d(np.asarray(self.resized(shown))), Note(size, hashes=(pixels, own))

    def fitted_exactly(self, values: Array, box: Corners | None = None) -> Array:
        if len(masks.distinct(values)) > masks.MAX_CLASSES:
            raise InvalidArgument(f"a mask has over {masks.MAX_CLASSES} values")
        return super().fitted_exactly(values, box)


def _in_8_bits(image: Image.Image) -> Image.Image:
    values = np.asarray(image, np.float32)
    low, high = values.min(), values.max()
    is_open = image.mode == "I" and image.format == "TIFF"
    tops = [1, 255] if image.mode == "F" else [255, 65535] if is_open else [65535]
    if not (low >= 0 and high <= tops[-1]):
        raise ValueError(f"its pixels run from {low} to {high}; expected 0 to {tops[-1]}")
    factor = 255 / next(top for top in tops if high <= top)
    return Image.fromarray(np.rint(values * factor).astype(np.uint8))


class FirstPreprocessing(loading.OwnRules):
    """Decodes files by the rules of format 1. `_run` has the run's classes and settings."""

    _run: tuple[Sequence[str], Mapping[str, Any]] | None = None

    def own_data(self, path: Path, given: Options, share: float | None) -> Dataset | None:
        return _found_again(path, self, *self._run, given, share) if self._run else None

    def frame(self, who: object) -> Frame:
        return _FirstFrame(**vars(super().frame(who)), channels=len(self.mean))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Preprocessing) and as_record(self) == as_record(other)

    __hash__ = Preprocessing.__hash__


def preprocessing_of(about: Mapping[str, Any]) -> Preprocessing:
    if not about["first_rules"]:
        return Preprocessing(**about["preprocessing"])
    made = FirstPreprocessing(**about["preprocessing"])
    object.__setattr__(made, "_run", (tuple(map(str, about["classes"])), dict(about["settings"])))
    return made


def upgraded(about: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's description, as format 2 has it."""
    settings = dict(about["settings"])
    if "preprocessing" in settings:
        usual = as_record(Preprocessing((0,), (1,)))
        settings["preprocessing"] = usual | settings["preprocessing"]
    if settings.get("augmentation"):
        settings["augmentation"] = {name: x for name, x in settings["augmentation"].items() if x}
    # Batch norm was each rank's own, unless it was asked to be that of the whole batch.
    command = settings.pop("command", None) or {}
    is_whole = settings.get("ranks", 1) == 1 or dict(command).get("sync_batch_norm")
    if is_whole or command:  # What a Python program asked for is not known.
        settings[BATCH_NORM] = BY_BATCH if is_whole else BY_RANK
    if command:
        newer = {"sync_batch_norm": bool(is_whole), "balance": False}
        settings["notes"] = {COMMAND: command | newer}
    # A preprocessing could name a size that the training images did not have.
    if about["preprocessing"]["size"] and len(size := settings.get("training images", [])[2:]) == 2:
        about = about | {"preprocessing": about["preprocessing"] | {"size": size}}
    # Its best score is a plain accuracy, which no later one is compared with.
    position = {**about["position"], "best_merit": ()}
    return about | {"settings": settings, "position": position, "first_rules": True}


def _found_again(
    path: Path,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    settings: Mapping[str, Any],
    given: Options,
    share: float | None,
) -> Dataset | None:
    """The data set as the run had it. None if these are not its files."""
    count = settings.get("training images", [0])[0]
    wishes = Wishes(preprocessing=preprocessing, channels=len(preprocessing.mean))
    # A program may have given the classes other names.
    for known, options in itertools.product((classes, ()), _guesses(given)):
        with suppress(DataError, InvalidArgument):
            reading = loading.read(path, options, known)
            parts = loading.training_parts(path, reading)
            # Decoding takes long. At most half was held out, and few files were unreadable.
            if not count <= len(parts[TRAIN].images) <= 3 * count:
                continue
            pools = pooled(parts, wishes, options, known)
            for own in dict.fromkeys([share, None, *_SHARES]):
                division = _divided(pools.by_split, own)
                if division.members[TRAIN][1].sum() == count and len(pools.classes) == len(classes):
                    data = dataset_of(Origin(path, options, own, reading, pools, division))
                    if was_trained_on(settings, data):
                        data.classes, data.preprocessing = tuple(classes), preprocessing
                        return data
    return None


def _guesses(given: Options) -> Iterator[Options]:
    fixed = {"ignore": (NONE,), "group_column": NONE, "pixel_order": "interleaved"}
    for layout, encoding in itertools.product(_LAYOUTS, (None, "cp1252")):
        for task in SEGMENTATION, CLASSIFICATION:
            own = {"encoding": encoding, "task": task, "mask_values": None}
            yield dataclasses.replace(given, **fixed | layout | own)


def _divided(pools: Mapping[str, Pool], share: float | None) -> Division:
    """A tenth of each class, up to 3,000 images, by one fixed shuffle."""
    found = Division({name: (pool, np.ones(len(pool.rows), bool)) for name, pool in pools.items()})
    if VALIDATION in pools:
        return found
    pool, count = pools[TRAIN], len(pools[TRAIN].rows)
    share = min(0.1, 3000 / count) if share is None else share
    kinds = np.zeros(count, int) if pool.part.has_masks else np.asarray(pool.targets.labels)
    shuffled = np.random.default_rng(0).permutation(count)
    by_class, held = shuffled[np.argsort(kinds[shuffled], kind="stable")], np.zeros(count, bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(kinds[by_class])) + 1):
        least = int(share > 0 and len(members) > 2)
        held[members[: max(int(share * len(members)), least)]] = True
    if held.any():
        found.members |= {TRAIN: (pool, ~held), VALIDATION: (pool, held)}
        found.is_held_out = True
    return found


def resume_with(
    data: Dataset, model: nn.Module, preprocessing: FirstPreprocessing, state: Mapping[str, Array]
) -> bool:
    """Makes `data` what the run had, and gives a model that was sized for `data` the run's shapes.

    Both change in place, since the program that resumes goes on to use them. False if at most the
    preprocessing was to change.
    """
    source, before = intact_origin(data), (len(data.classes), data.train.images.shape[1:])
    if data.preprocessing is preprocessing:
        return False
    old = source and preprocessing.own_data(source.path, source.options, source.share)
    if not old:
        given = data.preprocessing
        if given.mean == preprocessing.mean and given.std == preprocessing.std:
            data.preprocessing = preprocessing
        return False
    vars(data).update(vars(old))
    if before != (len(data.classes), data.train.images.shape[1:]):
        for name, layer in [("", model), *walk(model)]:
            for key in ("weight", "bias") if isinstance(layer, nn.Conv | nn.Linear) else ():
                own, saved = getattr(layer, key), state.get(f"{name}.{key}".lstrip("."))
                if own is not None and saved is not None and own.shape != saved.shape:
                    order = np.argsort(np.negative(own.spec.strides), kind="stable").tolist()
                    setattr(layer, key, made := nn.Parameter(saved, order=order))
                    made.frozen = own.frozen
    return True
