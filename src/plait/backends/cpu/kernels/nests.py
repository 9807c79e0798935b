"""Choosing among the ways to do a product."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from plait.backends.contractions import Product
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.choices import Choice, cheapest
from plait.backends.cpu.kernels.direct import Nest, direct_schemes
from plait.backends.cpu.kernels.product import product_calls
from plait.backends.cpu.kernels.remembering import remembered
from plait.backends.cpu.kernels.stream import zero_calls
from plait.backends.output import Outlet
from plait.core.dtypes import BYTES, INT32, DType, widened
from plait.core.layout import Order
from plait.graph.tasks import Fragment, memory_order


class Candidate(NamedTuple):
    """One way to do a product, with the tensors as its scheme indexes them.

    A product with an empty loop has no choice to make: its result, if it has one, is 0.
    """

    choice: Choice | None
    a: Fragment
    b: Fragment
    output: Outlet

    @property
    def cycles(self) -> float:
        return self.choice.cycles if self.choice else 0

    def calls(self) -> list[Call]:
        choice, a, b, output = self
        if choice is None:
            return zero_calls(output, INT32 if a.dtype in BYTES else widened(a.dtype))
        return product_calls(choice, a, b, output)


class Priced(NamedTuple):
    """A way to do a product with a kernel of its own."""

    cycles: float
    calls: Callable[[], list[Call]]


# Each algorithm by its name: as a candidate, or the reason why it cannot be used.
Ways: TypeAlias = dict[str, Candidate | Priced | str]


def cheapest_calls(ways: Ways) -> list[Call]:
    """The cheapest way's calls. The one that multiplies tells `Plan.explain` of the others."""
    losers = functools.partial(_losers, ways)
    calls = _ranked(ways)[0][1].calls()
    return [replace(call, losers=losers) if call.flops else call for call in calls]


def _ranked(ways: Ways) -> list[tuple[str, Candidate | Priced]]:
    usable = [(name, way) for name, way in ways.items() if not isinstance(way, str)]
    return sorted(usable, key=lambda named: named[1].cycles)


def _losers(ways: Ways) -> str:
    (_, winner), *others = _ranked(ways)
    costs = ", ".join(f"{name} {way.cycles / winner.cycles:.2f}x" for name, way in others)
    refusals = [f"not {name}: {way}" for name, way in ways.items() if isinstance(way, str)]
    return "; ".join([f"over {costs}", *refusals] if others else refusals)


def direct_candidate(product: Product, a_order: Order, target: Target) -> Candidate:
    loops, a, b, output = product
    c_order = memory_order(output.fragment)
    if not output.fragment.stores:  # Results that are only reduced are best visited along columns.
        c_order = tuple(sorted(c_order, key=lambda axis: axis == loops.column))
    axes = loops.sizes, loops.batch, loops.rows, loops.sums, loops.column, loops.coordinates
    nest = Nest(*axes, a_order, memory_order(b), c_order)
    choice = None if 0 in nest.sizes else _best_direct(nest, target, a.dtype, b.is_fixed)
    return Candidate(choice, a, b, output)


@remembered
def _best_direct(nest: Nest, target: Target, dtype: DType, b_is_fixed: bool) -> Choice:
    return cheapest(direct_schemes(nest, target, dtype), b_is_fixed)
