"""Keeping the results of the cost model's searches, which would be most of a warm start."""

import functools
import hashlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from plait.backends.cpu import settings
from plait.core import sources

T = TypeVar("T")


def remembered(search: Callable[..., T]) -> Callable[..., T]:
    """In memory, and beside the kernels on disk. Its arguments' reprs must decide its result."""

    @functools.lru_cache(maxsize=1024)
    def recall(*arguments: Any) -> T:
        question = f"{sources.digest()} {search.__qualname__} {arguments!r}"
        cache, key = settings.current().cache, hashlib.sha256(question.encode()).hexdigest()
        stored = cache.read(key)
        # Whoever can write there can already run code in this process.
        found: T = search(*arguments) if stored is None else pickle.loads(stored)
        if stored is None:
            cache.write(key, pickle.dumps(found))
        return found

    return recall
