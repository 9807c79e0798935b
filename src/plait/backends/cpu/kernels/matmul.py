"""The matrix product as a direct nest, with vectors along whichever side is estimated faster."""

import math

from plait.backends.contractions import matrix_product
from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels import costs
from plait.backends.cpu.kernels.calls import Call
from plait.backends.cpu.kernels.nests import Ways, cheapest_calls, direct_way
from plait.backends.cpu.kernels.words import factors
from plait.backends.output import Outlet
from plait.graph.tasks import FusedTask, memory_order


def matmul_calls(task: FusedTask, output: Outlet, target: Target) -> list[Call]:
    left, right = factors(task.operands, target)
    # Samples are outermost in memory. They are a layer's rows, and the terms of its gradient's sum.
    outer = memory_order(left)[0]
    open_axis, samples = outer + (outer == len(left.shape) - 1), left.shape[outer]

    def ways_for(planned: int) -> Ways:
        ways = Ways()
        for side, turned in ("columns", False), ("rows", True):
            product = matrix_product(left, right, output, turned=turned)
            way = direct_way(product, memory_order(product.a), open_axis, planned, target)
            ways[f"vectors across {side}"] = way
        return ways

    usual = costs.USUAL_ROWS if samples > costs.FEW_ROWS else costs.USUAL_SAMPLES
    return cheapest_calls(ways_for, samples, 2 * math.prod(output.shape) * left.shape[-1], usual)
