"""Turning each kind of task into launches."""

from plait.backends.contractions import matrix_product
from plait.backends.correlation import GROUP, INPUT, OUTPUT, problems_of
from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Launch
from plait.backends.gpu.kernels.pool import channel_launches, pool_launches
from plait.backends.gpu.kernels.product import product_launches
from plait.backends.gpu.kernels.stream import elementwise, finish
from plait.backends.output import Output
from plait.graph.tasks import Task
from plait.ops.conv_passes import FEW_CHANNELS, ConvBackwardFilter, ConvPass
from plait.ops.lrn import ChannelSums
from plait.ops.matmul import Matmul
from plait.ops.pool import OnMaps


def _conv_launches(chip: Chip, task: Task, output: Output) -> list[Launch]:
    assert isinstance(task.op, ConvPass)
    (problems, a, b), launches = problems_of(task), []
    for problem in problems:
        # Groups of a few channels would leave a matrix instruction nearly empty.
        is_thin = problem.groups > 1 and problem.inputs * problem.outputs < FEW_CHANNELS
        column, for_filter = GROUP if is_thin else OUTPUT, isinstance(task.op, ConvBackwardFilter)
        product = problem.product(a, b, output, column, for_filter)
        launches += product_launches(chip, product, task.op.geometry.math, INPUT)
    return launches


def _matmul_launches(chip: Chip, task: Task, output: Output) -> list[Launch]:
    left, right = task.operands
    return product_launches(chip, matrix_product(left, right, output), "default", None)


_FAMILIES = {
    ConvPass: _conv_launches,
    Matmul: _matmul_launches,
    OnMaps: pool_launches,
    ChannelSums: channel_launches,
}


def lower(task: Task, chip: Chip) -> list[Launch]:
    output = Output.of(task)
    if task.op is None:
        launches = elementwise(chip, output)
    else:
        family = next(kind for kind in _FAMILIES if isinstance(task.op, kind))
        launches = _FAMILIES[family](chip, task, output)
    return launches + finish(chip, output, task.reduction) if task.reduction else launches
