"""A bounded cache that threads may share."""

import functools
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Lru(Generic[T]):
    """`functools.lru_cache`, for entries that take more than their key to build.

    That cache takes no lock, so a fork cannot leave it locked. Two threads may build one entry.
    """

    def __init__(self, capacity: int) -> None:
        self._slot = functools.lru_cache(capacity)(lambda key: list[T | None]([None]))
        self.clear = self._slot.cache_clear

    def get(self, key: Hashable) -> T | None:
        return self._slot(key)[0]

    def put(self, key: Hashable, entry: T) -> T:
        self._slot(key)[0] = entry
        return entry
