"""Working ahead of the caller, on threads."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ahead(
    function: Callable[[T], R], items: Sequence[T], *, threads: int, depth: int
) -> Generator[R, None, None]:
    """`map`, with up to `depth` results worked out on other threads before they are asked for."""
    pool = ThreadPoolExecutor(threads, "plait-data")
    try:
        pending = deque(pool.submit(function, item) for item in items[:depth])
        for n in range(len(items)):
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in items[n + depth : n + depth + 1])
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
