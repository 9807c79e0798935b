"""Stable sorting along an axis, by merging sorted runs in passes.

In a pass, each position of the result finds its element by a binary search. So a pass is one
stream, and no thread writes where the data says.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.dtypes import FLOAT32, FLOATS, INT32, INT64, UINT64
from plait.core.layout import Order, Shape, with_size
from plait.graph import views
from plait.graph.formula import Term, where
from plait.graph.kinds import Anchor
from plait.graph.nodes import Type, Value
from plait.graph.trace import record, record_all


def sort_key(x: Term, largest: bool) -> Term:
    """An int64 that is greater for the element that comes first. NaN counts as the largest.

    The key of a float32, or of an integer that an int32 holds, fits an int32.
    """
    if x.dtype in FLOATS:
        whole = INT32 if x.dtype == FLOAT32 else INT64
        bits, most = x.bits(whole), 2 ** (8 * whole.itemsize - 1) - 1
        key = where(x.ne(x), most, where(bits < 0, -(bits & most), bits)).cast(INT64)
    else:
        key = x.cast(INT64) ^ -(2**63) if x.dtype == UINT64 else x.cast(INT64)
    return key if largest else ~key


@dataclass(frozen=True)
class Merge(Anchor):
    """Takes keys in falling runs of length `run` along `axis`, and the place that each came from.

    It merges each pair of runs, and keeps the first `keep` of every pair.
    """

    axis: int
    run: int
    keep: int

    def infer(self, keys: Value, places: Value) -> Sequence[Type]:
        pairs, rest = divmod(keys.shape[self.axis], 2 * self.run)
        length = pairs * self.keep + min(rest, self.keep)
        return [Type(with_size(keys.shape, self.axis, length), INT64)] * 2

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return given


def places_along(shape: Shape, axis: int) -> Value:
    """Each element's index along `axis`."""
    return views.broadcast(record(views.Positions((shape[axis],))), shape, [axis])


def greatest(keys: Value, axis: int, count: int) -> tuple[Value, Value]:
    """The `count` greatest keys along `axis`, falling, and their places. Ties keep their order."""
    places, run = places_along(keys.shape, axis), 1
    while keys.shape[axis] > run:
        keep = min(2 * run, count)
        keys, places = record_all(Merge(axis, run, keep), keys, places)
        run = keep
    return keys, places
