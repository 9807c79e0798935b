"""Things that a user should know, but that stop nothing. They go to the logger "plait"."""

import logging
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Ordinary in Persian, in Indian scripts and in emoji.
_JOINERS = "\u200c\u200d"
_logger = logging.getLogger("plait")


def notify(text: str) -> None:
    _logger.warning(printable(text))


@contextmanager
def muted(*, when: bool = True) -> Iterator[None]:
    before = _logger.disabled
    _logger.disabled = before or when
    try:
        yield
    finally:
        _logger.disabled = before


def listed(names: Iterable[object], most: int = 8) -> str:
    """The first few of a collection, for a message."""
    every = list(map(str, names))
    more = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more


def printable(text: object) -> str:
    """With escapes in place of what a terminal would act on, or could not show."""
    return "".join(x if _is_shown(x) else x.encode("unicode_escape").decode() for x in str(text))


def _is_shown(character: str) -> bool:
    return (
        character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs"
    )
