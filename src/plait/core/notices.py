"""Things that a user should know, but that stop nothing. They go to the logger "plait"."""

import logging
from collections.abc import Iterable

notify = logging.getLogger("plait").warning


def listed(names: Iterable[object], most: int = 8) -> str:
    """The first few of a collection, for a message."""
    every = list(map(str, names))
    more = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more


def printable(text: str) -> str:
    """With escapes in place of what a terminal would act on, or could not show."""
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)
