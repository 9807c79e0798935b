"""Convolution, batch norm, LRN and dropout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait import ops
from plait.core.errors import InvalidArgument
from plait.core.layout import ceil_div
from plait.graph.state import State
from plait.nn import Parameter
from plait.nn.noise import next_draw
from plait.nn.normalization import learning_batch_norm
from plait.onnx.reading.table import NodeContext, Readers, traced
from plait.ops.checks import Tensor

reads = Readers()
AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
Ints = Sequence[int] | None


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


class WindowAttributes(NamedTuple):
    """The attributes that convolution and pooling share."""

    kernel_shape: Any = None
    auto_pad: str = "NOTSET"
    dilations: Ints = None
    pads: Ints = None
    strides: Ints = None

    def geometry(self, sizes: Sequence[int]) -> tuple[list[int], list[int], list[tuple[int, int]]]:
        """The stride, dilation and padding of each axis."""
        rank = len(sizes)
        steps, gaps = (list(given or [1] * rank) for given in (self.strides, self.dilations))
        if not self.auto_pad.startswith("SAME"):
            pads = self.pads if self.pads and self.auto_pad != "VALID" else [0] * (2 * rank)
            return steps, gaps, list(zip(pads[:rank], pads[rank:], strict=True))
        axes = zip(sizes, self.kernel_shape, steps, gaps, strict=True)
        totals = (max((ceil_div(n, s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes)
        return steps, gaps, [_halves(total, self.auto_pad) for total in totals]


def _window_of(w: Tensor, kernel_shape: Ints = None, **others: Any) -> WindowAttributes:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise InvalidArgument(f"kernel_shape is {kernel_shape}, and the filter has shape {w.shape}")
    return WindowAttributes(w.shape[2:], **others)


@reads("Conv", extra=WindowAttributes._fields, auto_pad=AUTO_PADS)
def conv(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int = 1, **window: Any) -> Tensor:
    stride, dilation, padding = _window_of(w, **window).geometry(x.shape[2:])
    return ops.conv(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=group)


@reads("ConvTranspose", extra=WindowAttributes._fields, auto_pad=AUTO_PADS)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **window: Any,
) -> Tensor:
    sizes, kernel = x.shape[2:], w.shape[2:]
    plain = auto_pad if auto_pad == "VALID" else "NOTSET"
    stride, dilation, cuts = _window_of(w, auto_pad=plain, **window).geometry(sizes)
    extra = output_padding or [0] * len(sizes)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [n * s for n, s in zip(sizes, stride, strict=True)]
        axes = zip(sizes, kernel, stride, dilation, extra, wanted[-len(sizes) :], strict=True)
        totals = ((n - 1) * s + (k - 1) * d + 1 + e - m for n, k, s, d, e, m in axes)
        cuts = [_halves(total, auto_pad) if total > 0 else (0, total) for total in totals]
    # `output_padding` first shortens the cut at the end. The rest of it is added as zeros.
    ends = [after - e for (_, after), e in zip(cuts, extra, strict=True)]
    padding = [(before, max(end, 0)) for (before, _), end in zip(cuts, ends, strict=True)]
    added = [max(-end, 0) for end in ends]
    settings: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    if all(e < s for e, s in zip(added, stride, strict=True)):
        return ops.conv_transpose(x, w, bias, output_padding=added, groups=group, **settings)
    y = ops.pad(ops.conv_transpose(x, w, groups=group, **settings), [(0, e) for e in added])
    return y if bias is None else y + ops.reshape(bias, (-1, *[1] * len(sizes)))


@reads("BatchNormalization")
def batch_norm(
    site: NodeContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    """Trains like `nn.BatchNorm`, unless the scale and bias are frozen or constant."""
    running, mode = ops.Statistics(mean, variance), "spatial" if spatial else "per_activation"
    parameters = [p for p in (scale, bias) if isinstance(p, Parameter)]
    is_layer = parameters and all(isinstance(s, State) for s in running)
    if site.training and is_layer and not (training_mode and all(p.frozen for p in parameters)):
        settings: dict[str, Any] = {"momentum": 1 - momentum, "eps": epsilon, "mode": mode}
        y = learning_batch_norm(x, scale, bias, running, counter=None, **settings)
        return y, *map(traced, running)
    scale, bias, *given = (
        ops.cast(p, "float32") if p.dtype.itemsize == 2 else p for p in (scale, bias, *running)
    )
    stats = None if training_mode else ops.Statistics(*given)
    y, batch = ops.batch_norm(x, scale, bias, eps=epsilon, mode=mode, stats=stats)
    if not training_mode:
        return y
    # ONNX's own update takes the variance with divisor n.
    return y, *(
        ops.multiply(old, momentum) + ops.cast(new, old.dtype) * (1 - momentum)
        for old, new in zip(running, batch, strict=True)
    )


@reads("LRN")
def lrn(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    return ops.lrn(x, size=size, alpha=alpha, beta=beta, k=bias)


@reads("Dropout", static=[1, 2])
def dropout(
    site: NodeContext,
    x: Tensor,
    share: Any = None,
    always: Any = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> Any:
    """Drops only in training passes. `always`, the node's training_mode, is ignored."""
    keep = 1 - (ratio if share is None else share.item())
    mask = np.broadcast_to(np.ones((), x.dtype if site.opset < 10 else bool), x.shape)
    if not site.training or keep == 1:
        return x, mask
    return ops.dropout(x, keep=keep, **next_draw(site.random)), None
