"""Choosing among the ways to do a product.

Ways are planned for a usual number of samples, so that other batch sizes run on the same kernels.
Only where that would be clearly slower are they planned for a number near the real one.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from plait.backends.contractions import Product
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.choices import Choice, cheapest, resized
from plait.backends.cpu.kernels.direct import Nest, direct_schemes
from plait.backends.cpu.kernels.product import product_calls
from plait.backends.cpu.kernels.remembering import remembered
from plait.backends.cpu.kernels.stream import zero_calls
from plait.backends.output import Outlet
from plait.core.dtypes import BYTES, INT32, DType, widened
from plait.core.layout import Order
from plait.graph.tasks import Fragment, memory_order


class Way(NamedTuple):
    """One way to do a product. The work that only the winner needs is left to functions."""

    cycles: float  # For the planned samples.
    real_cycles: Callable[[], float]
    calls: Callable[[], list[Call]]


# Each algorithm by its name: its way, or the reason why it cannot be used.
Ways: TypeAlias = dict[str, Way | str]


def product_way(
    planned: Choice, samples: int, a: Fragment, b: Fragment, output: Outlet, b_is_fixed: bool
) -> Way:
    """The tensors are as the scheme indexes them."""
    actual = functools.cache(lambda: resized(planned, samples, b_is_fixed))
    return Way(
        planned.cycles,
        lambda: actual().cycles,
        lambda: product_calls(planned, actual(), a, b, output),
    )


def cheapest_calls(
    ways_for: Callable[[int], Ways], samples: int, flops: int, usual: int = costs.USUAL_SAMPLES
) -> list[Call]:
    """The cheapest way's calls. `ways_for` plans for a number of samples.

    The call that multiplies tells `Plan.explain` of the others, and has the plain algorithm's
    `flops`.
    """
    near = 1 << max(samples - 1, 0).bit_length()
    ways = ways_for(usual if samples > 1 else samples)
    winner = _ranked(ways)[0][1]
    if near not in (1, usual):
        rival = _ranked(others := ways_for(near))[0][1]
        if rival.real_cycles() * costs.OWN_KERNEL_GAIN + costs.CALL_CYCLES < winner.real_cycles():
            ways, winner = others, rival
    losers = functools.partial(_losers, ways)
    return [
        replace(call, losers=losers, flops=flops, flops_saved=flops - call.flops)
        if call.flops
        else call
        for call in winner.calls()
    ]


def _ranked(ways: Ways) -> list[tuple[str, Way]]:
    usable = [(name, way) for name, way in ways.items() if not isinstance(way, str)]
    return sorted(usable, key=lambda named: named[1].cycles)


def _losers(ways: Ways) -> str:
    (_, winner), *others = _ranked(ways)
    costs = ", ".join(f"{name} {way.cycles / winner.cycles:.2f}x" for name, way in others)
    refusals = [f"not {name}: {way}" for name, way in ways.items() if isinstance(way, str)]
    return "; ".join([f"over {costs}", *refusals] if others else refusals)


def direct_way(
    product: Product, a_order: Order, open_axis: int, planned: int, target: Target
) -> Way:
    loops, a, b, output = product
    if 0 in loops.sizes:  # Its result, if it has one, is 0.
        return Way(
            0, float, lambda: zero_calls(output, INT32 if a.dtype in BYTES else widened(a.dtype))
        )
    c_order = memory_order(output.fragment)
    if not output.fragment.stores:  # Results that are only reduced are best visited along columns.
        c_order = tuple(sorted(c_order, key=lambda axis: axis == loops.column))
    axes = loops.sizes, loops.batch, loops.rows, loops.sums, loops.column, loops.coordinates
    nest = Nest(*axes, a_order, memory_order(b), c_order, open_axis).with_samples(planned)
    choice = _best_direct(nest, target, a.dtype, b.is_fixed)
    return product_way(choice, loops.sizes[open_axis], a, b, output, b.is_fixed)


@remembered
def _best_direct(nest: Nest, target: Target, dtype: DType, b_is_fixed: bool) -> Choice:
    return cheapest(direct_schemes(nest, target, dtype), b_is_fixed)
