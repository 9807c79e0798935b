"""Turning each kind of task into launches."""

import math
from dataclasses import replace

from plait.backends.contractions import Product, matrix_product
from plait.backends.correlation import GROUP, INPUT, OUTPUT, problems_of
from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.attention import attention_launches
from plait.backends.gpu.kernels.blocking import VECTOR, Unit, stored_type
from plait.backends.gpu.kernels.builder import Builder, Launch, Val
from plait.backends.gpu.kernels.chains import chain_launches
from plait.backends.gpu.kernels.cumsum import cumsum_launches
from plait.backends.gpu.kernels.lookups import lookup_launches, scatter_launches
from plait.backends.gpu.kernels.pool import channel_launches, pool_launches
from plait.backends.gpu.kernels.product import product_launches
from plait.backends.gpu.kernels.stream import elementwise, finish, stream
from plait.backends.gpu.kernels.tiles import Site, load
from plait.backends.output import Outlet
from plait.core.dtypes import HALVES
from plait.core.layout import channels_last, round_up
from plait.graph.formula import identity
from plait.graph.tasks import Fragment, FusedTask, memory_order
from plait.graph.tensors import Tensor
from plait.ops.attention_passes import AttentionPass
from plait.ops.conv_passes import FEW_CHANNELS, ConvBackwardFilter, ConvPass, filter_order
from plait.ops.cumsum import Cumsum
from plait.ops.lookups import Gather, ScatterSum
from plait.ops.lrn import ChannelSums
from plait.ops.matmul import Matmul
from plait.ops.pool import OnMaps
from plait.ops.sorting import Merge

# With this many output positions, it pays to put a filter's channels innermost first.
_MANY_POSITIONS = 1024


def _staged(chip: Chip, w: Fragment) -> tuple[Fragment, list[Launch]]:
    """The filter with its channels innermost, and the launches that copy it if it needs any."""
    if stored_type(w) is None or memory_order(w)[-1] < 2:
        return w, []
    (given,) = w.reads
    copy = Tensor.dense(w.shape, given.dtype, filter_order(len(w.shape)))
    copying = Outlet(Fragment(w.shape, identity(given.dtype), (given,), (copy,)))
    return replace(w, reads=(copy,)), elementwise(chip, copying, "filter copy")


def _is_worth_padding(product: Product, mode: str, chip: Chip) -> bool:
    a, channels = product.a, product.a.shape[1]
    is_ragged = product.loops.sizes[GROUP] == 1 and channels > 1 and channels % VECTOR > 0
    is_half = (dtype := Unit.of(product, mode, chip).dtype) in HALVES and stored_type(a) == dtype
    return is_ragged and is_half and math.prod(a.shape) >= _MANY_POSITIONS * channels


def _padded(chip: Chip, a: Fragment) -> tuple[Fragment, list[Launch]]:
    """A copy with whole vectors of channels, such as a photo's three colours and a zero."""
    (given,), (images, channels, *places) = a.reads, a.shape
    shape, order = (images, round_up(channels, VECTOR), *places), channels_last(len(a.shape))
    copy = Tensor.dense(shape, given.dtype, order)

    def real(k: Builder, site: Site) -> list[Val]:
        return [load(k, site.limited(k.index(site.index[1]) < channels), given, whole=True)]

    copying = Outlet(Fragment(shape, identity(given.dtype), (), (copy,)))
    return Fragment(shape, a.formula, (copy,)), stream(chip, copying, order, real, "padded copy")


def _with_channels(product: Product, a: Fragment) -> Product:
    """The same product, of an A with more channels."""
    loops, channels = product.loops, a.shape[1]
    sizes = tuple(channels if axis == INPUT else size for axis, size in enumerate(loops.sizes))
    image, channel, *others = loops.coordinates
    coordinates = image, channel._replace(size=channels), *others
    return product._replace(loops=replace(loops, sizes=sizes, coordinates=coordinates), a=a)


def _conv_launches(chip: Chip, task: FusedTask, output: Outlet) -> list[Launch]:
    assert isinstance(task.op, ConvPass)
    (problems, a, b), launches = problems_of(task), list[Launch]()
    for_filter, mode = isinstance(task.op, ConvBackwardFilter), task.op.geometry.math
    if not for_filter and math.prod(output.shape) >= _MANY_POSITIONS * output.shape[1]:
        b, launches = _staged(chip, b)
    products = []
    for problem in problems:
        # Groups of a few channels would leave a matrix instruction nearly empty.
        is_thin = problem.groups > 1 and problem.inputs * problem.outputs < FEW_CHANNELS
        products.append(problem.product(a, b, output, GROUP if is_thin else OUTPUT, for_filter))
    if products and _is_worth_padding(products[0], mode, chip):
        a, copying = _padded(chip, a)
        products = [_with_channels(product, a) for product in products]
        launches += copying
    for product in products:
        launches += product_launches(chip, product, mode, INPUT)
    return launches


def _matmul_launches(chip: Chip, task: FusedTask, output: Outlet) -> list[Launch]:
    left, right = task.operands
    return product_launches(chip, matrix_product(left, right, output), "default", None)


_FAMILIES = {
    ConvPass: _conv_launches,
    Matmul: _matmul_launches,
    OnMaps: pool_launches,
    ChannelSums: channel_launches,
    Gather: lookup_launches,
    Merge: lookup_launches,
    ScatterSum: scatter_launches,
    Cumsum: cumsum_launches,
    AttentionPass: attention_launches,
}


def lower(task: FusedTask, chip: Chip) -> list[Launch]:
    output = Outlet.of(task)
    if task.chain:
        return chain_launches(chip, task, output)
    if task.op is None:
        launches = elementwise(chip, output)
    else:
        family = next(kind for kind in _FAMILIES if isinstance(task.op, kind))
        launches = _FAMILIES[family](chip, task, output)
    return launches + finish(chip, output, task.reduction) if task.reduction else launches
