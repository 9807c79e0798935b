"""Losses with settings. Each is called with a model's output and its target."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from plait import ops
from plait.core import options
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.graph import trace, views
from plait.graph.kinds import cast, wide
from plait.graph.trace import record
from plait.nn.module import Module
from plait.nn.plain import Plain
from plait.ops.checks import Tensor
from plait.ops.cross_entropy import LossOptions, OneHot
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


class DiceCrossEntropy(CrossEntropy):
    """Cross-entropy, plus one minus the mean soft Dice score of the classes that the batch has.

    Dice counts each class alike, so a few thin or small objects weigh as much as their background.
    """

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        entropy = super().forward(logits, target)
        x, given = (trace.current().value_of(own, "DiceCrossEntropy") for own in (logits, target))
        chances, axes = ops.softmax(wide(x)), views.other_axes(x.ndim, [1])
        is_indices = given.dtype not in FLOATS
        wanted = (
            record(OneHot(self.ignore_index), x, given)
            if is_indices
            else cast(given, chances.dtype)
        )
        if self.ignore_index is not None:
            chances = ops.where(given[:, None] == self.ignore_index, 0.0, chances)
        both, found, true = (
            ops.reduce(own, "sum", axes=axes) for own in (chances * wanted, chances, wanted)
        )
        is_present = cast(true > 0, true.dtype)
        misses = (1 - 2 * both / ops.maximum(found + true, 1e-6)) * is_present
        return entropy + cast(misses.sum() / ops.maximum(is_present.sum(), 1), entropy.dtype)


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
