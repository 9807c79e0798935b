"""The matrix product as a direct nest, with vectors along whichever side is estimated faster."""

from plait.backends.contractions import matrix_product
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.nests import Ways, cheapest_calls, direct_candidate
from plait.backends.cpu.kernels.words import factors
from plait.backends.output import Outlet
from plait.graph.tasks import FusedTask, memory_order


def matmul_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    (left, right), ways = factors(task.operands, target), Ways()
    for side, turned in ("columns", False), ("rows", True):
        product = matrix_product(left, right, output, turned=turned)
        ways[f"vectors across {side}"] = direct_candidate(product, memory_order(product.a), target)
    return cheapest_calls(ways)
