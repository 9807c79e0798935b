"""Losses with settings. Each is called with a model's output and its target."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from plait import ops
from plait.core import options
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.graph.kinds import wide
from plait.graph.trace import record
from plait.nn.module import Module
from plait.nn.passes import current_spread
from plait.nn.plain import Plain
from plait.ops.checks import Tensor
from plait.ops.cross_entropy import OneHot, checked_smoothing
from plait.ops.loss import checked_gan, checked_huber
from plait.ops.ranks.collectives import AllReduce


class Loss(Module):
    """The base of the built-in losses."""


class CrossEntropy(Loss):
    """Softmax cross-entropy on class indices or probabilities, per sample or per pixel.

    `weight` has a factor for each class.
    """

    def __init__(
        self, *, weight: Sequence[float] | None = None, label_smoothing: float = 0.0
    ) -> None:
        who = "CrossEntropy"
        self.label_smoothing = checked_smoothing(who, label_smoothing)
        listed = weight.tolist() if hasattr(weight, "tolist") else weight  # type: ignore[union-attr]
        if listed is not None and not isinstance(listed, tuple | list):
            raise InvalidArgument(f"{who}: weight is {weight!r}; it must be a number per class")
        self.weight = (
            None
            if listed is None
            else np.array([options.number(who, "a weight", each, least=0) for each in listed])
        )

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        settings: dict[str, Any] = {"weight": self.weight, "label_smoothing": self.label_smoothing}
        loss, spread = ops.cross_entropy(logits, target, **settings), current_spread()
        if spread is None or self.weight is None or target.dtype in FLOATS:
            return loss
        # The divisor is the weight of all ranks' labels. This rank's alone may even be 0.
        shares = record(OneHot(), logits, target)
        weights = self.weight.astype(shares.dtype).reshape(-1, *[1] * (logits.ndim - 2))
        own = spread.counted(ops.reduce(shares * weights, "sum")) * (spread.share / target.size)
        total = record(AllReduce(spread.group), own)
        return ops.cross_entropy(wide(logits), shares, **settings) / total


class MSE(Plain, Loss):
    """The mean squared error."""

    _operator = ops.mse


@dataclass(eq=False)
class Huber(Plain, Loss):
    """Half the squared error up to `delta`, and growing linearly beyond it."""

    delta: float = 1.0
    _operator = ops.huber

    def __post_init__(self) -> None:
        checked_huber("Huber", self.delta)


class BinaryCrossEntropy(Plain, Loss):
    """The cross-entropy of sigmoid(logits), for targets from 0 to 1."""

    _operator = ops.binary_cross_entropy


@dataclass(eq=False)
class GANLoss(Plain, Loss):
    """ "non_saturating", "hinge" or "least_squares". The target is 1 for real and 0 for fake."""

    kind: str = "non_saturating"
    _: KW_ONLY
    generator: bool = False
    _operator = ops.gan_loss

    def __post_init__(self) -> None:
        checked_gan("GANLoss", self.kind, self.generator)
