"""What a layout makes of the files, and the reading that is taken in the end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data.options import CLASSIFICATION, MAX_TAGS, MULTILABEL, SEGMENTATION, Choice
from plait.data.pixels.run_lengths import Runs
from plait.data.readers.inventory import File
from plait.data.readers.words import in_order

# The key of a source that is not divided into splits.
WHOLE = "all"
# The name of a measurement that has no title.
VALUE = "value"
# A file that is unused for this reason appears in the report, but is too common for a notice.
UNRELATED = "no table of these images"


@dataclass
class Labelling:
    """One way to give each image file a class, tags, values, a mask file or run lengths.

    `option` selects it, and `names` has the values' names. Its `problem` is raised if it is chosen.
    `skipped` names what it lists but cannot use, and `unused` gives the reason for each other file
    that it leaves out.
    """

    layout: str
    option: Mapping[str, Any]
    labels: dict[File, Any] = field(default_factory=dict)
    task: str = CLASSIFICATION
    tables: list[File] = field(default_factory=list)
    problem: DataError | None = None
    skipped: dict[File | str, str] = field(default_factory=dict)
    unused: dict[File, str] = field(default_factory=dict)
    names: tuple[str, ...] = ()

    def joined(self, more: Labelling) -> Labelling:
        """Takes in the labels of images that it lacks."""
        self.labels |= {file: x for file, x in more.labels.items() if file not in self.labels}
        self.tables, self.problem = self.tables + more.tables, self.problem or more.problem
        self.skipped |= more.skipped
        if len(self.tables) < 5:
            self.layout += f", {more.tables[0]}" if len(self.tables) < 4 else " and others"
        return self

    @property
    def classes(self) -> tuple[str, ...]:
        return in_order(self.labels.values())

    @property
    def choice(self) -> Choice:
        return f"for {self.layout}", self.option


@dataclass
class Part:
    """A split's samples. `images` is (N, C, H, W), or files. `labels` is indices, or masks.

    With a `task`, `labels` has a row of tags or values for each image instead. `names` names the
    indices or the columns. With None, they are called "0", "1" and so on.
    """

    origin: Path
    images: Array | list[Path]
    labels: Array | list[Path] | list[Runs]
    names: tuple[str, ...] | None = None
    groups: list[str] | None = None
    task: str | None = None

    @staticmethod
    def named(origin: Path, images: Array | list[Path], labels: Sequence[str]) -> Part:
        names = in_order(labels)
        index = {name: n for n, name in enumerate(names)}
        return Part(origin, images, np.array([index[name] for name in labels], np.int64), names)

    @staticmethod
    def tagged(origin: Path, images: Array | list[Path], tags: Sequence[Collection[str]]) -> Part:
        names = in_order(tag for own in tags for tag in own)
        if len(names) > MAX_TAGS:
            raise DataError(f"{origin}: it has {len(names):,} tags, and the limit is {MAX_TAGS:,}")
        index, rows = {x: n for n, x in enumerate(names)}, np.zeros((len(tags), len(names)), bool)
        for row, own in zip(rows, tags, strict=True):
            row[[index[tag] for tag in own]] = True
        return Part(origin, images, rows, names, task=MULTILABEL)

    def taken(self, chosen: Array) -> Part:
        """The samples that a mask picks, for arrays."""
        images, labels = (np.asarray(own)[chosen] for own in (self.images, self.labels))
        groups = self.groups and np.array(self.groups)[chosen].tolist()
        return Part(self.origin, images, labels, self.names, groups, self.task)

    @property
    def has_masks(self) -> bool:
        return isinstance(self.labels, list) or self.labels.ndim > 2


@dataclass
class Reading:
    """`unused` has, by reason, the images and tables that have no role."""

    layout: str
    parts: dict[str, Part]
    skipped: list[str] = field(default_factory=list)
    unused: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    grouped_by: str | None = None
    # Options that were given as paths, rewritten to be relative to the data set.
    paths: dict[str, str] = field(default_factory=dict)

    @property
    def task(self) -> str:
        first = next(iter(self.parts.values()))
        return first.task or (SEGMENTATION if first.has_masks else CLASSIFICATION)

    def leave(self, files: Iterable[object], reason: str) -> None:
        for file in files:
            self.unused[reason].append(str(file))
