"""The functions that a stored graph may call: the public operators, and a few more.

Checkpoints name these *words* and their options. So a word keeps its name and its meaning, and may
only gain options. A word gets its arguments from a file, and must check them all.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from plait.graph.trace import active

F = TypeVar("F", bound=Callable[..., Any])

# Raise it when a release adds a word or an option, so that older ones ask to be upgraded.
VERSION = 1
WORDS: dict[str, Callable[..., Any]] = {}


def word(function: F) -> F:
    """Adds a function to the vocabulary. A trace's listener hears of each call."""
    name = function.__name__

    @functools.wraps(function)
    def spoken(*arguments: Any, **options: Any) -> Any:
        if (now := active()) is None or now.listener is None:
            return function(*arguments, **options)
        return now.listener(name, arguments, options)

    assert name not in WORDS, name
    WORDS[name] = spoken
    return cast(F, spoken)
