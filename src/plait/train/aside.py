"""Keeping an overwritten run until the one that replaces it has finished."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from plait.core.files import numbered

_NAME = "overwritten"
# It lists the files that were moved, so that nothing else is ever deleted.
_LIST = ".set-aside"


def set_aside(folder: Path, moved: dict[str, Path], copied: dict[str, bytes]) -> Path:
    """Makes a folder inside `folder`, with these files under these names."""
    (place := numbered(folder / _NAME)).mkdir()
    for name, content in copied.items():
        (place / name).write_bytes(content)
    (place / _LIST).write_text("\n".join([*moved, *copied]))
    for name, path in moved.items():
        with suppress(FileNotFoundError):
            path.replace(place / name)
    return place


def kept_in(folder: Path) -> list[Path]:
    return sorted(file.parent for file in folder.glob(f"{_NAME}*/{_LIST}"))


def keep_for_good(place: Path) -> None:
    """For a run that was set aside, and that someone has taken up again."""
    (place / _LIST).unlink(missing_ok=True)


def discard(places: Iterable[Path]) -> None:
    for place in places:
        with suppress(OSError):
            for name in (*(place / _LIST).read_text().splitlines(), _LIST):
                (place / Path(name).name).unlink(missing_ok=True)
            place.rmdir()
