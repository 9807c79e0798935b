"""The matrix product as a direct nest, with vectors along whichever side is estimated faster."""

from plait.backends.cpu.jit.targets import Target
from plait.backends.cpu.kernels.calls import Call, Output
from plait.backends.cpu.kernels.direct import Coordinate, Nest
from plait.backends.cpu.kernels.nests import (
    Affine,
    Candidate,
    cheapest_calls,
    direct_candidate,
    memory_order,
    output_order,
    reindexed,
    reindexed_output,
)
from plait.graph.tasks import Fragment, Task


def matmul_calls(task: Task, output: Output, target: Target) -> list[Call]:
    left, right = task.operands
    sizes = (*output.shape, left.shape[-1])
    *batch, m, n, k = range(len(sizes))

    def plain(*axes: int) -> list[Affine]:
        return [(0, {axis: 1}) for axis in (*batch, *axes)]

    def candidate(
        a: Fragment, a_axes: tuple[int, int], b: Fragment, b_axes: tuple[int, int], row: int
    ) -> Candidate:
        column = m + n - row
        coordinates = tuple(Coordinate(sizes[x], 0, ((x, 1),)) for x in (*batch, *a_axes))
        b, c = reindexed(b, sizes, plain(*b_axes)), reindexed_output(output, sizes, plain(m, n))
        orders = memory_order(a), memory_order(b), output_order(c, column)
        nest = Nest(sizes, tuple(batch), (row,), (k,), column, coordinates, *orders)
        return direct_candidate(nest, a, b, c, target)

    return cheapest_calls(
        [candidate(left, (m, k), right, (k, n), m), candidate(right, (k, n), left, (m, k), n)]
    )
