"""What a task must provide. The loop, the log and the commands know nothing else about it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.data import Split
from plait.data.lazy import Samples
from plait.ops.ranks.transfer import Group

SHOWN_MAPS = 8
# How often each true class was given each predicted one.
Confusion: TypeAlias = Mapping[tuple[int, int], int]
# Turns a model's input into what people should see.
Restore: TypeAlias = Callable[[Array], Array]


class Scores(ABC):
    """How well a model did on a whole split.

    `figures` are shares from 0 to 1, by title, which each epoch prints and logs. The epoch with the
    highest `merit` is the best.
    """

    figures: Mapping[str, float]
    merit: float
    accuracy: float | None = None
    confusion: Confusion | None = None

    @abstractmethod
    def verdict(self, split: str, where: str) -> list[str]:
        """The closing lines. The first starts with the `split`'s name, and ends with `where`."""

    @abstractmethod
    def tables(self) -> list[str]:
        """What `plait evaluate` prints below the verdict."""

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """The same, for `plait evaluate --json`."""


def as_keys(figures: Mapping[str, float]) -> dict[str, float]:
    """For JSON: "mean IoU" becomes mean_iou."""
    return {title.lower().replace(" ", "_"): figure for title, figure in figures.items()}


class Answer(NamedTuple):
    """What `plait predict` tells of one image.

    It prints the `cells`, or with --json the `record`. If the task `gives_maps`, --out writes the
    `png`, which takes the image's own size.
    """

    cells: Sequence[str]
    record: Callable[[], dict[str, Any]]
    png: Callable[[tuple[int, int]], bytes] | None = None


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

    A target equal to `ignore_index` does not count. The `shift` is added to the outputs before an
    answer is chosen, but never for a loss or a probability. `measured` is the result of `measure`.
    """

    classes: Sequence[str]
    ignore_index: int | None = None
    shift: Array | None = None
    measured: Mapping[str, Any] = field(default_factory=dict)

    reads_as: ClassVar[str]  # The option `task` of `plait.data.load` that reads its files.
    targets: ClassVar[str]  # What the data has, for messages.
    gives_maps: ClassVar[bool]
    # What `plait train` chooses. Without a `usual_model`, it goes by the size of the images.
    loss: ClassVar[Any]
    usual_model: ClassVar[str | None] = None
    largest_batch: ClassVar[int] = 128

    @staticmethod
    @abstractmethod
    def suits(targets: Samples) -> bool: ...

    def measure(self, train: Split) -> dict[str, Any]:
        """Facts about the training split that scoring needs. Checkpoints keep them, as JSON."""
        return {}

    def balancing(self, train: Split) -> Array | None:
        """The shift for `fit(balance=True)`, if this task has a use for one."""
        return None

    @abstractmethod
    def can_score(self, loss: object) -> bool:
        """Whether this loss gives a model's outputs the meaning that the task expects."""

    @abstractmethod
    def mean_loss(self, outputs: Array, target: Array) -> tuple[float, int]:
        """A batch's loss, and how many targets it is the mean of."""

    @abstractmethod
    def count(self, split: Split, samples: Array, target: Array, outputs: Array) -> Any:
        """What `scores` needs to know of these samples. The outputs include the shift."""

    @abstractmethod
    def scores(self, counts: Iterable[Any], ranks: Group) -> Scores | None:
        """From the counts of this rank's batches. All ranks call it. None if nothing counted."""

    @abstractmethod
    def answers(self, outputs: Array) -> list[Answer]:
        """An answer for each sample of a batch. The outputs include the shift."""

    @abstractmethod
    def pictures(self, restore: Restore) -> Pictures:
        """A new picker of pictures. It will get outputs without the shift."""

    def name_of(self, label: int) -> str:
        """A model may have more outputs than there are names."""
        return self.classes[label] if 0 <= label < len(self.classes) else str(label)

    def shifted(self, outputs: Array) -> Array:
        return outputs if self.shift is None else ops.add(outputs, self.shift)

    def unshifted(self, outputs: Array) -> Array:
        return outputs if self.shift is None else ops.subtract(outputs, self.shift)


def are_images(x: Array) -> bool:
    return x.ndim == 4 and x.shape[1] in (1, 3) and x.size > 0


def side_by_side(x: Array, restore: Restore, maps: Mapping[str, Array]) -> list[Shown]:
    """For each of a few samples: its input, unless that equals the first map, and then its maps."""
    first, rows = next(iter(maps.values())), dict(maps)
    if are_images(x) and len(x) >= len(first) and not np.array_equal(x, first):
        rows = {"input": restore(x[:SHOWN_MAPS])} | rows
    samples = range(min(len(first), SHOWN_MAPS))
    return [Shown(own[n], title, {"group": n}) for n in samples for title, own in rows.items()]
