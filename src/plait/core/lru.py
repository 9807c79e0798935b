"""A bounded cache that threads may share."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Lru(Generic[T]):
    """Keeps the `capacity` entries used last.

    It takes no lock, so a fork cannot leave it locked; two threads may build one entry twice.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[Hashable, T]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        if (found := self._entries.get(key)) is None:
            return None
        try:  # noqa: SIM105 - An eager call would feel `suppress`.
            self._entries.move_to_end(found[0])  # The stored key needs no comparing.
        except KeyError:
            pass
        return found[1]

    def put(self, key: Hashable, entry: T) -> T:
        self._entries[key] = key, entry
        with suppress(KeyError):
            while len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        return entry

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)
