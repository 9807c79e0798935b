"""Losses with settings. Each is called with a model's output and its target."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from plait import ops
from plait.core import options
from plait.core.errors import InvalidArgument
from plait.nn.module import Module
from plait.nn.plain import Plain
from plait.ops.checks import Tensor
from plait.ops.cross_entropy import LossOptions
from plait.ops.loss import checked_gan, checked_huber


class Loss(Module):
    """The base of the built-in losses."""


class CrossEntropy(Loss):
    """Softmax cross-entropy on class indices or probabilities, per sample or per pixel.

    `weight` has a factor for each class. Labels equal to `ignore_index` are neither learned nor
    scored.
    """

    def __init__(
        self,
        *,
        weight: Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
    ) -> None:
        who = "CrossEntropy"
        self.label_smoothing, self.ignore_index = LossOptions.checked(
            who, label_smoothing, ignore_index
        )
        listed = weight.tolist() if hasattr(weight, "tolist") else weight  # type: ignore[union-attr]
        if listed is not None and not isinstance(listed, tuple | list):
            raise InvalidArgument(f"{who}: weight is {weight!r}; it must be a number per class")
        self.weight = None
        if listed is not None:
            self.weight = np.array([options.number(who, "a weight", x, least=0) for x in listed])

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return ops.cross_entropy(
            logits,
            target,
            weight=self.weight,
            label_smoothing=self.label_smoothing,
            ignore_index=self.ignore_index,
        )


class MSE(Plain, Loss):
    """The mean squared error."""

    operator = ops.mse


@dataclass(eq=False)
class Huber(Plain, Loss):
    """Half the squared error up to `delta`, and growing linearly beyond it."""

    delta: float = 1.0
    operator = ops.huber

    def __post_init__(self) -> None:
        checked_huber("Huber", self.delta)


class BinaryCrossEntropy(Plain, Loss):
    """The cross-entropy of sigmoid(logits), for targets from 0 to 1."""

    operator = ops.binary_cross_entropy


@dataclass(eq=False)
class GANLoss(Plain, Loss):
    """A GAN's loss: "non_saturating", "hinge" or "least_squares". A target is 1 if real, else 0."""

    kind: str = "non_saturating"
    _: KW_ONLY
    generator: bool = False
    operator = ops.gan_loss

    def __post_init__(self) -> None:
        checked_gan("GANLoss", self.kind, self.generator)
