"""The options of `fit`, checked."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from plait.backends.cpu import settings
from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.notices import listed
from plait.core.seeding import as_seed
from plait.data import Augmentation
from plait.optim.schedules import Schedule, check_schedule
from plait.runtime.plan import check_arity
from plait.train.step.metrics import Metrics
from plait.train.storage.settings import COMMAND, check_notes
from plait.train.tasks import TASKS
from plait.train.tasks.base import as_key, as_keys

SAVE_EVERY = 300.0
_MOST_NOTES, _MOST_WORKERS = 1_000_000, 256
# Workers are forked, which macOS's own libraries, such as NumPy's Accelerate, do not survive.
_USUAL_WORKERS = 0 if sys.platform == "darwin" else 8
_LOWER_IS_BETTER = re.compile(
    r"loss|error|distance|(?<![a-z])(err|mae|r?mse|rmsle|mape|nll)(?![a-z])"
)
# It takes the outputs and the targets.
Metric: TypeAlias = Callable[[Any, Any], Any]


@dataclass(kw_only=True)
class FitOptions:
    epochs: int
    batch_size: int
    schedule: Schedule | None
    augmentation: Any
    patience: int | None
    seed: int
    save_every: float
    task: str | None
    balance: bool
    standardize: bool
    average: float | None
    metrics: Any
    best: str | None
    workers: Any
    notes: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        self.epochs = options.integer("fit", "epochs", self.epochs)
        self.batch_size = options.integer("fit", "batch_size", self.batch_size)
        self.seed = as_seed("fit", "seed", self.seed)
        self.save_every = options.number("fit", "save_every", self.save_every, least=0)
        if self.schedule is not None:
            check_schedule("fit", "schedule", self.schedule)
        if self.patience is not None:
            self.patience = options.integer("fit", "patience", self.patience)
        if callable(self.augmentation) and not isinstance(self.augmentation, type):
            self.augmentation = Augmentation(function=self.augmentation)
        if not isinstance(self.augmentation, Augmentation | None):
            raise InvalidArgument(
                f"fit: augmentation is {self.augmentation!r}; expected plait.data.Augmentation, or "
                "a function"
            )
        if self.task is not None:
            options.choice("fit", "task", self.task, TASKS)
        self.balance = options.flag("fit", "balance", self.balance)
        self.standardize = options.flag("fit", "standardize", self.standardize)
        if self.average is not None:
            self.average = options.number("fit", "average", self.average, 0, 1)
        if self.workers is None:
            self.workers = min(settings.current().threads, _USUAL_WORKERS)
        self.workers = options.integer("fit", "workers", self.workers, 0, _MOST_WORKERS)
        self.metrics, self.notes = _checked_metrics(self.metrics), _checked_notes(self.notes)
        if not isinstance(self.best, str | None):
            raise InvalidArgument(f"fit: best is {self.best!r}; it must be the name of a figure")


def _checked_metrics(given: Any) -> dict[str, Metric]:
    if isinstance(given, list | tuple) or callable(given):
        every = given if isinstance(given, list | tuple) else [given]
        given = {getattr(own, "__name__", type(own).__name__): own for own in every}
        if len(given) < len(every):
            raise InvalidArgument("fit: two metrics have the same name; pass them in a dict")
    if not isinstance(given, Mapping | None):
        raise InvalidArgument(f"fit: metrics is {given!r}; it must be a dict of functions")
    keys = ["loss", "samples"]
    for name, metric in (given or {}).items():
        if not isinstance(name, str) or not name or ":" in name or as_key(name) in keys:
            raise InvalidArgument(
                f"fit: {name!r} cannot be a metric's name; it is taken, or has a colon"
            )
        if not callable(metric) or isinstance(metric, type):
            raise InvalidArgument(f"fit: the metric {name} is {metric!r}; expected a function")
        check_arity(f"fit: the metric {name}, which gets outputs and targets", metric, None, None)
        keys.append(as_key(name))
    return dict(given or {})


def _checked_notes(notes: Any) -> Any:
    try:
        text = json.dumps(None if notes is None else {**notes})
        if len(text) > _MOST_NOTES:
            raise ValueError(f"they take {len(text):,} bytes, and the limit is {_MOST_NOTES:,}")
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidArgument(f"fit: notes must be a dict that JSON can hold: {error}") from None
    try:
        check_notes((notes := json.loads(text)) or {})
    except TypeError:
        raise InvalidArgument(f"fit: the note {COMMAND!r} is Plait's own; rename yours") from None
    return notes


@dataclass(frozen=True)
class Criterion:
    """The figure that picks the best epoch."""

    title: str
    is_lowest: bool

    @staticmethod
    def named(best: str, titles: list[str]) -> "Criterion":
        """Without "min:" or "max:" before it, the name says which end is the good one."""
        end, _, name = best.rpartition(":")
        found = {as_key(title): title for title in ("loss", *titles)}
        if end not in ("", "min", "max") or as_key(name.strip()) not in found:
            raise InvalidArgument(
                f"fit: best is {best!r}; this run has {listed(found.values(), 20)}"
            )
        is_lowest = end == "min" if end else _LOWER_IS_BETTER.search(name.lower()) is not None
        return Criterion(found[as_key(name.strip())], is_lowest)

    def figure(self, metrics: Metrics) -> float | None:
        usual = {"loss": metrics.loss, "accuracy": metrics.accuracy}
        figure: float | None = (usual | as_keys(metrics.scores)).get(as_key(self.title))
        return figure

    def merit(self, metrics: Metrics) -> float:
        """A figure that is missing or NaN is the worst."""
        figure, most = self.figure(metrics), sys.float_info.max
        if figure is None or figure != figure:
            return -most
        return min(max(-figure if self.is_lowest else figure, -most), most)

    def __str__(self) -> str:
        return f"the {'lowest' if self.is_lowest else 'highest'} {self.title}"
