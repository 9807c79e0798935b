"""Turning each kind of task into launches."""

import math
from dataclasses import replace

from plait.backends.contractions import matrix_product
from plait.backends.correlation import GROUP, INPUT, OUTPUT, problems_of
from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Launch
from plait.backends.gpu.kernels.pool import channel_launches, pool_launches
from plait.backends.gpu.kernels.product import product_launches, stored_type
from plait.backends.gpu.kernels.stream import elementwise, finish
from plait.backends.output import Output
from plait.backends.spaces import memory_order
from plait.graph.formula import identity
from plait.graph.tasks import Fragment, Task
from plait.graph.tensors import Tensor
from plait.ops.conv_passes import FEW_CHANNELS, ConvBackwardFilter, ConvPass, filter_order
from plait.ops.lrn import ChannelSums
from plait.ops.matmul import Matmul
from plait.ops.pool import OnMaps

# With this many output positions, it pays to put a filter's channels innermost first.
_MANY_POSITIONS = 1024


def _staged(chip: Chip, w: Fragment) -> tuple[Fragment, list[Launch]]:
    if stored_type(w) is None or memory_order(w)[-1] < 2:
        return w, []
    (given,) = w.reads
    copy = Tensor.dense(w.shape, given.dtype, filter_order(len(w.shape)))
    copying = Output(Fragment(w.shape, identity(given.dtype), (given,), (copy,)))
    return replace(w, reads=(copy,)), elementwise(chip, copying, "filter copy")


def _conv_launches(chip: Chip, task: Task, output: Output) -> list[Launch]:
    assert isinstance(task.op, ConvPass)
    (problems, a, b), launches = problems_of(task), list[Launch]()
    for_filter = isinstance(task.op, ConvBackwardFilter)
    if not for_filter and math.prod(output.shape) >= _MANY_POSITIONS * output.shape[1]:
        b, launches = _staged(chip, b)
    for problem in problems:
        # Groups of a few channels would leave a matrix instruction nearly empty.
        is_thin = problem.groups > 1 and problem.inputs * problem.outputs < FEW_CHANNELS
        product = problem.product(a, b, output, GROUP if is_thin else OUTPUT, for_filter)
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
