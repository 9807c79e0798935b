"""The options of `fit`, checked."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.seeding import as_seed
from plait.data import Augmentation
from plait.optim.schedules import Schedule, check_schedule
from plait.train.tasks import TASKS

SAVE_EVERY = 300.0
_MOST_NOTES = 1_000_000


@dataclass
class FitOptions:
    epochs: int
    batch_size: int
    schedule: Schedule | None
    augmentation: Augmentation | None
    patience: int | None
    seed: int
    save_every: float
    task: str | None
    balance: bool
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
        if not isinstance(self.augmentation, Augmentation | None):
            raise InvalidArgument(
                f"fit: augmentation is {self.augmentation!r}; expected plait.data.Augmentation"
            )
        if self.task is not None:
            options.choice("fit", "task", self.task, TASKS)
        self.balance = options.flag("fit", "balance", self.balance)
        try:
            text = json.dumps(None if self.notes is None else {**self.notes})
            if len(text) > _MOST_NOTES:
                raise ValueError(f"they take {len(text):,} bytes, and the limit is {_MOST_NOTES:,}")
        except (RecursionError, TypeError, ValueError) as error:
            raise InvalidArgument(
                f"fit: notes must be a dict that JSON can hold: {error}"
            ) from None
        self.notes = json.loads(text)
