"""Data sets whose pixels are in a few files: IDX, CIFAR, .npz, and tables of pixels."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import NONE, Choice, Options, refusal
from plait.data.readers import cells, cifar, idx, npz, pixel_rows, tables, words
from plait.data.readers.columns import UnlabelledError
from plait.data.readers.inventory import File, Folder
from plait.data.readers.reading import WHOLE, Part, Reading
from plait.data.readers.survey import Survey

_IDX, _CIFAR = "IDX files", "CIFAR batches"


class Stored(NamedTuple):
    """Files that are read together. `is_named` if their names say that they are a data set."""

    layout: str
    files: list[File]
    is_named: bool

    @property
    def choice(self) -> Choice:
        first = self.files[0]
        own = " ".join(words.without_splits(first.name)) if len(self.files) > 1 else f"./{first}"
        pattern = {_IDX: "*idx*", _CIFAR: "*.bin"}.get(self.layout, own)
        return f"for {listed(self.files, 2)}", {"labels": pattern}


def read_file(path: Path, options: Options) -> Reading | None:
    """None for a table that does not hold pixels."""
    file = File(Folder(path.parent), path.name)
    if cifar.is_batch(path.name):
        return Reading(_CIFAR, cifar.read([path], options))
    if file.suffix not in (".npz", *cells.SUFFIXES):
        cause = "this is a file, but not a table or .npz; give the data set's folder"
        raise refusal(path, cause)
    reading = _without_parts([file], options)
    if file.suffix == ".npz":
        reading.parts = npz.read(file.path, options, reading)
        return reading
    sample, rest = tables.start_of(file, options.encoding)
    if not pixel_rows.are_pixels(sample):
        return None
    reading.parts = pixel_rows.read(file.path, sample, rest, options)
    return reading


def candidates(survey: Survey) -> list[Stored]:
    """The sets of files that could be the data set. IDX and CIFAR files win over other arrays."""
    options, files = survey.options, survey.arrays
    if survey.asked_tables:
        files = [file for file in files if file in survey.asked_tables]
    elif options.labels:
        return []
    if own := [file for file in files if idx.role_of(file.name)]:
        return [Stored(_IDX, own, True)]
    batches = [file for file in files if cifar.is_batch(file.name)]
    if batches and (not survey.inventory.images or any(f.suffix == ".bin" for f in batches)):
        by_folder = [[f for f in batches if f.folder is x] for x in {f.folder: 0 for f in batches}]
        by_folder = [own for own in by_folder if own[-1].suffix or own[0].suffix] or by_folder
        return [Stored(_CIFAR, own, True) for own in by_folder]
    files = [file for file in files if file not in batches]
    named = [file for file in files if _split_of(file)]
    families = defaultdict[object, list[File]](list)
    for file in named:
        families[words.without_splits(str(file))].append(file)
    groups = list(families.values())
    if len({_split_of(file) for file in named}) == len(named):
        groups = [named] if named else []
    rest = [file for file in files if survey.claims_labels(file)] or files
    return [Stored(_layout(own), own, bool(named)) for own in groups or [[file] for file in rest]]


def read(survey: Survey, sources: Sequence[Stored]) -> Reading:
    if len(sources) > 1:
        cause = f"any of {listed(own.files[0] for own in sources)} could be the data set"
        raise refusal(survey.root.path, cause, *(own.choice for own in sources))
    layout, files, _ = sources[0]
    if layout == _IDX:
        return Reading(layout, idx.read_all(survey.root, files))
    if layout == _CIFAR:
        return Reading(layout, cifar.read([file.path for file in files], survey.options))
    return _from_files(files, survey.options)


def _layout(files: Sequence[File]) -> str:
    return f"the {'arrays' if files[0].suffix == '.npz' else 'rows of pixels'} in {listed(files)}"


def _split_of(file: File) -> str | None:
    return words.split_in(file.stem) or words.split_in(file.folder.name)


def _without_parts(files: Sequence[File], options: Options) -> Reading:
    groups = None if options.group_column == NONE else options.group_column
    return Reading(_layout(files), {}, grouped_by=groups)


def _from_files(files: Sequence[File], options: Options) -> Reading:
    reading = _without_parts(files, options)
    for file in files:
        try:
            if file.suffix == ".npz":
                own = npz.read(file.path, options, reading)
            else:
                own = pixel_rows.read(file.path, *tables.start_of(file, options.encoding), options)
        except UnlabelledError as error:
            if _split_of(file) != words.TEST or len(files) == 1:
                raise
            reading.leave([file], str(error).removeprefix(f"{file.path}: "))
            continue
        for name, part in own.items():
            split = (_split_of(file) or WHOLE) if name == WHOLE else name
            if split in reading.parts:
                cause = f"it and {reading.parts[split].origin.name} could each be the {split} split"
                raise refusal(file.path, cause, ("to leave it out", {"exclude": f"./{file}"}))
            reading.parts[split] = part
    return reading


def without_ignored(part: Part, ignored: Sequence[str]) -> Part | None:
    """The part without the samples of the `ignored` classes. None if no sample is left."""
    if part.has_masks or part.task or isinstance(part.images, list):
        return part
    assert not isinstance(part.labels, list)
    names = np.array(part.names or range(part.labels.max() + 1), str)
    if (kept := ~np.isin(names, ignored)[part.labels]).all():
        return part
    some = part.taken(kept)
    named = Part.named(part.origin, some.images, names[np.asarray(some.labels)].tolist())
    some.labels, some.names = named.labels, named.names
    return some if kept.any() else None


def joined(parts: Sequence[Part]) -> Part:
    """Arrays of several splits, as one."""
    first = parts[0]
    if len({np.asarray(part.images).shape[1:] for part in parts}) > 1:
        raise DataError(f"{first.origin}: the images of its splits differ in size")
    images = np.concatenate([np.asarray(part.images) for part in parts])
    if all(part.names == first.names for part in parts):
        labels = np.concatenate([np.asarray(part.labels) for part in parts])
        whole = Part(first.origin, images, labels, first.names, task=first.task)
    elif first.task:
        raise DataError(f"{first.origin}: its splits have different tags or values")
    else:
        names = [x.names[n] if x.names else str(n) for x in parts for n in np.asarray(x.labels)]
        whole = Part.named(first.origin, images, names)
    whole.groups = [group for x in parts for group in x.groups or [""] * len(x.images)]
    return whole
