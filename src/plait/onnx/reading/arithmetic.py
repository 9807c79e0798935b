"""Activations, arithmetic, products and reductions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plait import ops
from plait.graph import views
from plait.graph.kinds import cast
from plait.graph.trace import current, record
from plait.onnx.reading.table import NodeContext, Readers, axis_of
from plait.ops.checks import Tensor
from plait.ops.elementary import Erf, Power
from plait.ops.learned import Prelu

reads = Readers()
_PLAIN: dict[str, Callable[..., Any]] = {
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Tanh": ops.tanh,
    "Abs": ops.absolute,
    "Exp": ops.exp,
    "Log": ops.log,
    "Sqrt": ops.sqrt,
    "Erf": lambda x: record(Erf(), x),
    "Neg": lambda x: ops.multiply(x, -1),
    "Reciprocal": lambda x: ops.divide(1, x),
    "Add": ops.add,
    "Sub": ops.subtract,
    "Mul": ops.multiply,
    "Div": ops.divide,
    "MatMul": ops.matmul,
    "Sum": lambda *xs: functools.reduce(ops.add, xs),
    "Min": lambda *xs: functools.reduce(ops.minimum, xs),
    "Max": lambda *xs: functools.reduce(ops.maximum, xs),
    "Mean": lambda *xs: ops.divide(functools.reduce(ops.add, xs), len(xs)),
    "GlobalAveragePool": ops.global_avg_pool,
    "GlobalMaxPool": ops.global_max_pool,
}
_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "max", "ReduceMin": "min"}


def _without_attributes(function: Callable[..., Any], *inputs: Tensor) -> Any:
    """Hides the function's keywords, such as `out`, which would count as attributes."""
    return function(*inputs)


@reads("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clipped_relu(ops.multiply(x, alpha) + beta, ceiling=1)


@reads("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return record(Prelu(), x, views.broadcast(current().value_of(slope, "PRelu"), x.shape))


@reads("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.leaky_relu(x, slope=alpha)


@reads("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elu(x, coefficient=alpha)


@reads("Gelu", approximate=("none", "tanh"))
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate=approximate)


@reads("Clip")
def clip(
    x: Tensor, low: Tensor = None, high: Tensor = None, *, min: Any = None, max: Any = None
) -> Tensor:
    low, high = min if low is None else low, max if high is None else high
    is_known = all(isinstance(limit, float | np.ndarray) for limit in (low, high))
    if is_known and low == 0 < high < math.inf:
        return ops.clipped_relu(x, ceiling=np.asarray(high).item())
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@reads("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    base = current().value_of(x, "Pow")
    if isinstance(exponent, np.ndarray) and exponent.shape == () and exponent in range(1, 9):
        return base ** int(exponent)
    return record(Power(), base, cast(current().value_of(exponent, "Pow"), base.dtype))


def _softmax(algorithm: str, site: NodeContext, x: Tensor, *, axis: int | None = None) -> Tensor:
    """Before opset 13, a softmax is over all the axes from `axis` on."""
    is_old, shape = site.opset < 13, x.shape
    first = axis_of((1 if is_old else -1) if axis is None else axis, len(shape))
    if first == 1:
        return ops.softmax(x, mode="instance" if is_old else "channel", algorithm=algorithm)
    end = len(shape) if is_old else first + 1
    grouped = [math.prod(sizes) for sizes in (shape[:first], shape[first:end], shape[end:])]
    return ops.reshape(ops.softmax(ops.reshape(x, grouped), algorithm=algorithm), shape)


@reads("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Tensor:
    if transA and (rank := len(a.shape)) > 1:
        a = ops.transpose(a, (*range(rank - 2), rank - 1, rank - 2))
    if 0 in b.shape:
        y = ops.matmul(a, ops.transpose(b) if transB else b)
    else:
        y = ops.linear(a, b if transB else ops.transpose(b))
    y = y if alpha == 1 else y * alpha
    return y if c is None or not beta else y + (c if beta == 1 else ops.multiply(c, beta))


def _reduce(
    kind: str,
    x: Tensor,
    listed: Any = None,
    *,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    given = axes if listed is None else listed
    chosen = sorted({axis_of(axis, len(x.shape)) for axis in (() if given is None else given)})
    if not chosen and noop_with_empty_axes:
        return x
    return ops.reduce(x, kind, axes=chosen or None, keepdims=bool(keepdims))


for _name, _function in _PLAIN.items():
    reads(_name)(functools.partial(_without_attributes, _function))
for _name, _kind in _REDUCTIONS.items():
    reads(_name, static=[1])(functools.partial(_reduce, _kind))
reads("Softmax")(functools.partial(_softmax, "accurate"))
reads("LogSoftmax")(functools.partial(_softmax, "log"))
reads("HardSwish")(lambda x: ops.multiply(x, hard_sigmoid(x, alpha=1 / 6)))
