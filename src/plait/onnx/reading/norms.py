"""The norms that work on each sample by itself."""

from collections.abc import Callable
from typing import Any

from plait import ops
from plait.core.dtypes import widened
from plait.onnx.reading.logic import cast
from plait.onnx.reading.table import NodeContext, Readers, axis_of, traced
from plait.ops.checks import Tensor

reads = Readers()


def _over_last_axes(
    norm: Callable[..., Tensor], x: Tensor, axis: int, eps: float, *parameters: Tensor
) -> Tensor:
    """The scale and the bias broadcast to x. Unless they differ from row to row, they are fused."""
    first = axis_of(axis, len(x.shape))
    axes, shape = tuple(range(first, len(x.shape))), x.shape[first:]
    if all(p.dtype == x.dtype and set(p.shape[: -len(shape)]) <= {1} for p in parameters):
        rows = (p if p.shape == shape else _as_row(p, shape) for p in parameters)
        return norm(x, *rows, axis=axes, eps=eps)
    scale, *bias = parameters
    return sum(bias, norm(x, axis=axes, eps=eps).astype(scale.dtype) * scale)


def _as_row(parameter: Tensor, shape: tuple[int, ...]) -> Tensor:
    return ops.broadcast_to(ops.reshape(parameter, parameter.shape[-len(shape) :]), shape)


@reads("LayerNormalization")
def layer_norm(
    site: NodeContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    y = _over_last_axes(ops.layer_norm, x, axis, epsilon, scale, *([] if bias is None else [bias]))
    if site.outputs == 1:
        return y
    wide, axes = traced(x).astype(widened(x.dtype)), tuple(range(y.ndim)[axis:])
    statistics = wide.mean(axes, keepdims=True), ops.rsqrt(wide.var(axes, keepdims=True) + epsilon)
    return y, *(cast(value, to=stash_type) for value in statistics)


@reads("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return _over_last_axes(ops.rms_norm, x, axis, epsilon, scale)


@reads("GroupNormalization")
def group_norm(
    site: NodeContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """Before opset 21, the scale and the bias have one value for each group."""
    if site.opset < 21 and scale.shape == (num_groups,):
        members = num_groups, x.shape[1] // num_groups
        scale, bias = (ops.broadcast_to(p[:, None], members).flatten() for p in (scale, bias))
    return ops.group_norm(x, scale, bias, groups=num_groups, eps=epsilon)


@reads("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    """`ops.instance_norm` would refuse maps of one element, which ONNX allows."""
    return ops.group_norm(x, scale, bias, groups=x.shape[1], eps=epsilon)


@reads("LpNormalization")
def lp_normalize(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = ops.vector_norm(x, order=p, axes=axis, keepdims=True)
    return ops.divide(x, ops.where(norm == 0, 1, norm))
