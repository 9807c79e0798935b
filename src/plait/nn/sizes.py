"""The size that a convolution gives, and the options that give a wanted size."""

import itertools
import math
from typing import Any, NamedTuple

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape
from plait.ops.checks import Padding, PerAxis
from plait.ops.conv_passes import Geometry


def _rank(who: str, *values: Any, default: int = 1) -> int:
    rank = next((len(value) for value in values if isinstance(value, tuple | list)), default)
    return options.integer(who, "the number of spatial axes", rank, 1, 3)


def kernel_sizes(who: str, kernel: PerAxis) -> Shape:
    """A layer's kernel. One integer means 2-D; a tuple gives 1 to 3 spatial axes."""
    return options.integers(who, "kernel", kernel, _rank(who, kernel, default=2))


def output_size(
    size: PerAxis,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> Any:
    """The spatial size after a convolution, or after pooling without `ceil_mode`.

    It is one integer if `size` and `kernel` are, and otherwise a tuple.
    """
    who = "output_size"
    rank = _rank(who, size, kernel)
    x = (1, 1, *options.integers(who, "size", size, rank))
    w = (1, 1, *options.integers(who, "kernel", kernel, rank))
    geometry = Geometry.checked(who, rank, stride, padding, dilation, 1, False, "default")
    if options.flag(who, "transposed", transposed):
        sizes = geometry.transposed(who, output_padding).transposed_shape(who, x, w)[2:]
    elif any(options.integers(who, "output_padding", output_padding, rank, least=0)):
        raise InvalidArgument(f"{who}: output_padding needs transposed=True")
    else:
        sizes = geometry.output_shape(who, x, w)[2:]
    return sizes if any(isinstance(n, tuple | list) for n in (size, kernel)) else sizes[0]


class _Extent(NamedTuple):
    """The options of one axis. The order of the fields sorts the plainest first."""

    dilation: int
    stride: int
    output_padding: int
    padding: int


def _axis_options(
    size: int, wanted: int, kernel: int, transposed: bool, strides: int, dilations: int
) -> list[_Extent]:
    found = []
    most_dilation = dilations if kernel > 1 else 1
    for d, s in itertools.product(range(1, most_dilation + 1), range(1, strides + 1)):
        reach = (kernel - 1) * d + 1
        if transposed:
            # wanted = (size - 1) s + reach - 2 padding + output_padding
            spare = (size - 1) * s + reach - wanted
            extras = (extra for extra in range(s) if (spare + extra) % 2 == 0)
            pairs = [(extra, (spare + extra) // 2) for extra in extras]
        else:
            # 0 <= size + 2 padding - reach - (wanted - 1) s < s
            lacking = (wanted - 1) * s + reach - size
            pairs = [(0, both // 2) for both in range(lacking, lacking + s) if both % 2 == 0]
        # With more padding, some windows would hold nothing but padding.
        found += [_Extent(d, s, extra, padding) for extra, padding in pairs if 0 <= padding < reach]
    return sorted(found)


def find_options(
    size: PerAxis,
    wanted: PerAxis,
    kernel: PerAxis,
    *,
    transposed: bool = False,
    max_stride: int = 4,
    max_dilation: int = 4,
) -> list[dict[str, Any]]:
    """Every stride, padding and dilation that turns `size` into `wanted`, the plainest first.

    Each is a dict of keywords for `nn.Conv` or, with `output_padding` too, `nn.ConvTranspose`.
    """
    who, given = "find_options", {"size": size, "wanted": wanted, "kernel": kernel}
    rank = _rank(who, *given.values())
    limits = (
        options.flag(who, "transposed", transposed),
        options.integer(who, "max_stride", max_stride, most=64),
        options.integer(who, "max_dilation", max_dilation, most=64),
    )
    columns: list[Shape] = [options.integers(who, name, n, rank) for name, n in given.items()]
    axes = [_axis_options(n, m, f, *limits) for n, m, f in zip(*columns, strict=True)]
    options.integer(who, "the number of answers", math.prod(map(len, axes)), 0, 100_000)
    is_one = not any(isinstance(n, tuple | list) for n in given.values())
    names = ["stride", "padding", "dilation", *["output_padding"] * transposed]
    answers = sorted(
        itertools.product(*axes), key=lambda row: list(map(sum, zip(*row, strict=True)))
    )
    return [
        {n: getattr(row[0], n) if is_one else tuple(getattr(a, n) for a in row) for n in names}
        for row in answers
    ]
