"""Reading a data set for a trained model to be scored on."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.notices import notify
from plait.data import identity, loading, report
from plait.data.division import divided
from plait.data.framing import Wishes
from plait.data.options import (
    MULTILABEL,
    NONE,
    REGRESSION,
    SEGMENTATION,
    TARGETS,
    Options,
    UnmatchedError,
    refusal,
    spelled,
)
from plait.data.readers.reading import WHOLE, Reading
from plait.data.readers.words import TEST, TRAIN, VALIDATION
from plait.data.samples import Pools, pooled
from plait.data.source import Origin, recalled, split_of
from plait.data.split import Split

# These options say what the labels mean, so they hold for data in any layout.
_MEANINGS = "ignore", "mask_values", "group_column"


class Model(NamedTuple):
    """`record` has the hashes to leave out. With None, every image is scored."""

    task: str
    classes: Sequence[str]
    wishes: Wishes
    record: Array | None
    splits: Sequence[str] = TEST, VALIDATION, TRAIN, WHOLE  # The first with some images is taken.


class Scored(NamedTuple):
    """`split` is None if nothing is left. `left_out` counts the images that may not be scored."""

    name: str
    split: Split | None
    source: Origin
    left_out: int

    @property
    def pools(self) -> Pools:
        return self.source.pools


def load(path: Path, model: Model, given: Options, remembered: Mapping[str, Any]) -> Scored:
    """The test split, else the validation split, else what there is.

    The options that a run has `remembered` apply too, except those that this data does not suit.
    """
    errors = []
    for kept in _fewer(recalled(remembered, path, given)):
        try:
            found, kept = _with_those_that_match(path, model, given, kept, remembered)
        except DataError as error:
            errors.append(error)
            continue
        if kept:
            notify(f"{path}: read as the run's data was, with {spelled(kept)}")
        for line in report.notices(found.source):
            notify(line)
        return found
    raise errors[0]


def other_part(found: Scored, model: Model, name: str) -> Scored:
    """Another split of the same files."""
    source = found.source
    return _scored(source.path, model, source.options, source.reading, name)


def _fewer(kept: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield kept
    if "encoding" in kept:
        yield {name: value for name, value in kept.items() if name != "encoding"}
    if kept.keys() - {*_MEANINGS, "encoding"}:
        yield {name: value for name, value in kept.items() if name in _MEANINGS}


def _with_those_that_match(
    path: Path, model: Model, given: Options, kept: dict[str, Any], remembered: Mapping[str, Any]
) -> tuple[Scored, dict[str, Any]]:
    own, kept = given.given(), dict(kept)
    if given.ignore and NONE not in given.ignore:  # The model has no class for what it ignored.
        own["ignore"] = [*given.ignore, *remembered.get("ignore", ())]
    if model.task in (MULTILABEL, REGRESSION):
        own.setdefault("task", model.task)
        kept.pop("task", None)
    while True:
        options = Options.checked("evaluate", kept | own)
        try:
            reading = loading.read(path, options, model.classes)
        except UnmatchedError as error:
            if kept.pop(error.name, None) is None:
                raise
        else:
            return _first_with_some(path, model, options, reading), kept


def _first_with_some(path: Path, model: Model, options: Options, reading: Reading) -> Scored:
    if reading.task != model.task:
        cause = f"it has {TARGETS[reading.task]}, unlike the run's data"
        if model.task == SEGMENTATION:
            cause = "it has no masks, unlike the run's data"
        raise refusal(path, cause, ("if it can be read as that was", {"task": model.task}))
    if not reading.parts.keys() & set(model.splits):
        raise DataError(f"{path}: it has no {model.splits[0]} split")
    left_out = 0
    for name in (name for name in model.splits if name in reading.parts):
        found = _scored(path, model, options, reading, name)
        left_out += found.left_out
        if found.split:
            break
    return found._replace(left_out=left_out)


def _scored(path: Path, model: Model, options: Options, reading: Reading, name: str) -> Scored:
    parts, train, record = {TEST: reading.parts[name]}, reading.parts.get(TRAIN), model.record
    if name == TEST and VALIDATION in reading.parts and record is not None:
        parts[VALIDATION] = reading.parts[VALIDATION]
    # As in training, the training images decide the scale of all the splits.
    pools = pooled(parts, model.wishes, options, model.classes, is_scored=True, white_from=train)
    pool, groups = pools.by_split[TEST], train.groups if train and name != TRAIN else None
    avoided = identity.record_of(identity.NOTHING if record is None else record, groups or ())
    division = divided(pools.by_split, 0, avoided)
    chosen = np.full(len(pool.rows), record is None)
    if TEST in division.members:
        chosen |= division.members[TEST][1]
    source = Origin(path, options, 0, reading, pools, division)
    split = split_of(pool, chosen) if chosen.any() else None
    return Scored(name, split, source, int((~chosen).sum()))
