"""Random bits as a pure function of (seed, offset, position), so any thread can make any of them.

The generator is Threefry-2x32 with 13 rounds, from Salmon et al., "Parallel Random Numbers: As
Easy as 1, 2, 3" (2011). It needs only 32-bit additions, rotations and exclusive-ors.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from plait.core.dtypes import INTEGERS, UINT32, UINT64
from plait.core.errors import InvalidArgument
from plait.core.seeding import as_seed
from plait.graph.formula import Term
from plait.graph.kinds import Map
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.trace import record_all

# An integer in a formula, or in a kernel that draws its own numbers.
Word = TypeVar("Word", bound=Any)

_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key: Sequence[Word], counter: Word) -> tuple[Word, Word]:
    """Two random 32-bit words from a key of two words and a 64-bit counter."""
    keys = [*key, key[0] ^ key[1] ^ _PARITY]
    low, high = _words(counter)
    a, b = low + keys[0], high + keys[1]
    for n in range(_ROUNDS):
        turn = _ROTATIONS[n % 8]
        a = a + b
        b = ((b << turn) | (b >> (32 - turn))) ^ a
        if n % 4 == 3:
            injection = n // 4 + 1
            a = a + keys[injection % 3]
            b = b + (keys[(injection + 1) % 3] + injection)
    return a, b


def _words(x: Word) -> tuple[Word, Word]:
    wide = x.cast(UINT64)
    return wide.cast(UINT32), (wide >> 32).cast(UINT32)


def _stream_key(seed: Term, offset: Term) -> Sequence[Term]:
    return threefry(_words(seed), offset)


def stream_key(seed: Value, offset: Value) -> tuple[Value, ...]:
    """Records the two key words of the stream that (seed, offset) names."""
    return record_all(Map(_stream_key), seed, offset)


def counters(who: str, seed: Any, offset: Any) -> tuple[Any, Any]:
    """The seed and the offset as tensors, so that other values need no new plan or kernel."""
    return _counter(who, "seed", seed), _counter(who, "offset", offset)


def _counter(who: str, name: str, value: Any) -> Any:
    if not isinstance(value, Value | State):
        return np.array(as_seed(who, name, value), UINT64)
    if value.shape or value.dtype not in INTEGERS:
        raise InvalidArgument(f"{who}: {name} is {value!r}; it must be an integer of shape ()")
    return value
