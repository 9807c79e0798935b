"""Keeping an overwritten run until the one that replaces it has finished."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from plait.core.files import numbered

_NAME = "overwritten"
# This file lists its folder's name, and then the files moved there. Nothing else is ever deleted,
# and neither is a folder that someone has renamed or copied.
_LIST = ".set-aside"


def set_aside(folder: Path, moved: dict[str, Path], copied: dict[str, bytes]) -> Path:
    """Makes a folder inside `folder`, with these files under these names."""
    (place := numbered(folder / _NAME)).mkdir()
    for name, content in copied.items():
        (place / name).write_bytes(content)
    (place / _LIST).write_text("\n".join([place.name, *moved, *copied]))
    for name, path in moved.items():
        with suppress(FileNotFoundError):
            path.replace(place / name)
    return place


def kept_in(folder: Path) -> list[Path]:
    places = (file.parent for file in folder.glob(f"{_NAME}*/{_LIST}"))
    return sorted(place for place in places if _listed(place)[:1] == [place.name])


def _listed(place: Path) -> list[str]:
    with suppress(OSError, ValueError):
        return (place / _LIST).read_text().splitlines()
    return []


def keep_for_good(place: Path) -> None:
    """Protects a run that was set aside from `discard`, once someone trains in it again."""
    (place / _LIST).unlink(missing_ok=True)


def discard(places: Iterable[Path]) -> None:
    for place in places:
        with suppress(OSError):
            for name in (*_listed(place)[1:], _LIST):
                (place / Path(name).name).unlink(missing_ok=True)
            place.rmdir()
