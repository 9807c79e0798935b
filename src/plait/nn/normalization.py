"""Normalising layers."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import DTypeLike

from plait import ops
from plait.core import options
from plait.core.dtypes import FLOAT64, as_float_dtype, widened
from plait.graph import trace
from plait.graph.kinds import cast
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.views import full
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
        learns = self.training and not (self.weight.frozen and self.bias.frozen)
        given = None if learns else running
        y, batch = ops.batch_norm(
            x, self.weight, self.bias, eps=self.eps, mode=self.mode, stats=given
        )
        if learns:
            factor = share = 1 / cast(self.num_batches_tracked.advance(), FLOAT64)
            if self.momentum is not None:
                warms_up = (now := current_pass()) and now.warms_up_batch_norm
                factor = ops.maximum(share, self.momentum) if warms_up else self.momentum
            if is_spread_over_ranks():  # The `batch_norm` above then only checks the arguments.
                return over_the_ranks(
                    x, self.weight, self.bias, running, factor, self.eps, self.mode
                )
            count = math.prod(x.shape) // math.prod(self.weight.shape)
            updated = ops.running_statistics(running, batch, count, momentum=factor)
            for state, value in zip(running, updated, strict=True):
                trace.current().assign(state, value)
        return y


def is_spread_over_ranks() -> bool:
    """Whether a batch norm that learns must take in the other ranks' samples."""
    spread = current_spread()
    return spread is not None and spread.syncs_batch_norm and spread.group.size > 1


def over_the_ranks(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running: ops.Statistics,
    factor: float | Value,
    eps: float,
    mode: str,
) -> Value:
    """Normalises by the batch of all ranks, and updates the running statistics by `factor`."""
    who, now = "BatchNorm", trace.current()
    op = SynchronizedBatchNorm(*checked_options(who, eps, mode), now.spread)
    y, *found, count = trace.record_all(op, x, scale, bias)
    batch = ops.Statistics(*(cast(value, scale.dtype) for value in found))
    before = ops.Statistics(*(now.value_of(state, who) for state in running))
    share = factor if isinstance(factor, Value) else full((), factor, FLOAT64)
    for state, value in zip(running, updated_by_count(before, batch, count, share), strict=True):
        now.assign(state, value)
    return y


@dataclass(eq=False)
class LRN(Plain):
    """Local response normalisation across channels."""

    size: int = 5
    _: KW_ONLY
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 2.0
    operator = ops.lrn
