"""Rules for reductions, softmax, sorting and losses."""

import math
from collections.abc import Sequence
from typing import Any

from plait import ops
from plait.core.dtypes import BOOL, FLOATS, INT64, DType, widened
from plait.core.errors import Unsupported
from plait.core.layout import with_size
from plait.ops.checks import Tensor
from plait.pytorch.pointwise import log_sigmoid
from plait.pytorch.table import as_type, axis_of, rule
from plait.stored.sizes import larger

_NONE, _MEAN = 0, 1  # ATen's codes for a loss's reduction.


def _axes(x: Tensor, dim: Any) -> tuple[int, ...]:
    """No axis, or an empty list of them, means all."""
    given = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return tuple(axis_of(own, x) for own in given) if x.shape else ()


def _reduced(x: Tensor, kind: str, dim: Any, keepdim: bool) -> Tensor:
    return ops.reduce(x, kind, axes=_axes(x, dim), keepdims=keepdim)


@rule()
def _sum(x: Tensor, dtype: DType, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduced(as_type(x, dtype), "sum", dim, keepdim)


@rule()
def _mean(x: Tensor, dtype: DType, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduced(as_type(x, dtype), "mean", dim, keepdim)


@rule()
def _prod(x: Tensor, dtype: DType, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduced(as_type(x, dtype), "product", dim, keepdim)


def _logical(kind: str) -> None:
    @rule(kind)
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return as_type(x, BOOL) if dim == [] else _reduced(x, kind, dim, keepdim)


def _extreme(kind: str) -> None:
    @rule(f"a{kind}")
    def over_axes(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        """Ties share the gradient."""
        fixed = ops.stop_gradient(x)
        top = _reduced(fixed, kind, dim, keepdim)
        if x.dtype not in FLOATS:
            return top
        wins = ops.equal(fixed, _reduced(fixed, kind, dim, True))
        share = wins / ops.maximum(_reduced(wins, "sum", dim, True), 1).astype(widened(x.dtype))
        zeros = ops.where(wins & ops.equal(x - fixed, 0), x - fixed, 0)
        return top + _reduced(as_type(zeros, share.dtype) * share, "sum", dim, keepdim).astype(
            x.dtype
        )

    @rule(f"arg{kind}")
    def position(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
        return ops.reduce_positions(x, kind, axes=_axes(x, dim), keepdims=keepdim)

    @rule(kind)
    def either(
        x: Tensor, dtype: DType, dim: Any = None, keepdim: bool = False, other: Tensor = None
    ) -> Any:
        if other is not None:
            return getattr(ops, f"{kind}imum")(as_type(x, dtype), as_type(other, dtype))
        if dim is None:
            return over_axes(x)
        return _reduced(x, kind, dim, keepdim), position(x, dim, keepdim)


_logical("any")
_logical("all")
_extreme("max")
_extreme("min")


@rule(kind="promoting")
def _var_mean(
    x: Tensor, dim: Any = None, unbiased: bool = True, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    count = math.prod(x.shape[axis] for axis in _axes(x, dim))
    apart = x - _reduced(x, "mean", dim, True)
    freedom = larger(count - (int(unbiased) if correction is None else correction), 0)
    return _reduced(apart * apart, "sum", dim, keepdim) / freedom, _reduced(x, "mean", dim, keepdim)


def _root(variance: Tensor) -> Tensor:
    """At 0 its gradient is 0."""
    is_zero = ops.equal(variance, 0)
    return ops.where(is_zero, 0, ops.sqrt(ops.where(is_zero, 1, variance)))


def _spread(name: str) -> None:
    @rule(name, kind="promoting")
    def spread(
        x: Tensor,
        dim: Any = None,
        unbiased: bool = True,
        correction: Any = None,
        keepdim: bool = False,
    ) -> Any:
        variance, mean = _var_mean(x, dim, unbiased, correction, keepdim)
        y = variance if name == "var" else _root(variance)
        return (y, mean) if name == "std_mean" else y


_spread("var")
_spread("std")
_spread("std_mean")


@rule("linalg_vector_norm", "norm", kind="promoting")
def _norm(
    x: Tensor, ord: Any = None, p: Any = None, dim: Any = None, keepdim: bool = False
) -> Tensor:
    order = next(own for own in (ord, p, 2) if own is not None)
    if order not in (1, 2):
        raise Unsupported(f"of order {order}")
    return _reduced(x, f"l{int(order)}", dim, keepdim)


@rule(kind="promoting")
def _logsumexp(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    top = _reduced(ops.stop_gradient(x), "max", dim, True)
    top = ops.where(abs(top) < math.inf, top, 0)
    y = ops.log(_reduced(ops.exp(x - top), "sum", dim, keepdim))
    return y + top.reshape(y.shape)


@rule()
def _cumsum(x: Tensor, dim: int, dtype: DType) -> Tensor:
    return ops.cumsum(as_type(x, dtype), axis=dim) if x.shape else x


def _softmax_rule(names: Sequence[str], algorithm: str) -> None:
    @rule(*names)
    def softmax(x: Tensor, dim: int, dtype: DType, half_to_float: bool = False) -> Tensor:
        rows = as_type(x if x.shape else x.reshape(1), dtype)
        y = ops.softmax(rows, axis=dim, algorithm=algorithm)
        return y if x.shape else y.reshape(())


_softmax_rule(["softmax", "_softmax"], "accurate")
_softmax_rule(["log_softmax", "_log_softmax"], "log")


@rule()
def _topk(x: Tensor, k: Any, dim: int, largest: bool, sorted: bool) -> Any:
    return ops.top_k(x, k, axis=dim, largest=largest)


@rule()
def _sort(x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> Any:
    return ops.top_k(x, x.shape[dim] if x.shape else 1, axis=dim, largest=descending)


def _finished(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@rule(kind="promoting")
def _mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _finished(ops.power(x - target, 2), reduction)


@rule(kind="promoting")
def _huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    error = abs(x - target)
    return _finished(
        ops.where(error < delta, error * error / 2, (error - delta / 2) * delta), reduction
    )


@rule(kind="promoting")
def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return (
        _huber_loss(x, target, reduction, beta) / beta
        if beta
        else _finished(abs(x - target), reduction)
    )


@rule(kind="promoting")
def _binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor, pos_weight: Tensor, reduction: int
) -> Tensor:
    surprise = -log_sigmoid(x)
    surprise = surprise if pos_weight is None else surprise * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * x + surprise
    return _finished(losses if weight is None else losses * weight, reduction)


@rule("nll_loss_nd", "nll_loss", "nll_loss2d")
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor, reduction: int, ignore_index: Any
) -> Tensor:
    axis, labels = min(len(x.shape) - 1, 1), as_type(target, INT64)
    counts = ops.not_equal(labels, ignore_index)
    labels = ops.where(counts, labels, 0)
    picked = ops.gather(x, labels.reshape(with_size(x.shape, axis, 1)), axis=axis)
    weights = counts.astype(x.dtype) * (1 if weight is None else ops.take(weight, labels))
    losses = ops.where(counts, -picked.reshape(labels.shape) * weights, 0)
    return losses.sum() / weights.sum() if reduction == _MEAN else _finished(losses, reduction)
