"""A trained model with all that turns images into answers."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plait import nn, ops
from plait.backends.cpu import settings
from plait.core import options, showing
from plait.core.arrays import Array
from plait.core.dtypes import UINT8, UINT16
from plait.core.errors import DataError, InvalidArgument, NonFiniteError
from plait.core.notices import listed
from plait.data import Preprocessing
from plait.data.changes import Changes
from plait.data.feeding.splits import scoring_batch
from plait.data.options import MULTILABEL
from plait.data.tiles import Tiler
from plait.data.workers import ahead
from plait.graph import trace, tree
from plait.graph.nodes import Value
from plait.models.registry import description_of, takes_any_size
from plait.runtime.inputs import to_array
from plait.train.step.logits import Logits
from plait.train.step.network import Network
from plait.train.tasks.base import Task
from plait.train.tasks.prediction import Prediction
from plait.train.tasks.segmentation import Segmentation, narrow
from plait.train.use.sources import Given

_SHOWN = 50
_DEVIATIONS = 8  # Standardised pixels stay within this.


class Predictions(list[Prediction]):
    """A list with a prediction for each image."""

    def __repr__(self) -> str:
        more = [f"and {len(self) - _SHOWN:,} more"] * (len(self) > _SHOWN)
        return "\n".join([*map(repr, self[:_SHOWN]), *more]) or "no predictions"

    def _repr_html_(self) -> str:
        if self and self[0].mask is not None and len(self) <= _SHOWN:
            return "".join(own._repr_html_() for own in self)
        return showing.html(repr(self))


def tiler_for(how: Preprocessing | None, model: nn.Module) -> Tiler | None:
    if not (how and how.tiled and how.size):
        return None
    about = description_of(model)
    return Tiler(how.size, bool(about and takes_any_size(about.name)))


class GivingLogits(nn.Module):
    """A model that ends in a softmax or a sigmoid must not get a second one."""

    def __init__(self, model: nn.Module, loss: str | None) -> None:
        self.model, self.loss = model, loss

    def forward(self, x: Any) -> Any:
        y = self.model(x)
        try:
            return (
                Logits(trace.current().nodes).of(y, self.loss)
                if self.loss and isinstance(y, Value)
                else y
            )
        except InvalidArgument:  # It was trained with a loss of the user's own.
            return y


def network_for(model: nn.Module, task: Task, device: str, precision: Any = None) -> Network:
    return Network(GivingLogits(model, task.logits_for), device=device, precision=precision)


@dataclass(frozen=True)
class Predictor:
    """`shape` is that of one input. If it `takes_ready_inputs`, they can only be arrays.

    If the network `is_unscaled`, the task's scale and shift are still to be applied.
    """

    net: Network
    task: Task
    preprocessing: Preprocessing
    shape: tuple[int, ...]
    tiler: Tiler | None = None
    takes_ready_inputs: bool = False
    is_unscaled: bool = False

    def outputs(self, x: Array) -> Any:
        """For prepared inputs. They are logits, if the task has those, and include the shift."""
        made = tree.mapped(lambda y: to_array(y, "predict"), self.net.predict(x))
        return self.task.shifted(made) if self.is_unscaled else made

    def with_thresholds(self, who: str, given: Any) -> "Predictor":
        return replace(self, task=with_thresholds(who, given, self.task))

    def check_takes_files(self, who: str) -> None:
        if self.takes_ready_inputs:
            raise DataError(
                f"{who}: the run got its inputs ready from your own pipeline, so Plait cannot "
                "prepare an image as that did; pass arrays that you have prepared in the same way, "
                "or train with fit(..., preprocessing=)"
            )

    def check_scale(self, who: str, images: Array) -> None:
        """Refuses pixels where it takes ready inputs, and the other way round."""
        how = self.preprocessing
        if self.takes_ready_inputs and len(self.shape) == 3 and images.dtype in (UINT8, UINT16):
            self.check_takes_files(who)
        is_standardized = images.min() < 0 and abs(images).max() < _DEVIATIONS < min(how.std)
        if how.white == 255 and is_standardized:
            raise InvalidArgument(
                f"{who}: these values run from {images.min():.3g} to {images.max():.3g}, as "
                "standardised ones do; pass pixels from 0 to 255, which the run standardises itself"
            )

    def predict(
        self, images: Sequence[Given], *, with_masks: bool
    ) -> Iterator[Prediction | DataError]:
        """A file that cannot be read gives its error."""
        for given in images:
            if not isinstance(given.image, np.ndarray):
                self.check_takes_files("predict")
            elif given.image.size:
                self.check_scale("predict", given.image)

        def attempt(given: Given) -> tuple[Array, tuple[int, ...]] | DataError:
            try:
                return given.read(self.preprocessing)
            except DataError as error:
                return error

        size, threads = (
            1 if self.tiler else scoring_batch(self.shape[1:]),
            settings.current().threads,
        )
        results = zip(images, ahead(attempt, images, threads=threads, depth=size), strict=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            while batch := list(itertools.islice(results, size)):
                read = [(given, *own) for given, own in batch if not isinstance(own, DataError)]
                alike = itertools.groupby(read, lambda own: own[1].shape)
                answers = itertools.chain(
                    *(self._answers(list(own), with_masks) for _, own in alike)
                )
                for given, own in batch:
                    yield (
                        own
                        if isinstance(own, DataError)
                        else replace(next(answers), file=given.file)
                    )

    def _answers(
        self, read: Sequence[tuple[Given, Array, Any]], with_masks: bool
    ) -> list[Prediction]:
        task = self.task
        if self.tiler and isinstance(task, Segmentation):
            return [self._by_tiles(given, image, self.tiler, task) for given, image, _ in read]
        made = self._checked(np.stack([image for _, image, _ in read]), [own[0] for own in read])
        if with_masks and isinstance(task, Segmentation):
            return task.answers(made, [size for *_, size in read])
        return task.answers(made)

    def _checked(self, stored: Array, sources: Sequence[Given]) -> Any:
        made = self.outputs(self.preprocessing.prepared(stored, Changes()))
        for own in tree.leaves(made):
            for source, row in zip(sources, own, strict=False):
                if not np.isfinite(row).all():
                    raise NonFiniteError(
                        f"{source.file or 'predict'}: the model gives NaN or inf for it"
                    )
        return made

    def _by_tiles(self, given: Given, image: Array, tiler: Tiler, task: Segmentation) -> Prediction:
        """Beside the image and its mask, memory holds only one batch of tiles."""
        pixels, tiles = np.moveaxis(image, 0, -1), tiler.tiles(image.shape[1:])
        mask, sums, size = None, 0.0, scoring_batch(tiles[0].shape)
        for some in (tiles[start : start + size] for start in range(0, len(tiles), size)):
            stored = np.moveaxis(np.stack([tile.of(pixels) for tile in some]), -1, 1)
            made = self._checked(stored, [given] * len(some))
            if mask is None:
                mask = np.empty(image.shape[1:], narrow(np.empty(0), made.shape[1]).dtype)
            for tile, labels, chances in zip(
                some, ops.argmax(made, axis=1), ops.softmax(made), strict=True
            ):
                mask[tile.place] = labels[tile.kept]
                sums = sums + chances[:, *tile.kept].sum((1, 2), np.float64)
        assert mask is not None
        return task.answer_for(np.asarray(sums / mask.size), mask)


def with_thresholds(who: str, given: Any, task: Task) -> Task:
    """Tags that get none keep theirs."""
    if given is None:
        return task
    own = by_class(who, "a threshold", given, task)
    if not isinstance(given, Mapping) and task.reads_as != MULTILABEL:
        example = task.classes[-1]
        raise InvalidArgument(
            f"{who}: a threshold needs the name of its class, as in {{{example!r}: {given}}} "
            f"(--threshold {example}={given})"
        )
    before = np.nan if task.thresholds is None else task.thresholds
    return replace(task, thresholds=np.where(np.isnan(own), before, own))


def by_class(who: str, what: str, given: Any, task: Task) -> Array:
    """A share for all of a model's classes or tags, or for some by name. The others get NaN."""
    if task.gives_maps or not task.logits_for:
        raise InvalidArgument(f"{who}: {what} needs a model that gives classes or tags")
    found = np.full(len(task.classes), np.nan)
    for name, share in given.items() if isinstance(given, Mapping) else [(None, given)]:
        found[slice(None) if name is None else column_of(who, name, task)] = options.number(
            who, what, share, 0, 1
        )
    return found


def column_of(who: str, name: object, task: Task) -> int:
    """Letter case matters only where it tells two names apart."""
    for key in str, str.casefold:
        if (
            len(found := [n for n, own in enumerate(task.classes) if key(own) == key(str(name))])
            == 1
        ):
            return found[0]
    raise InvalidArgument(f"{who}: the model has no {str(name)!r}; it has {listed(task.classes)}")
