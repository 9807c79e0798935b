"""A run's lists of samples, and their pictures.

A picture is asked for by its sample's number. A file of the data is read only if a list names it
with the hash that it has now, so a list from someone else's run cannot show any other file.
"""

import base64
import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait.core.errors import DataError
from plait.core.extras import require
from plait.data import identity
from plait.data.lazy import spread
from plait.data.pixels import pictures
from plait.data.pixels.frame import Frame
from plait.monitor.following import opened
from plait.monitor.reading import WatchedRun
from plait.monitor.shapes import is_listing
from plait.train.log.pictures import SIDE, picture
from plait.train.storage.run_folder import LISTING

_MOST_BYTES, _TRIED_FILES = 128 << 20, 20
_LARGE_SIDE, _REPORT_ROWS = 1024, 2000
_HIDDEN = "root", "rows", "pictures"


class SampleList:
    def __init__(self, content: dict[str, Any]) -> None:
        self._content, self._stored = content, content["pictures"]
        self._rows = {row["sample"]: row for row in content["rows"]}

    def _view(self, most: int | None, problem: str) -> dict[str, Any]:
        rows = [{**row, "hash": None} for row in self._content["rows"][:most]]
        shown = {key: x for key, x in self._content.items() if key not in _HIDDEN}
        is_whole = all(str(row["sample"]) in self._stored for row in rows)
        return shown | {"rows": rows, "problem": "" if is_whole else problem}

    def view(self) -> dict[str, Any]:
        stored, rows = f"the run has stored {len(self._stored):,} pictures", self._content["rows"]
        if not self._content.get("root"):
            return self._view(None, f"The data did not come from image files, and {stored}.")
        if all(os.path.isfile(self._path(rows[n])) for n in spread(len(rows), _TRIED_FILES)):
            return self._view(None, "")
        return self._view(None, f"The data's files have moved or changed, and {stored}.")

    def for_a_report(self) -> dict[str, Any]:
        problem = f"A report has only the {len(self._stored):,} pictures that the run has stored."
        return self._view(_REPORT_ROWS, problem) | {"pictures": self._stored}

    def _path(self, row: dict[str, Any]) -> Path:
        return Path(self._content["root"], row["name"])

    def picture(self, sample: int, is_large: bool) -> tuple[bytes, str] | None:
        """With its media type. Only a stored picture has masks."""
        found = self._stored.get(str(sample))
        if found is None or (is_large and not self._content.get("maps")):
            found = self._from_the_file(sample, _LARGE_SIDE if is_large else 2 * SIDE) or found
        with suppress(ValueError):
            head, _, content = (found or "").partition(";base64,")
            return (base64.b64decode(content), head.removeprefix("data:")) if found else None
        return None

    def _from_the_file(self, sample: int, side: int) -> str | None:
        if not (self._content.get("root") and (row := self._rows.get(sample))):
            return None
        with suppress(DataError):
            with pictures.opened(self._path(row)) as file:
                if f"{identity.of_file(file):x}" != row.get("hash"):
                    return None
            values = Frame((side, side)).unfitted(self._path(row), side)[0].transpose(2, 0, 1)
            return str(picture(values[: 3 if len(values) > 2 else 1], side)["data"])
        return None


def samples_of(run: WatchedRun, split: str) -> SampleList | None:
    """Only a list that the run's events have announced."""
    events = run.histories.get(("samples", "", split))
    return _read(run.folder / LISTING.format(split), events[-1]["time"]) if events else None


@functools.lru_cache(4)
def _read(path: Path, announced: float) -> SampleList | None:
    with suppress(OSError, ValueError), opened(path) as file:
        content = require("orjson", "monitor").loads(file.read(_MOST_BYTES))
        return SampleList(content) if is_listing(content) else None
    return None
