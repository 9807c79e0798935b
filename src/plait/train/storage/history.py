"""The images that a model's weights have been trained on, which must never be scored.

A model gets its history from a checkpoint or from `fit`. The history follows the weights, so
loading a state dict replaces it. A state dict has a history only if it came from a checkpoint.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.notices import notify
from plait.data import Dataset, identity
from plait.data.dataset import record_of, without
from plait.data.options import Options
from plait.nn import Module
from plait.nn.parts import HISTORY, walk
from plait.train.storage.migration import FirstPreprocessing


class History:
    """`record` has the sorted hashes of the images and groups, which were read with `options`.

    A checkpoint of format 1 has neither. Its preprocessing, `first`, may find the images again.
    """

    def __init__(
        self,
        record: Array | None,
        options: Mapping[str, Any],
        first: FirstPreprocessing | None = None,
    ) -> None:
        self.record, self.options, self._first = record, options, first

    def __deepcopy__(self, _: object) -> History:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return History, (self.record, self.options)  # A preprocessing has plans, which stay here.

    def of_data(self, path: Path, given: Options) -> History:
        """This history, with a missing record rebuilt from the data set at `path` if possible."""
        if self.record is not None:
            return self
        found = self._first.own_data(path, given, None) if self._first else None
        if found and found.loaded_from:
            return History(record_of(found), found.loaded_from.remembered())
        notify(
            "this run is from an earlier release, and has no record of its images. This is not its "
            "data set as it was, so any of them that are here cannot be left out of the score"
        )
        return History(identity.NOTHING, {})


class StateDict(dict[str, Array]):
    """A state dict with the history of its weights."""

    def __init__(self, arrays: Mapping[str, Array], history: History | None = None) -> None:
        super().__init__(arrays)
        setattr(self, HISTORY, history)


def history_of(owner: object) -> History | None:
    """For a model or a state dict."""
    found: History | None = getattr(owner, HISTORY, None)
    return found


def histories_in(model: Module) -> list[History]:
    """The histories of the model and of its parts."""
    modules = (part for _, part in [("", model), *walk(model)] if isinstance(part, Module))
    return list(filter(None, map(history_of, modules)))


def avoiding(data: Dataset, histories: list[History]) -> tuple[Dataset, Array]:
    """Takes these histories' images out of the scored splits. Also returns their joint record."""
    source, record = data.loaded_from, identity.NOTHING
    for history in histories:
        own = history.of_data(source.path, source.options) if source else history
        record = record if own.record is None else np.union1d(record, own.record)
    if not len(record):
        return data, record
    again = without(data, record)
    for name in "validation", "test":
        before, after = (len(getattr(own, name) or ()) for own in (data, again))
        if after < before:
            notify(
                f"the {name} split has {after:,} images in place of {before:,}: the weights have "
                "trained on the others, or on their copies or groups"
            )
    return again, record
