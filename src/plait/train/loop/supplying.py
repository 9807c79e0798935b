"""The supply of batches for what `fit` was given as its data."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.core.notices import notify
from plait.data import Dataset, Preprocessing, Split, identity
from plait.data.dataset import record_of
from plait.data.feeding.pipelines import Pipeline
from plait.data.feeding.splits import DatasetSupply
from plait.data.feeding.supply import Feeding, Supply
from plait.models.registry import describe, description_of
from plait.nn import Module
from plait.train.loop.options import FitOptions
from plait.train.step.losses import is_cross_entropy
from plait.train.step.network import Network
from plait.train.storage import migration
from plait.train.storage.checkpoint import Checkpoint
from plait.train.storage.history import avoiding, histories_in
from plait.train.storage.migration import FirstPreprocessing


class GivenData(NamedTuple):
    """The options of `fit` that say what its data is."""

    data: Any
    validation: Any
    classes: Any
    preprocessing: Any

    def checked(self) -> "GivenData":
        data, validation, classes, how = self
        if isinstance(data, Split):
            return GivenData(
                Dataset(data, validation=validation, classes=classes, preprocessing=how),
                None,
                None,
                None,
            )
        for name, own in zip(self._fields[1:], self[1:], strict=True):
            if own is not None and isinstance(data, Dataset):
                raise InvalidArgument(
                    f"fit: a plait.data.Dataset has its own {name}; give it there"
                )
        if isinstance(validation, Dataset | Split):
            raise InvalidArgument("fit: validation must be indexable, or an iterable, as data is")
        if isinstance(classes, str) or not isinstance(classes, Iterable | None):
            raise InvalidArgument(f"fit: classes is {classes!r}; it must be a list of names")
        if classes is not None and len(set(classes := tuple(map(str, classes)))) < len(classes):
            raise InvalidArgument(f"fit: a name occurs twice among the classes {classes}")
        if not isinstance(how, Preprocessing | None) or (how and how.tiled):
            raise InvalidArgument(f"fit: preprocessing is {how!r}; expected one that is not tiled")
        return GivenData(data, validation, classes, how)


def supplied(
    net: Network, given: GivenData, options: FitOptions, saved: Checkpoint | None
) -> tuple[Any, Supply, Array]:
    """The data as observers see it, its supply, and the hashes of all that the weights train on."""
    world = net.train_state.world
    feeding = Feeding(
        options.batch_size, options.augmentation, options.seed, options.workers, world
    )
    if isinstance(given.data, Dataset):
        data, record = _with_history(net.model, given.data, saved)
        return data, DatasetSupply(data, feeding), record
    how, record = given.preprocessing, identity.NOTHING
    if saved and not how and not saved.takes_ready_inputs:
        how = saved.preprocessing
    for history in [saved.history] if saved else histories_in(net.model):
        record = record if history.record is None else np.union1d(record, history.record)
    epochs = saved.epoch + 1 if saved else 1, options.epochs
    wants_classes = is_cross_entropy(net.train_state.losses.each[0])
    return given.data, Pipeline(*given[:3], how, feeding, epochs, wants_classes), record


def _with_history(model: Module, data: Dataset, saved: Checkpoint | None) -> tuple[Dataset, Array]:
    """Takes images that the weights have trained on out of the validation and test splits.

    Also returns the hashes of those images and of this run's training images.
    """
    if saved and isinstance(saved.preprocessing, FirstPreprocessing):
        if migration.resume_with(data, model, saved.preprocessing, saved.state):
            describe(model, description_of(model) and saved.description)
            notify("this run is from an earlier release, so its data is read as it was then")
        earlier = identity.NOTHING if saved.record is None else saved.record
    else:
        data, earlier = avoiding(data, [saved.history] if saved else histories_in(model))
    return data, np.union1d(earlier, record_of(data))
