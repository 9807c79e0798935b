"""Reading the data as a run had it, and finding the run that `--resume` means."""

import os
from contextlib import suppress
from pathlib import Path

from plait.cli import choices
from plait.cli.choices import Choices
from plait.cli.reading import Flags
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import numbered
from plait.core.notices import listed, muted
from plait.data import Dataset, identity, loading
from plait.data.framing import Wishes
from plait.data.options import NONE, Options
from plait.data.source import recalled
from plait.train.storage.checkpoint import BEST, LAST, Checkpoint, first_whole
from plait.train.storage.history import avoiding
from plait.train.storage.migration import FirstPreprocessing
from plait.train.storage.run_folder import LOG
from plait.train.storage.settings import was_trained_on


def data_to_resume(path: Path, folder: Path, saved: Checkpoint, flags: Flags) -> Dataset:
    how = saved.preprocessing
    crop = (how.crop or 1.0) if flags.crop is True else flags.crop or None
    if flags.alpha not in (None, how.alpha) or (flags.crop is not None and crop != how.crop):
        raise DataError(f"{folder}: cannot resume with another --alpha or --crop than it had")
    if isinstance(how, FirstPreprocessing):
        if flags.options.given().keys() & {"ignore", "mask_values", "group_column"}:
            raise DataError(f"{folder}: cannot resume with other labels or groups than it had")
        if found := how.own_data(path, flags.options, None):
            return found
        raise DataError(
            f"{folder}: cannot resume: {path} does not give the training images that the run had; "
            f"to go on from its weights, pass --weights {folder} and another --out"
        )
    kept = recalled(saved.settings.get("reading", {}), path, flags.options)
    options = Options.checked("train", kept | flags.options.given())
    wishes = Wishes.checked("train", None, flags.channels, how, how.crop or False, None)
    if flags.patch not in (None, how.size if how.tiled else NONE):
        raise DataError(f"{folder}: cannot resume with another --patch than it had")
    return loading.loaded(path, options, wishes)


def run_to_resume(stem: Path, path: Path, given: Choices, flags: Flags) -> Path:
    """The run beside `stem` that was trained on this data; or if none is near, a free folder."""
    fitting, near = dict[Path, int](), list[Path]()
    hashes: Array | None = None
    with muted():
        for folder in _runs(stem) if os.path.lexists(path) else ():
            is_near = _is_namesake(folder, stem)
            with suppress(DataError, InvalidArgument):
                saved = first_whole(folder, (LAST, BEST))
                assert saved is not None
                # Each run reads the data in its own way, which takes time.
                if hashes is None or _may_know(saved, hashes):
                    data = data_to_resume(path, folder, saved, flags)
                    hashes = data.train.hashes
                    is_near |= saved.record is None or _may_know(saved, hashes)
                    if saved.record is not None:
                        data = avoiding(data, [saved.history])[0]
                    if was_trained_on(saved.settings, data):
                        fitting[folder] = _aptness(folder, saved, given)
            near += [folder] * is_near
    if len(found := [x for x in fitting if fitting[x] == max(fitting.values())]) == 1:
        return found[0]
    if found:
        raise DataError(
            f"{path}: these runs were trained on it: {listed(found, 20)}; pick one by --out"
        )
    if near:
        raise DataError(
            f"{path}: no run in {stem.parent} has just these training images. The "
            f"candidates are {listed(near, 20)}; pick one by --out, or leave out --resume"
        )
    return numbered(stem, _is_unbegun)


def _runs(stem: Path) -> list[Path]:
    """The runs beside `stem`. Those named after the data come first, as the likeliest to fit."""
    found = sorted(filter(_has_saved, stem.parent.glob("*")))
    return sorted(found, key=lambda folder: not _is_namesake(folder, stem))


def _has_saved(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (LAST, BEST))


def _is_unbegun(folder: Path) -> bool:
    """Whether a run was killed there before it saved."""
    return os.path.lexists(folder / LOG) and not _has_saved(folder)


def _is_namesake(folder: Path, stem: Path) -> bool:
    name, _, number = folder.name.rpartition("-")
    return folder.name == stem.name or (name == stem.name and number.isdigit())


def _may_know(saved: Checkpoint, hashes: Array) -> bool:
    """Whether the run has trained on most of these images, or has no record to tell by."""
    return saved.record is None or bool(identity.recorded(saved.record, hashes).mean() > 0.5)


def _aptness(folder: Path, saved: Checkpoint, given: Choices) -> int:
    """2 if it is unfinished, 1 if it is finished, and 0 if it cannot go on with these options."""
    try:
        chosen = choices.resumed(folder, saved, given)
    except DataError:
        return 0
    has_stalled = chosen.patience and saved.epoch - saved.position.best_epoch >= chosen.patience
    return 2 if saved.epoch < chosen.epochs and not has_stalled else 1
