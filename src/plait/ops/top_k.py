"""The largest or least elements along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core import options
from plait.core.dtypes import INT64, UINT32
from plait.core.layout import with_size
from plait.graph import views
from plait.graph.call import call_all, places
from plait.graph.formula import Term, where
from plait.graph.kinds import Composite, Reduce, mapped
from plait.graph.nodes import Recipe, Type, Value
from plait.graph.trace import record
from plait.ops.checks import Blend, Tensor, axis_number, type_of
from plait.ops.lookups import Gather
from plait.ops.sorting import greatest, places_along, sort_key

# Up to this many are found one by one, each by a pass over the row. More are sorted.
_FEW = 8
_LOW_BITS = 2**32 - 1


@dataclass(frozen=True)
class TopPlaces(Composite):
    name = "top_k"
    count: int
    axis: int
    largest: bool

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(with_size(x.shape, self.axis, self.count), INT64)]

    def expand(self, x: Value) -> Sequence[Value]:
        if not self.count:
            return [views.full(self.infer(x)[0].shape, 0, INT64)]
        is_short = x.dtype.itemsize <= 4 and x.dtype != UINT32 and x.shape[self.axis] <= _LOW_BITS
        if is_short and self.count <= _FEW:
            return [self._one_by_one(x)]
        return greatest(mapped(sort_key, x, constants=(self.largest,)), self.axis, self.count)[1:]

    def _one_by_one(self, x: Value) -> Value:
        """A key and its place share one integer, so no two are equal."""
        kept, found = views.other_axes(x.ndim, [self.axis]), list[Value]()
        for _ in range(self.count):
            inputs = x, places_along(x.shape, self.axis)
            last = [views.broadcast(value, x.shape, kept) for value in found[-1:]]
            ranks = mapped(
                _rank_below if last else _rank, *inputs, *last, constants=(self.largest,)
            )
            found.append(record(Reduce(("integer_max",), (self.axis,)), ranks))
        shape, one = (with_size(x.shape, self.axis, size) for size in (self.count, 1))
        boxes = tuple(views.along(shape, self.axis, range(n, n + 1)) for n in range(self.count))
        pieces = (views.reshape(mapped(_place, rank), one) for rank in found)
        return record(views.Assemble(shape, boxes), *pieces)


def _rank(x: Term, place: Term, largest: bool) -> Term:
    return (sort_key(x, largest) << 32) | (_LOW_BITS - place)


def _rank_below(x: Term, place: Term, last: Term, largest: bool) -> Term:
    rank = _rank(x, place, largest)
    return where(rank < last, rank, -(2**63))


def _place(rank: Term) -> Term:
    return _LOW_BITS - (rank & _LOW_BITS)


def _top_k(who: str, op: TopPlaces, x: Value) -> Sequence[Value]:
    indices = record(op, x)
    return record(Gather(op.axis), x, indices), indices


def top_k(
    x: Tensor,
    k: int,
    *,
    axis: int = -1,
    largest: bool = True,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
) -> tuple[Tensor, Tensor]:
    """The k largest elements along `axis` from the largest down, and their indices as int64.

    With `largest=False` they are the least, from the least up. Equal elements keep their order,
    and NaN counts as larger than any number. `blend` applies to the values.
    """
    who, shape = "top_k", type_of("top_k", x).shape
    axis = axis_number(who, axis, shape)
    count = options.integer(who, "k", k, 0, shape[axis])
    op = TopPlaces(count, axis, options.flag(who, "largest", largest))
    recipe = Recipe(who, _top_k, (op,), selects=True)
    values, indices = call_all(recipe, [x], places(who, out, [blend, None]))
    return values, indices
