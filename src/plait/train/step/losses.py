"""A network's losses, each with its output, its target and its weight."""

import copy
from typing import Any

from plait import nn, ops
from plait.core import options
from plait.core.dtypes import FLOAT64, FLOATS
from plait.core.errors import InvalidArgument
from plait.graph import tree
from plait.graph.kinds import cast
from plait.graph.nodes import Value
from plait.nn import passes
from plait.nn.losses import Loss
from plait.runtime.plan import check_arity
from plait.train.step.finite import probed
from plait.train.step.logits import BINARY, CROSS_ENTROPY, Logits, expecting_logits

_LOSSES = {
    "cross_entropy": nn.CrossEntropy,
    "dice_cross_entropy": nn.DiceCrossEntropy,
    "mse": nn.MSE,
    "huber": nn.Huber,
    "binary_cross_entropy": nn.BinaryCrossEntropy,
}


def _checked_loss(loss: Any) -> Any:
    if isinstance(loss, type):
        raise InvalidArgument(f"Network: loss is the class {loss.__name__}; call it to make one")
    return loss if callable(loss) else _LOSSES[options.choice("Network", "loss", loss, _LOSSES)]()


class _Holder(nn.Module):
    """It gives the losses' own parameters names that start with "loss"."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Losses:
    """If it `is_paired`, it was given a tuple, so outputs and targets are tuples too.

    `named` is the name of a lone cross-entropy that was given by name, perhaps only by default.
    """

    def __init__(self, loss: Any, weights: Any) -> None:
        self.is_paired = isinstance(loss, tuple | list)
        self.named = loss if isinstance(loss, str) and loss in (CROSS_ENTROPY, BINARY) else None
        given = loss if self.is_paired else [loss]
        self._keep([None if each is None else _checked_loss(each) for each in given])
        weights = [1.0] * len(given) if weights is None else weights
        if not isinstance(weights, tuple | list) or len(weights) != len(given):
            raise InvalidArgument(
                f"Network: loss_weights is {weights!r}; it must be {len(given)} numbers, one for "
                "each loss"
            )
        self.weights = [options.number("Network", "a loss weight", weight) for weight in weights]

    def _keep(self, losses: list[Any]) -> None:
        self.each = tuple(losses)
        self.module = _Holder(self.each if self.is_paired else self.each[0])

    def ignore(self, label: int) -> None:
        """Makes each cross-entropy leave out this label. The caller's objects do not change."""
        losses = [nn.CrossEntropy() if loss is ops.cross_entropy else loss for loss in self.each]
        for n, loss in enumerate(losses):
            if isinstance(loss, nn.CrossEntropy) and loss.ignore_index is None:
                losses[n] = loss = copy.copy(loss)
                loss.ignore_index = label
            if isinstance(loss, nn.CrossEntropy) and loss.ignore_index != label:
                raise InvalidArgument(
                    f"fit: the loss ignores the label {loss.ignore_index} and the data set "
                    f"{label}; take ignore_index from the loss, and pass both values to load"
                )
        self._keep(losses)

    def pairs(self, outputs: Any, target: Any) -> list[tuple[Any, Any, Any]]:
        """Each loss with its output and its target."""
        if not self.is_paired:
            return [(self.each[0], outputs, target)]
        for name, given in ("output", outputs), ("target", target):
            if not isinstance(given, tuple | list) or len(given) != len(self.each):
                raise InvalidArgument(
                    f"Network: there are {len(self.each)} losses, so the {name} must be a tuple "
                    f"of as many; it is {tree.mapped(lambda x: x.shape, given)}"
                )
        return list(zip(self.each, outputs, target, strict=True))

    def record(
        self, outputs: Any, target: Any, logits: Logits, debug: bool
    ) -> tuple[Value | None, ...]:
        found: list[Value | None] = []
        for n, (loss, y, wanted) in enumerate(self.pairs(outputs, target)):
            if loss is None:
                found.append(None)
                continue
            name = f"loss {n}" if self.is_paired else "the loss"
            if isinstance(y, tuple | list) and isinstance(loss, Loss):
                raise InvalidArgument(
                    f"Network: {name} takes one output, and the model gives "
                    f"{tree.mapped(lambda x: x.shape, y)}; give a tuple of losses, one for each"
                )
            check_arity(f"Network: {name}", loss, y, wanted)
            if (kind := expecting_logits(loss)) and isinstance(y, Value):
                y = logits.of(y, kind)
            if debug:
                y = probed(y, "", f"the backward pass of {name} is the first to give")
            with passes.naming(f"loss.{n}" if self.is_paired else "", loss):
                value = loss(y, wanted)
            if not isinstance(value, Value) or value.shape or value.dtype not in FLOATS:
                raise InvalidArgument(
                    f"Network: {name} is {value!r}; it must be a float of shape ()"
                )
            found.append(probed(value, f"{name} is the first to give") if debug else value)
        return tuple(found)

    def total(self, values: tuple[Value | None, ...]) -> Value:
        terms = [(y, w) for y, w in zip(values, self.weights, strict=True) if y is not None]
        if not terms:
            raise InvalidArgument("Network: it has no loss; use forward(x) and backward(dy)")
        if len(terms) == 1 and terms[0][1] == 1:
            return terms[0][0]
        first, *rest = (cast(loss, FLOAT64) * weight for loss, weight in terms)
        total: Value = sum(rest, first)
        return total


def is_cross_entropy(loss: object) -> bool:
    return expecting_logits(loss) == CROSS_ENTROPY


def ignored_by(loss: object) -> int | None:
    return loss.ignore_index if isinstance(loss, nn.CrossEntropy) else None
