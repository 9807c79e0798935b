"""The labels of a reading's parts, as indices into one list of classes."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.identity import marks_of
from plait.data.lazy import LazyArray, Samples
from plait.data.options import MULTILABEL, NONE, SEGMENTATION, Choice, Options, refusal
from plait.data.originals import Original
from plait.data.pixels import legend, looks, masks, run_lengths
from plait.data.pixels.cache import DecodedFiles
from plait.data.pixels.frame import Frame, Note
from plait.data.pixels.legend import IGNORED, Legend
from plait.data.pixels.masks import MAX_CLASSES, MaskNote
from plait.data.pixels.run_lengths import Runs
from plait.data.readers.reading import Part
from plait.data.readers.words import in_order


class Targets(NamedTuple):
    """Equal labels or masks have equal `marks`. For masks, `present` has the labels in each."""

    labels: Samples
    marks: Array
    present: list[Array] | None = None


class Labelled(NamedTuple):
    """`ignored` names the values of the masks that have the label `ignore_index`."""

    by_split: dict[str, Targets]
    classes: tuple[str, ...]
    ignored: tuple[str, ...] = ()
    ignore_index: int | None = None


class Masks:
    """The masks of one part, which come as files, as an array or as run lengths."""

    def __init__(self, part: Part, frame: Frame, options: Options) -> None:
        self.part, self._frame = part, frame
        self._takes_squares = options.task == SEGMENTATION
        self._sizes: dict[int, tuple[int, int]] = {}
        self.runs: list[Runs] = []
        self.notes: list[MaskNote] = []
        stored: Any = part.labels
        if not isinstance(stored, list):
            self.notes = [masks.surveyed(mask.astype(np.int32)) for mask in stored]
        elif isinstance(stored[0], Path):
            decode = functools.partial(masks.decode, frame=frame)
            self._files = DecodedFiles(stored, frame, decode, MaskNote)
            self.notes = self._files.notes
        else:
            self.runs = stored

    def problem(self, row: int, size: tuple[int, int]) -> str | None:
        """Why the mask of an image file of this size cannot be used."""
        height, width = self._sizes[row] = size[0], size[1]
        if self.runs:
            is_fit = self.runs[row].end <= height * width
            return None if is_fit else f"{self.part.images[row]}: its mask runs past its last pixel"
        if problem := self._files.entries[row].problem:
            return problem
        own = self.notes[row].size
        if looks.is_alike(size, own) or (self._takes_squares and own[0] == own[1]):
            return None
        return f"{self.part.labels[row]}: it is {own[1]}x{own[0]}, and its image {width}x{height}"

    def choices(self) -> list[Choice]:
        """The options to suggest when none of the masks can be used."""
        are_squares = any(note and note.size[0] == note.size[1] for note in self.notes)
        choice: Choice = "if the masks were stretched to squares", {"task": SEGMENTATION}
        return [choice] * (are_squares and not self._takes_squares)

    def by_legend(self, rows: Array, meaning: Legend, table: Array) -> Targets:
        stored: Any = self.part.labels

        def read(some: list[int]) -> list[Array]:
            if isinstance(stored, list):
                codes = [pixels[..., 0] for pixels in self._files.pixels_of(some)]
            else:
                codes = [self._frame.fitted_exactly(stored[n]) for n in some]
            notes = [self.notes[n] for n in some]
            return [table[labels] for labels in map(meaning.labels, codes, notes)]

        def unframed(n: int) -> Array | None:
            if tuple(self.notes[n].size) == self._frame.size:
                return None
            codes = masks.whole(stored[n]) if isinstance(stored, list) else stored[n]
            codes = codes if codes.dtype == np.uint8 else codes.astype(np.int32)
            labels: Array = table.astype(np.int32)[meaning.labels(codes, self.notes[n])]
            return labels

        @functools.cache
        def originals(side: int | None) -> Callable[[int], Original]:
            decode = functools.partial(masks.unfitted, side=side)
            files = DecodedFiles(stored, ("original mask", side), decode, Note)

            def labels(n: int, codes: Array) -> Array:
                found: Array = table.astype(np.int32)[meaning.labels(codes[..., 0], self.notes[n])]
                return found

            return lambda n: files.original(n).changed(functools.partial(labels, n))

        present = [table[meaning.present_in(self.notes[n])] for n in rows]
        marks = np.array([self.notes[n].checksum for n in rows])
        made = self._lazily(read, unframed, rows, marks)
        is_resized = made.unframed and any(
            tuple(self.notes[n].size) != self._frame.size for n in rows
        )
        if isinstance(stored, list) and is_resized:
            made = replace(made, originals=originals)
        return Targets(made, marks, present)

    def by_runs(self, rows: Array, labels: Mapping[str, int]) -> Targets:
        def unframed(n: int) -> Array:
            return run_lengths.drawn(self.runs[n], self._sizes[n], labels)

        def read(some: list[int]) -> list[Array]:
            return [self._frame.fitted_exactly(unframed(n)) for n in some]

        own = [self.runs[n] for n in rows]
        marks = np.array([zlib.crc32(b"".join(x.tobytes() for _, x in r.pieces)) for r in own])
        present = [np.array([labels[name] for name in runs.names]) for runs in own]
        return Targets(self._lazily(read, unframed, rows, marks), marks, present)

    def _lazily(
        self,
        read: Callable[[list[int]], list[Array]],
        unframed: Callable[[int], Array | None],
        rows: Array,
        marks: Array,
    ) -> LazyArray:
        def stacked(some: Array) -> Array:
            return np.array(read(some.tolist()), np.int64).reshape(len(some), *self._frame.size)

        # Only runs in checkpoint format 1 crop their masks.
        own = unframed if self._frame.crop is None else None
        hashes = np.zeros((rows.max() + 1, 1), np.uint64)
        hashes[rows, 0] = marks
        return LazyArray(stacked, rows, self._frame.size, np.dtype(np.int64), hashes, own)


def targets_of(
    parts: Mapping[str, Part],
    kept: Mapping[str, Array],
    own_masks: Mapping[str, Masks],
    options: Options,
    known: Sequence[str],
) -> Labelled:
    """The labels of the `kept` rows of each part. `known` has a trained model's classes, if any."""
    first = next(iter(parts))
    if parts[first].task:
        return _from_rows(parts, kept, known)
    if not own_masks:
        classes = tuple(known) or _names(parts[first])
        found = {}
        for name, part in parts.items():
            labels = np.asarray(part.labels)[kept[name]]
            table = _table(part, name, _names(part), np.unique(labels), classes, bool(known))
            labels = table[labels]
            found[name] = Targets(labels, labels)
        return Labelled(found, classes)
    if own_masks[first].runs:
        return _from_runs(kept, own_masks, options, known)
    notes = {name: [own_masks[name].notes[n] for n in kept[name]] for name in parts}
    every, origin = [note for own in notes.values() for note in own], parts[first].origin
    meaning = legend.decided(origin, every, options, known)
    used = {name: _present(meaning, own) for name, own in notes.items()}
    names = _given_names(parts[first], meaning)
    classes = tuple(known) or parts[first].names or tuple(names[n] for n in used[first])
    index, found = max(IGNORED, len(classes)), {}
    for name, part in parts.items():
        table = np.full(IGNORED + 1, index)
        table[: len(names)] = _table(part, name, names, used[name], classes, bool(known))
        table[table < 0] = index
        found[name] = own_masks[name].by_legend(kept[name], meaning, table)
    ignored = tuple(map(masks.name_of, meaning.ignored))
    return Labelled(found, classes, ignored, index if meaning.leaves_some_out else None)


def _from_rows(
    parts: Mapping[str, Part], kept: Mapping[str, Array], known: Sequence[str]
) -> Labelled:
    """Tags or values, with their columns matched by name."""
    first, found = next(iter(parts.values())), {}
    if not (classes := tuple(known) or _names(first)):
        raise DataError(f"{first.origin}: none of its training images has a tag")
    for name, part in parts.items():
        own, names = np.asarray(part.labels)[kept[name]], _names(part)
        is_tags = part.task == MULTILABEL
        if not is_tags and len(names) != len(classes):
            cause = f"it has the values {listed(names)}; expected {listed(classes)}"
            raise refusal(part.origin, cause, ("to pick the columns", {"label_column": classes}))
        used = np.flatnonzero(own.any(0)) if is_tags else np.arange(len(names))
        if not is_tags and len(classes) == 1:
            names = classes
        labels = np.zeros((len(own), len(classes)), own.dtype)
        labels[:, _table(part, name, names, used, classes, bool(known))[used]] = own[:, used]
        found[name] = Targets(labels, marks_of(labels))
    return Labelled(found, classes)


def _present(meaning: Legend, notes: Sequence[MaskNote]) -> Array:
    labels = np.unique(np.concatenate([meaning.present_in(note) for note in notes]))
    return np.setdiff1d(labels, [IGNORED])


def _names(part: Part) -> tuple[str, ...]:
    if part.task:
        return part.names or tuple(map(str, range(np.asarray(part.labels).shape[1])))
    return part.names or tuple(map(str, range(int(np.asarray(part.labels).max()) + 1)))


def _given_names(part: Part, meaning: Legend) -> tuple[str, ...]:
    if not part.names:
        return meaning.names
    if wrong := [code for code in meaning.codes if not 0 <= code < len(part.names)]:
        cause = f"a mask has the label {wrong[0]}, but {len(part.names)} classes are named"
        raise refusal(part.origin, cause, ("to leave out such pixels", {"ignore": wrong}))
    return tuple(part.names[code] for code in meaning.codes)


def _table(
    part: Part,
    split: str,
    names: Sequence[str],
    used: Array,
    classes: Sequence[str],
    is_model: bool,
) -> Array:
    """Each name's index among the classes, ignoring case. In arrays, "0" may mean the first."""
    index = {name: n for n, name in enumerate(classes)}
    is_numbered = not isinstance(part.images, list) and all(map(str.isdigit, names))
    if is_numbered and not any(map(str.isdigit, classes)):
        index = {str(n): n for n in range(len(classes))}
    if len(loose := {name.casefold(): n for name, n in index.items()}) == len(index):
        index = {name: loose[name.casefold()] for name in names if name.casefold() in loose}
    table = np.array([index.get(name, -1) for name in names], np.int64)
    if unknown := [names[n] for n in used if table[n] < 0]:
        role, other = ("it", "the model") if is_model else (f"the {split} split", "the train split")
        cause = (
            f"{role} has the class {listed(map(repr, unknown))}, which {other} lacks; its classes "
            f"are {listed(classes)}"
        )
        choices: list[Choice] = [("to leave that out", {"ignore": unknown})] * (len(unknown) < 9)
        choices += [("to join the splits", {"splits": NONE})] * (not is_model)
        raise refusal(part.origin, cause, *choices)
    return table


def _from_runs(
    kept: Mapping[str, Array],
    own_masks: Mapping[str, Masks],
    options: Options,
    known: Sequence[str],
) -> Labelled:
    used = {s: in_order(x for n in kept[s] for x in own_masks[s].runs[n].names) for s in kept}
    ignored = tuple(x for x in options.ignore or () if any(x in own for own in used.values()))
    used = {split: tuple(x for x in own if x not in ignored) for split, own in used.items()}
    first = next(iter(used))
    classes, found = tuple(known) or used[first], {}
    if len(classes) > MAX_CLASSES:
        origin = own_masks[first].part.origin
        raise DataError(f"{origin}: its masks have over {MAX_CLASSES} classes, the limit")
    for split, names in used.items():
        own = own_masks[split]
        table = _table(own.part, split, names, np.arange(len(names)), classes, bool(known))
        labels = dict(zip(names, table.tolist(), strict=True)) | dict.fromkeys(ignored, IGNORED)
        found[split] = own.by_runs(kept[split], labels)
    return Labelled(found, classes, ignored, IGNORED if ignored else None)
