"""The images that a model's weights have been trained on, which must never be scored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plait.core.arrays import Array
from plait.core.notices import notify
from plait.data import Preprocessing, identity
from plait.data.options import Options
from plait.nn import Module
from plait.nn.parts import walk
from plait.train import migration

_ATTRIBUTE = "_plait_history"


class History:
    """That of one checkpoint. `record` has the images' hashes, sorted, unless it is of format 1."""

    def __init__(
        self,
        record: Array | None,
        classes: Sequence[str],
        preprocessing: Preprocessing,
        settings: Mapping[str, Any],
    ) -> None:
        self.record, self._about = record, (classes, preprocessing, settings)

    def of_data(
        self, path: Path, options: Options, share: float | None = None
    ) -> tuple[Array, Mapping[str, Any]]:
        """The record to score the data set at `path` by, and the options that the run read with."""
        if self.record is not None:
            return self.record, self._about[2].get("reading", {})
        if (found := migration.found_again(path, *self._about, options, share)) and found._source:
            return identity.record_of(found.train.images), found._source.remembered()
        notify(
            "this run is from an earlier release, and has no record of its images. This is not its "
            "data set, so any of them that are here too cannot be left out of the score"
        )
        return identity.NOTHING, {}

    def attach(self, model: Module) -> Module:
        setattr(model, _ATTRIBUTE, self)
        return model


def history_of(model: Module) -> History | None:
    """None unless the model, or a part of it, came from a checkpoint."""
    modules = (part for _, part in [("", model), *walk(model)] if isinstance(part, Module))
    return next((found for part in modules if (found := vars(part).get(_ATTRIBUTE))), None)
