"""Giving logits to the losses that expect them, when a model ends in a softmax or a sigmoid."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from plait import nn, ops
from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.graph import trace, views
from plait.graph.kinds import Cast
from plait.graph.nodes import Node, Value
from plait.ops.activation import Sigmoid, Tanh
from plait.ops.dropout import Dropout
from plait.ops.pieces import Split
from plait.ops.pool import Pooling
from plait.ops.reduce import Accumulation
from plait.ops.resample import Resample
from plait.ops.softmax import Softmax
from plait.train.step.written_out import Ending, Formulas

CROSS_ENTROPY, BINARY = "cross_entropy", "binary_cross_entropy"
_APPLIES = {CROSS_ENTROPY: "softmax", BINARY: "sigmoid"}
_MOVING = views.View, views.Alias, views.Assemble, Split, Cast
# These mix probabilities, so the logits behind their result cannot be recovered.
_MIXING = Resample, Pooling, Accumulation, Dropout
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "minimum": min,
    "maximum": max,
}
_ROUNDING, _DEEPEST = 0.02, 16


def expecting_logits(loss: object) -> str | None:
    """The operator that a built-in loss comes down to, if that takes logits."""
    if isinstance(loss, nn.CrossEntropy) or loss is ops.cross_entropy:
        return CROSS_ENTROPY
    is_gan = isinstance(loss, nn.GANLoss) and loss.kind == "non_saturating"
    return BINARY if is_gan or isinstance(loss, nn.BinaryCrossEntropy) else None


class Logits:
    """Knows the nodes that a model has recorded. It is the converter while losses are traced."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._by_the_model = set(nodes)

    def __call__(self, name: str, inputs: Sequence[Value]) -> Sequence[Value]:
        return [self.of(inputs[0], name), *inputs[1:]] if name in _APPLIES else inputs

    def of(self, y: Value, loss: str) -> Value:
        if loss == CROSS_ENTROPY and y.shape[1:2] == (1,):
            raise InvalidArgument(
                f"Network: the output is {y.shape}, and the cross-entropy of one class is always "
                f"0; for yes or no pass loss='{BINARY}', and for numbers 'mse' or 'huber'"
            )
        formulas = Formulas()
        if (ending := self._ending(y, formulas) or self._bounded(y, formulas)) is None:
            return y
        if ending.name != _APPLIES[loss]:
            other = next(name for name, own in _APPLIES.items() if own == ending.name)
            raise InvalidArgument(
                f"Network: the model ends in a {ending.name}, and {loss} would put a "
                f"{_APPLIES[loss]} on top; remove that layer, or pass loss='{other}'"
            )
        if ending.logits is None:
            raise InvalidArgument(
                f"Network: the logits of the model's {ending.name} cannot be recovered, as after "
                f"averaging or dropout, and {loss} would apply a second one; remove the "
                f"{ending.name}, or end the model with ops.{ending.name}"
            )
        return ending.logits

    def _bounded(self, y: Value, formulas: Formulas) -> Ending | None:
        """For probabilities that have been averaged or clamped, and so still lie from 0 to 1."""
        names = list[str]()

        def bounds(x: Value, depth: int) -> tuple[float, ...] | None:
            if (number := formulas.number(x)) is not None:
                return number, number
            if (found := self._ending(x, formulas)) is not None:
                names.append(found.name)
                return 0, 1
            node = formulas.makers.get(x)
            if node is None or node not in self._by_the_model or not depth:
                return None
            if isinstance(node.op, Tanh):  # (1 + tanh(x)) / 2 is a sigmoid.
                names.append("sigmoid")
                return -1, 1
            combine = _ARITHMETIC.get(node.op.name)
            if not (combine or isinstance(node.op, views.View | views.Alias | Cast)):
                return None
            own = [bounds(source, depth - 1) for source in node.inputs]
            if not (own[0] and own[-1]) or (combine is operator.truediv and min(own[-1]) <= 0):
                return None
            corners = [combine(a, b) for a in own[0] for b in own[-1]] if combine else own[0]
            return min(corners), max(corners)

        found = bounds(y, _DEEPEST)
        is_within = found and found[0] > -_ROUNDING and found[1] < 1 + _ROUNDING
        return Ending(names[0], None) if is_within and names else None

    def _ending(self, y: Value, formulas: Formulas) -> Ending | None:
        if (node := formulas.makers.get(y)) is None:
            return None
        op, place = node.op, node.place_of(y)
        if node in self._by_the_model and isinstance(op, Sigmoid):
            return Ending("sigmoid", node.inputs[0])
        if node in self._by_the_model and isinstance(op, Softmax) and op.algorithm != "log":
            # Its logarithm serves as logits whatever the axis, and however it is reshaped later.
            return Ending("softmax", trace.record(Softmax(op.axes, "log"), *node.inputs))
        if (
            node in self._by_the_model
            and not isinstance(op, _MOVING)
            and (own := formulas.ending(y))
        ):
            return own
        is_sum = isinstance(op, Accumulation) and op.kind != "mean"
        # A sigmoid that avoids overflow chooses between two formulas.
        condition = node.inputs[:1] if op.name == "where" else ()
        if is_sum or not (condition or isinstance(op, _MOVING + _MIXING)):
            return None
        endings, takes_all = [], condition or isinstance(op, views.Assemble)
        for source in node.inputs[len(condition) :] if takes_all else node.inputs[:1]:
            if (found := self._ending(source, formulas)) is None:
                return None
            endings.append(found)
        logits = [ending.logits for ending in endings if ending.logits is not None]
        are_alike = len({ending.name for ending in endings}) == 1
        if isinstance(op, _MIXING) or len(logits) < len(endings) or not are_alike:
            return Ending(endings[0].name, None)
        return Ending(endings[0].name, trace.record_all(op, *condition, *logits)[place])


def unfit_target(loss: str, target: Array, axis: int) -> str | None:
    """Why float targets are not what the loss of this name takes. `axis` has the classes."""
    low, high = float(target.min(initial=0)), float(target.max(initial=0))
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        return (
            f"the targets run from {low:g} to {high:g}, and {loss} takes probabilities; "
            "for numbers pass loss='mse' or 'huber'"
        )
    if loss == CROSS_ENTROPY:
        sums = target.sum(axis, np.float32)
        if (odd := sums[(sums != 0) & (abs(sums - 1) > _ROUNDING)]).size:
            return (
                f"a sample's targets add up to {odd[0]:g}, and {loss} takes probabilities; for "
                f"tags pass loss='{BINARY}', and for numbers 'mse' or 'huber'"
            )
    return None
