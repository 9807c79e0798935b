"""Activations, arithmetic and products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plait import ops
from plait.core.dtypes import FLOATS
from plait.onnx.reading.table import Readers, traced
from plait.ops.checks import Tensor

reads = Readers()
_PLAIN: dict[str, Callable[..., Any]] = {
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Tanh": ops.tanh,
    "Abs": ops.absolute,
    "Exp": ops.exp,
    "Log": ops.log,
    "Sqrt": ops.sqrt,
    "Erf": ops.erf,
    "Sin": ops.sin,
    "Cos": ops.cos,
    "Neg": ops.negative,
    "Reciprocal": lambda x: ops.divide(1, x),
    "Add": ops.add,
    "Sub": ops.subtract,
    "Mul": ops.multiply,
    "MatMul": ops.matmul,
    "Sum": lambda *xs: functools.reduce(ops.add, xs),
    "Min": lambda *xs: functools.reduce(ops.minimum, xs),
    "Max": lambda *xs: functools.reduce(ops.maximum, xs),
    "Mean": lambda *xs: ops.divide(functools.reduce(ops.add, xs), len(xs)),
    "GlobalAveragePool": ops.global_avg_pool,
    "GlobalMaxPool": ops.global_max_pool,
}
reads.plain(_PLAIN)


@reads("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clipped_relu(ops.multiply(x, alpha) + beta, ceiling=1)


@reads("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.where(traced(x) > 0, x, ops.multiply(x, ops.broadcast_to(slope, x.shape)))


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
    if is_known and x.dtype in FLOATS and low == 0 < high < math.inf:
        return ops.clipped_relu(x, ceiling=np.asarray(high).item())
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@reads("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(exponent, np.ndarray) and exponent.shape == () and exponent in range(1, 9):
        return ops.power(x, int(exponent))
    return ops.power(x, traced(exponent).astype(x.dtype))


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


reads("HardSwish")(lambda x: ops.multiply(x, hard_sigmoid(x, alpha=1 / 6)))
