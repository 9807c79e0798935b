"""From a reading's parts to arrays of one size, scale and set of classes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data import identity, lazy
from plait.data.framing import Wishes, frame_for
from plait.data.lazy import LazyArray, Samples
from plait.data.options import Choice, Options, refusal
from plait.data.originals import Original
from plait.data.pixels import bands, scale
from plait.data.pixels.cache import DecodedFiles
from plait.data.pixels.frame import BYTES, Frame, Note
from plait.data.preprocessing import Preprocessing, rescaled, white_of
from plait.data.readers.reading import Part
from plait.data.targets import Masks, Targets, targets_of


@dataclass
class Pool:
    """The usable samples of one of a reading's parts. `rows` has their places in the part."""

    part: Part
    rows: Array
    images: Samples
    hashes: Array
    sizes: list[tuple[int, int]]
    targets: Targets = field(init=False)

    @property
    def groups(self) -> list[str]:
        own = self.part.groups
        return [own[n] for n in self.rows] if own else [""] * len(self.rows)

    def name(self, n: int) -> str:
        if isinstance(self.part.images, list):
            return str(self.part.images[self.rows[n]])
        return f"sample {n} of {self.part.origin}"


@dataclass
class Pools:
    """`ignored` names the values of the masks that are no class."""

    by_split: dict[str, Pool]
    classes: tuple[str, ...]
    ignored: tuple[str, ...]
    ignore_index: int | None
    preprocessing: Preprocessing
    skipped: list[str]


def pooled(
    parts: Mapping[str, Part], wishes: Wishes, options: Options, known: Sequence[str] = (),
    *, is_scored: bool = False, white_from: Part | None = None,
) -> Pools:  # fmt: skip
    """The first part decides the frame, the scale and, unless they are `known`, the classes.

    If the parts are only scored, the preprocessing stays the model's.
    """
    first, model = next(iter(parts.values())), wishes.preprocessing
    frame, skipped = frame_for(first, wishes), list[str]()
    masks = {name: Masks(part, frame, options) for name, part in parts.items() if part.has_masks}
    for name, part in parts.items():
        _check_alike(name, part, first, wishes)
    if isinstance(first.images, list):
        pools, found = _from_files(parts, frame, wishes, masks, is_scored, skipped)
    else:
        channels = wishes.channels or first.images.shape[1]
        pools = {name: _from_array(part, frame, channels) for name, part in parts.items()}
        measured: Any = (white_from or first).images
        found = (model.scale if model else scale.Scale())._replace(white=white_of(measured))
    kept = {name: pool.rows for name, pool in pools.items()}
    targets, classes, ignored, index = targets_of(parts, kept, masks, options, known)
    for name, pool in pools.items():
        pool.targets = targets[name]
    if model is None or (found.white is None and model.white and not is_scored):
        model = replace(Preprocessing.measure(next(iter(pools.values())).images), white=found.white)
    preprocessing = replace(
        rescaled(model, found.white, first.origin),
        **{name: getattr(frame, name) for name in ("size", "crop", "interpolation", "alpha")},
        integer_white=found.integer_white,
        float_white=found.float_white,
        may_change=None,
        tiled=model.tiled and first.has_masks and wishes.size is None,
    )
    return Pools(pools, classes, ignored, index, preprocessing, skipped)


def _check_alike(name: str, part: Part, first: Part, wishes: Wishes) -> None:
    if part.has_masks != first.has_masks:
        raise DataError(f"{part.origin}: only one of the train and {name} splits has masks")
    # Unlike files, arrays of two sizes are more likely two data sets than one.
    shapes = [getattr(each.images, "shape", ())[1:] for each in (part, first)]
    if not (wishes.size or wishes.preprocessing) and shapes[0] != shapes[1]:
        cause = f"{name}: the images are {shapes[0]}; expected {shapes[1]}"
        raise refusal(part.origin, cause, ("to resize them", {"size": max(shapes[1][1:])}))


def _from_array(part: Part, frame: Frame, channels: int) -> Pool:
    assert not isinstance(part.images, list)
    pixels: Samples = part.images
    if not (finite := np.isfinite(part.images).all((1, 2, 3))).all():
        raise DataError(f"{part.origin}: sample {finite.argmin()} has a NaN or infinite pixel")
    count, own, height, width = pixels.shape
    if own != channels and {own, channels} != {1, 3}:
        raise DataError(f"{part.origin}: the images have {own} channels, not {channels}")
    hashes = identity.of_images(pixels)
    if (own, height, width) != (channels, *frame.size) or (frame.crop or 1) < 1:
        fitted = lazy.transformed(pixels, functools.partial(frame.refitted, channels=channels))
        images = part.images

        def unframed(n: int) -> Array:
            return Original.of(
                Frame((height, width)).refitted(images[n : n + 1], channels)[0]
            ).whole()

        pixels = replace(
            fitted, hashes=hashes, unframed=unframed, sizes=np.tile((height, width), (count, 1))
        )
    return Pool(part, np.arange(count), pixels, hashes, [(height, width)] * count)


def _from_files(
    parts: Mapping[str, Part],
    frame: Frame,
    wishes: Wishes,
    masks: Mapping[str, Masks],
    is_scored: bool,
    skipped: list[str],
) -> tuple[dict[str, Pool], scale.Scale]:
    pools, channels, found = dict[str, Pool](), wishes.channels, None
    for name, part in parts.items():
        assert isinstance(part.images, list)
        decode = functools.partial(frame.decode, with_hashes=True)
        files = DecodedFiles(part.images, frame, decode, Note)
        channels = channels or _usual_channels(files, frame)
        problems = _problems(part.images, files, channels, masks.get(name))
        if not len(rows := np.flatnonzero([problem is None for problem in problems])):
            cause = f"none of its images can be used; for one, {problems[0]}"
            choices = _band_choices(files, channels) or (masks[name].choices() if masks else [])
            raise refusal(part.origin, cause, *choices)
        skipped += filter(None, problems)
        notes = [files.notes[n] for n in rows]
        found = found or _scale(notes, wishes.preprocessing, is_scored)
        images = _lazily(part.images, files, rows, channels, frame, found)
        sizes = [(note.size[0], note.size[1]) for note in notes]
        pools[name] = Pool(part, rows, images, identity.of_images(images), sizes)
    assert found is not None
    return pools, found


def _scale(notes: Sequence[Note], model: Preprocessing | None, is_scored: bool) -> scale.Scale:
    if model is None or not is_scored:
        return scale.measured(notes, model.scale if model else None)
    are_bytes = all(note.kind == BYTES for note in notes)
    return model.scale._replace(white=255.0) if are_bytes else model.scale


def _usual_channels(files: DecodedFiles[Note], frame: Frame) -> int:
    """The number of channels that most files have. Grey counts as colour if any file has colour."""
    counts = Counter(entry.channels for entry in files.entries if not entry.problem)
    grey, colour = (2, 4) if frame.alpha == "band" else (1, 3)
    if counts[colour]:
        counts[colour] += counts.pop(grey, 0)
    return max(counts, key=counts.__getitem__, default=colour)


def _problems(
    paths: Sequence[Path], files: DecodedFiles[Note], channels: int, masks: Masks | None
) -> list[str | None]:
    found = []
    for n, (path, entry) in enumerate(zip(paths, files.entries, strict=True)):
        problem = entry.problem
        if not problem and not bands.fits(entry.channels, channels):
            problem = f"{path}: it has {entry.channels} bands, not {channels}"
        found.append(problem or (masks.problem(n, files.notes[n].size) if masks else None))
    return found


def _band_choices(files: DecodedFiles[Note], channels: int) -> list[Choice]:
    own = max(entry.channels for entry in files.entries)
    if not own or bands.fits(own, channels):
        return []
    if own < channels:
        return [("to read transparency as a band", {"alpha": "band"})] * (channels in (2, 4))
    dropping: list[Choice] = [("to drop the last band", {"alpha": "drop"})] * (own in (2, 4))
    return [*dropping, ("for all bands, which weights for colours cannot take", {"channels": own})]


def _lazily(
    paths: Sequence[Path],
    files: DecodedFiles[Note],
    rows: Array,
    channels: int,
    frame: Frame,
    on: scale.Scale,
) -> LazyArray:
    shape = channels, *frame.size
    types = {(files.entries[n].dtype, on.factor(files.notes[n].kind)) for n in rows}
    (name, factor), *others = types
    dtype = np.dtype(name if factor == 1 and not others else np.float32)

    def stored(row: int, pixels: Array) -> Array:
        own = on.applied(bands.with_channels(pixels, channels), files.notes[row].kind)
        return own.astype(dtype, copy=False)

    @functools.cache
    def originals(side: int | None) -> Callable[[int], Original]:
        larger = DecodedFiles(
            paths,
            ("original", frame.alpha, frame.keeps_bands, frame.interpolation, side),
            functools.partial(frame.unfitted, side=side),
            Note,
        )
        for entry in (larger.entries[row] for row in rows):
            if entry.problem:
                raise DataError(entry.problem)
        return lambda row: larger.original(row).changed(functools.partial(stored, row))

    def read(some: Array) -> Array:
        batch, wanted = np.empty((len(some), *shape[1:], shape[0]), dtype), some.tolist()
        for place, row, pixels in zip(batch, wanted, files.pixels_of(wanted), strict=True):
            place[...] = on.applied(bands.with_channels(pixels, shape[0]), files.notes[row].kind)
        return batch.transpose(0, 3, 1, 2)

    hashes = np.array([note.hashes if note else (0, 0) for note in files.notes], np.uint64)
    made = LazyArray(read, rows, shape, dtype, hashes)
    sizes = np.array([note.size if note else (0, 0) for note in files.notes])
    # An older run has a frame of its own, which reads files by other rules.
    if type(frame) is not Frame or (frame.crop is None and (sizes[rows] == frame.size).all()):
        return made
    return replace(
        made,
        unframed=lambda row: stored(row, frame.unfitted(paths[row])[0]),
        sizes=sizes,
        originals=originals,
    )
