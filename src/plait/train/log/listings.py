"""A split's samples by name, worst first, in a file beside the events. Each replaces the last."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.files import write_result
from plait.data import Dataset, Split, sheets
from plait.data.lazy import LazyArray
from plait.train.log.events import encoded
from plait.train.log.pictures import SIDE, picture
from plait.train.log.surveys import Remark
from plait.train.storage.run_folder import LISTING

MOST_ROWS = 50_000
# The monitor reads further pictures from the data's files. Arrays have none, so they get more.
_PICTURES, _PICTURES_OF_ARRAYS, _PICTURE_BYTES = 200, 2000, 4 << 20
_AT_ONCE = 32


def _root_of(data: Any) -> Path | None:
    """The folder that the data's files are in, as the user wrote it."""
    source = data.loaded_from if isinstance(data, Dataset) else None
    if source is None:
        return None
    return source.path if os.path.isdir(source.path) else source.path.parent


def _within(root: Path | None, name: str) -> str:
    """Names a file by its place in the data set, since a report may go to other people."""
    return re.sub(rf"^(sample \d+ of )?{re.escape(str(root))}/", r"\1", name) if root else name


def read_as(data: Dataset) -> str:
    """What `plait data` prints, likewise without the folders above the data."""
    root = _root_of(data)
    return str(data).replace(f" {root}/", " ") if root and root.is_absolute() else str(data)


@dataclass(frozen=True)
class Listing:
    """`split` is None for the user's own pipeline, whose samples have only numbers."""

    data: Any
    split: Split | None
    is_final: bool

    def write(
        self,
        folder: Path,
        labels: Mapping[str, Any],
        remarks: Sequence[Remark],
        kept: Mapping[int, Array],
        total: int,
    ) -> None:
        """`labels` has the split's name and the epoch. `kept` are pictures to use first."""
        worst = sorted(remarks, key=lambda own: (-own.rank, own.sample))[:MOST_ROWS]
        split, root, rows = self.split, _root_of(self.data), []
        has_files = bool(root and split and self._are_files(split))
        for own in worst:
            name = _within(root, split.name(own.sample)) if split else f"sample {own.sample}"
            rows.append(own._asdict() | {"name": name})
            del rows[-1]["rank"]
            if has_files and split:
                rows[-1]["hash"] = f"{split.hashes[own.sample, 1]:x}"
        most = _PICTURES_OF_ARRAYS if self.is_final and not has_files else _PICTURES
        pictures, size = {}, 0
        for sample, image in self._images([own.sample for own in worst[:most]], kept):
            pictures[str(sample)] = picture(image, SIDE * (3 if labels.get("maps") else 1))["data"]
            if (size := size + len(pictures[str(sample)])) > _PICTURE_BYTES:
                break
        content = {**labels, "total": total, "rows": rows, "pictures": pictures}
        content |= {"root": os.path.abspath(root)} if root and has_files else {}
        write_result(folder / LISTING.format(labels["split"]), encoded(content).encode())

    def _are_files(self, split: Split) -> bool:
        is_lazy = isinstance(split.images, LazyArray) and split.files is not None
        return is_lazy and os.path.isfile(split.files[0])

    def _images(self, samples: list[int], kept: Mapping[int, Array]) -> Iterator[tuple[int, Array]]:
        yield from ((sample, kept[sample]) for sample in samples if sample in kept)
        rest = np.array([sample for sample in samples if sample not in kept])
        if self.split and self.split.images.ndim == 4:
            for some in (rest[n : n + _AT_ONCE] for n in range(0, len(rest), _AT_ONCE)):
                images = sheets.visible(self.split.images[some], self.data.preprocessing)
                yield from zip(some.tolist(), images, strict=True)
