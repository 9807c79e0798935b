"""Normalising layers."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait import ops
from plait.core import options
from plait.core.dtypes import FLOAT64, as_float_dtype, widened
from plait.graph import trace
from plait.graph.kinds import cast, wide
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.views import full
from plait.graph.vocabulary import word
from plait.nn.module import Module
from plait.nn.parts import Counter, Parameter, checked_shape
from plait.nn.passes import current_pass, current_spread
from plait.nn.plain import Plain
from plait.ops.batch_norm import checked_options
from plait.ops.batch_norm_parts import updated_by_count
from plait.ops.checks import Tensor
from plait.ops.ranks.batch import SynchronizedBatchNorm


class BatchNorm(Module):
    """Normalises by the batch in training; by running statistics in inference, or when frozen.

    Each step moves the running statistics a fraction `momentum` toward the batch's, or with None
    makes them the average of all batches. In the mode "per_activation", `channels` is the shape of
    a sample.
    """

    def __init__(
        self,
        channels: int | Sequence[int],
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        mode: str = "spatial",
        dtype: DTypeLike = "float32",
    ) -> None:
        who = "BatchNorm"
        (self.eps, per_activation), self.mode = checked_options(who, eps, mode), mode
        size = channels if per_activation else options.integer(who, "channels", channels)
        ones = np.ones(checked_shape(who, size), widened(as_float_dtype(dtype, who)))
        self.momentum = (
            momentum if momentum is None else options.number(who, "momentum", momentum, 0, 1)
        )
        self.weight, self.bias = Parameter(ones), Parameter(np.zeros_like(ones))
        self.running_mean, self.running_var = State(np.zeros_like(ones)), State(ones)
        self.num_batches_tracked = Counter(in_state_dict=True)

    def forward(self, x: Tensor) -> Tensor:
        running = ops.Statistics(self.running_mean, self.running_var)
        settings: dict[str, Any] = {"eps": self.eps, "mode": self.mode}
        if not self.training:
            return ops.batch_norm(x, self.weight, self.bias, stats=running, **settings)[0]
        settings |= {"counter": self.num_batches_tracked, "momentum": self.momentum}
        return learning_batch_norm(x, self.weight, self.bias, running, **settings)


@word
def learning_batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running: Sequence[State],
    *,
    counter: Counter | None,
    momentum: float | None,
    eps: float,
    mode: str = "spatial",
) -> Tensor:
    """What `BatchNorm` does in a training pass. Only with a `counter` can it warm up."""
    parameters = [own for own in (scale, bias) if isinstance(own, Parameter)]
    is_frozen = bool(parameters) and all(own.frozen for own in parameters)
    now, given = trace.current(), (scale, bias, *running)
    scale, bias, *read = (wide(now.value_of(own, "BatchNorm")) for own in given)
    before = ops.Statistics(*read)
    y, batch = ops.batch_norm(
        x, scale, bias, eps=eps, mode=mode, stats=before if is_frozen else None
    )
    if is_frozen:
        return y
    factor: Any = momentum
    if counter is not None:
        share, own = 1 / cast(counter.advance(), FLOAT64), current_pass()
        if momentum is None:
            factor = share
        elif own and own.warms_up_batch_norm:
            factor = ops.maximum(share, momentum)
    if (spread := current_spread()) and spread.syncs_batch_norm and spread.group.size > 1:
        # The `batch_norm` above has then only checked the arguments.
        y, updated = _over_the_ranks(x, scale, bias, before, factor, eps, mode)
    else:
        count = math.prod(x.shape) // math.prod(scale.shape)
        updated = ops.running_statistics(before, batch, count, momentum=factor)
    for state, value in zip(running, updated, strict=True):
        now.assign(state, cast(value, state.dtype))
    return y


def _over_the_ranks(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running: ops.Statistics,
    factor: float | Value,
    eps: float,
    mode: str,
) -> tuple[Value, ops.Statistics]:
    """Normalises by the batch of all ranks. Also gives the new running statistics."""
    op = SynchronizedBatchNorm(*checked_options("BatchNorm", eps, mode), trace.current().spread)
    y, *found, count = trace.record_all(op, x, scale, bias)
    batch = ops.Statistics(*(cast(value, scale.dtype) for value in found))
    share = factor if isinstance(factor, Value) else full((), factor, FLOAT64)
    return y, updated_by_count(running, batch, count, share)


@dataclass(eq=False)
class LRN(Plain):
    """Local response normalisation across channels."""

    size: int = 5
    _: KW_ONLY
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 2.0
    operator = ops.lrn
