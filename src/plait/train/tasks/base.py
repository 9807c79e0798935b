"""What a task must provide. The loop, the log and the commands know nothing else about it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.core.layout import Shape
from plait.core.tables import amount
from plait.data.feeding.supply import Portion
from plait.train.tasks.prediction import Prediction

SHOWN_MAPS = 8
# How often each true class was given each predicted one.
Confusion: TypeAlias = Mapping[tuple[int, int], int]
# Turns a model's input into what people should see.
Restore: TypeAlias = Callable[[Array], Array]


class Counted(NamedTuple):
    """`facts` has a row of numbers for each sample. The rows of one image's tiles are added up."""

    facts: Array
    confusion: Confusion | None = None


class Breakdown(NamedTuple):
    """The figures of each class, tag or value: its `kind`. The weakest has the least `by`."""

    kind: str
    by: str
    figures: Mapping[str, Mapping[str, Any]]


class Scores(ABC):
    """How well a model did on a whole split.

    Each epoch prints and logs the `figures`, by title. They are shares from 0 to 1, except for the
    `amounts`. The epoch with the highest `merit` is the best, and its checkpoint keeps the
    `thresholds` that suit this split.
    """

    figures: Mapping[str, float]
    amounts: frozenset[str] = frozenset()
    merit: float
    accuracy: float | None = None
    confusion: Confusion | None = None
    thresholds: Array | None = None

    @abstractmethod
    def weighted(self, weights: Array) -> Mapping[str, float]:
        """The figures if each sample counted so many times, for their intervals."""

    def trials(self, title: str) -> float | None:
        """If the figure is like a share of successes, the number of trials that it is worth."""
        return None

    def breakdown(self) -> Breakdown | None:
        """For the monitor."""
        return None

    def shown(self, title: str, figure: float) -> str:
        return amount(figure) if title in self.amounts else f"{figure:.2%}"

    @abstractmethod
    def verdict(self, split: str, where: str) -> list[str]:
        """The closing lines. The first starts with the `split`'s name, and ends with `where`."""

    @abstractmethod
    def tables(self, more: Mapping[str, Array]) -> list[str]:
        """What `plait evaluate` prints below the verdict. `more` has further figures by class."""

    @abstractmethod
    def report(self, more: Mapping[str, Array]) -> dict[str, Any]:
        """The same, for `plait evaluate --json`."""


def as_key(title: str) -> str:
    """For JSON: "mean IoU" becomes mean_iou."""
    return title.lower().replace(" ", "_")


def as_keys(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {as_key(title): figure for title, figure in figures.items()}


class Shown(NamedTuple):
    """A picture of (1 or 3, H, W) for the monitor. `marks` are further fields of its event."""

    image: Array
    caption: str
    marks: Mapping[str, Any]


class Pictures(ABC):
    """Picks samples to show, from the batches of one validation."""

    confusion: Confusion | None = None

    @abstractmethod
    def add(self, x: Callable[[], Array], target: Array, outputs: Array) -> None:
        """The arrays are (N, C, ...). `x` fetches the inputs, which may mean a copy from a GPU."""

    @abstractmethod
    def galleries(self) -> dict[str, list[Shown]]: ...


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """What the targets are, with their loss, scores, decision rule and pictures.

    A target equal to `ignore_index` does not count. A network's outputs are multiplied by `scale`,
    and then `shift` is added, before an answer is chosen; but never for a loss or a probability.
    `thresholds` has, for each class, the probability from which it is named, or NaN. `measured` is
    the result of `measure`.
    """

    classes: Sequence[str]
    ignore_index: int | None = None
    shift: Array | None = None
    measured: Mapping[str, Any] = field(default_factory=dict)
    scale: Array | None = None
    thresholds: Array | None = None

    reads_as: ClassVar[str | None]  # The option `task` of `plait.data.load` that reads its files.
    gives_maps: ClassVar[bool] = False
    titles: ClassVar[tuple[str, ...]] = ()  # Those of its figures.
    logits_for: ClassVar[str | None] = None  # The kind of loss, if its outputs are logits.
    # What `plait train` chooses.
    loss: ClassVar[str]
    largest_batch: ClassVar[int] = 128
    bears_augmentation: ClassVar[bool] = True

    @staticmethod
    @abstractmethod
    def suits(targets: Any, kind: str | None) -> bool:
        """`kind` is the task that the targets themselves suggest."""

    @staticmethod
    @abstractmethod
    def can_score(loss: object) -> bool:
        """Whether this loss gives a model's outputs the meaning that the task expects."""

    def measure(self, targets: Any, are_all: bool) -> dict[str, Any]:
        """Facts about the training targets, or a few, that scoring needs. Checkpoints keep them."""
        return {}

    def balancing(self, targets: Any) -> Array | None:
        """The shift for `fit(balance=True)`, if this task has a use for one."""
        return None

    def standardizing(self, targets: Any) -> tuple[Array, Array] | None:
        """The shift and the scale for `fit(standardize=True)`, likewise."""
        return None

    def taught(self, target: Any, output: Shape | None) -> Any:
        """A batch's targets as the loss takes them, for a model with such an output per sample."""
        return target

    @abstractmethod
    def mean_loss(self, outputs: Array, target: Array) -> tuple[float, int]:
        """A batch's loss, and how many targets it is the mean of."""

    @abstractmethod
    def count(self, portion: Portion, outputs: Array) -> Counted:
        """What `scores` needs to know of these samples. The outputs include the shift."""

    @abstractmethod
    def scores(self, counted: Counted) -> Scores | None:
        """From the facts of a whole split, and this rank's confusion. None if nothing counts."""

    @abstractmethod
    def answers(self, outputs: Array) -> list[Prediction]:
        """An answer for each sample of a batch. The outputs include the shift."""

    @abstractmethod
    def pictures(self, restore: Restore) -> Pictures:
        """A new picker of pictures. It will get outputs without the shift."""

    def name_of(self, label: int) -> str:
        """A model may have more outputs than there are names."""
        return self.classes[label] if 0 <= label < len(self.classes) else str(label)

    def shifted(self, outputs: Any) -> Any:
        outputs = outputs if self.scale is None else ops.multiply(outputs, self.scale)
        return outputs if self.shift is None else ops.add(outputs, self.shift)

    def unshifted(self, outputs: Any) -> Any:
        outputs = outputs if self.shift is None else ops.subtract(outputs, self.shift)
        return outputs if self.scale is None else ops.divide(outputs, self.scale)


def are_images(x: Array) -> bool:
    return x.ndim == 4 and x.shape[1] in (1, 3) and x.size > 0


def side_by_side(x: Array, restore: Restore, maps: Mapping[str, Array]) -> list[Shown]:
    """For each of a few samples: its input, unless that equals the first map, and then its maps."""
    first, rows = next(iter(maps.values())), dict(maps)
    if are_images(x) and len(x) >= len(first) and not np.array_equal(x, first):
        rows = {"input": restore(x[:SHOWN_MAPS])} | rows
    samples = range(min(len(first), SHOWN_MAPS))
    return [Shown(own[n], title, {"group": n}) for n in samples for title, own in rows.items()]
