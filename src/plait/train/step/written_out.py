"""Recognising a softmax or a sigmoid that a model has written out with `exp`."""

from __future__ import annotations

from typing import NamedTuple

from plait.graph import trace, views
from plait.graph.kinds import Cast, cast
from plait.graph.nodes import Node, Value
from plait.graph.state import State
from plait.ops.reduce import Accumulation
from plait.ops.softmax import Softmax

# Neither kind changes a number, and the first leaves each in its place too.
_IN_PLACE = views.Alias, Cast
_MOVING = *_IN_PLACE, views.View
_LARGEST_EPSILON, _DEEPEST = 1e-3, 16


class Ending(NamedTuple):
    """The "softmax" or "sigmoid" that gave a value. Its `logits` cannot always be recovered."""

    name: str
    logits: Value | None


class Formulas:
    """How the values of the current trace were computed."""

    def __init__(self) -> None:
        now = trace.current()
        self.makers: dict[Value, Node] = {y: node for node in now.nodes for y in node.outputs}
        self._numbers = {y: x for x, y in now.captured.items() if type(x) is State and y.size == 1}

    def number(self, y: Value) -> float | None:
        state = self._numbers.get(self._before(y, _MOVING))
        return None if state is None else float(state.value.item())

    def ending(self, y: Value) -> Ending | None:
        if exponent := self._operands(y, "exp"):
            return Ending("softmax", exponent[0]) if self._is_log_softmax(exponent[0]) else None
        if (fraction := self._fraction(y)) is None:
            return None
        top, bottom = fraction[0], self._without_epsilon(fraction[1])
        found = self._sigmoid(top, bottom) or (None if top is None else self._softmax(top, bottom))
        if found is None or found.logits is None:
            return found
        return Ending(found.name, views.broadcast(cast(found.logits, y.dtype), y.shape))

    def _before(self, y: Value, kinds: tuple[type, ...]) -> Value:
        while (node := self.makers.get(y)) and isinstance(node.op, kinds):
            y = node.inputs[0]
        return y

    def _operands(self, y: Value, name: str) -> tuple[Value, ...]:
        """Empty unless the operator of this name gave y."""
        node = self.makers.get(self._before(y, _IN_PLACE))
        return node.inputs if node and node.op.name == name else ()

    def _either_way(self, y: Value, name: str) -> list[tuple[Value, ...]]:
        return [pair, pair[::-1]] if (pair := self._operands(y, name)) else []

    def _are_equal(self, a: Value, b: Value, depth: int = _DEEPEST) -> bool:
        """Code may compute one thing twice, as in exp(y) / exp(y).sum()."""
        a, b = self._before(a, _IN_PLACE), self._before(b, _IN_PLACE)
        if a is b or self.number(a) is not None:
            return a is b or self.number(a) == self.number(b)
        one, other = self.makers.get(a), self.makers.get(b)
        if not (one and other and depth) or len(one.inputs) != len(other.inputs):
            return False
        is_alike = one.op == other.op and one.place_of(a) == other.place_of(b)
        pairs = zip(one.inputs, other.inputs, strict=True)
        return is_alike and all(self._are_equal(*pair, depth - 1) for pair in pairs)

    def _fraction(self, y: Value) -> tuple[Value | None, Value] | None:
        """The top and the bottom of a / b or a * (1 / b). A top of 1 is None."""
        for top, factor in self._either_way(y, "multiply"):
            if (inverse := self._quotient(factor)) and inverse[0] is None:
                return top, inverse[1]
        return self._quotient(y)

    def _quotient(self, y: Value) -> tuple[Value | None, Value] | None:
        if pair := self._operands(y, "divide"):
            return None if self.number(pair[0]) == 1 else pair[0], pair[1]
        pair = self._operands(y, "power")
        return (None, pair[0]) if pair and self.number(pair[1]) == -1 else None

    def _without_epsilon(self, y: Value) -> Value:
        for rest, epsilon in self._either_way(y, "add") + self._either_way(y, "maximum"):
            if 0 < (self.number(epsilon) or 0) <= _LARGEST_EPSILON:
                return rest
        return y

    def _sigmoid(self, top: Value | None, bottom: Value) -> Ending | None:
        """exp(a) / (exp(a) + exp(b)) is the sigmoid of a - b. Either term may be written as 1."""
        for own, other in self._either_way(bottom, "add"):
            a, b = self._operands(own, "exp"), self._operands(other, "exp")
            are_powers = all(x or self.number(y) == 1 for x, y in [(a, own), (b, other)])
            if (a or b) and are_powers and (not a if top is None else self._are_equal(own, top)):
                return Ending("sigmoid", a[0] - b[0] if a and b else a[0] if a else -b[0])
        return None

    def _sum_behind(self, y: Value) -> tuple[Value, tuple[int, ...]] | None:
        """What was summed to give y, and over which axes."""
        node = self.makers.get(self._before(y, _MOVING))
        if node and isinstance(node.op, Accumulation) and node.op.kind in ("sum", "l1"):
            return node.inputs[0], node.op.axes
        return None

    def _softmax(self, top: Value, bottom: Value) -> Ending | None:
        if (total := self._sum_behind(bottom)) is None:
            return None
        (terms, axes), source = total, self._before(top, _MOVING)
        if not self._are_equal(source, self._before(terms, _MOVING)):
            return None
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(terms.shape))
        is_aligned = (1,) * (terms.ndim - bottom.ndim) + bottom.shape in (kept, terms.shape)
        if (exponent := self._operands(top, "exp")) and self._are_equal(top, terms) and is_aligned:
            return Ending("softmax", trace.record(Softmax(axes, "log"), *exponent))
        factors = source, *self._operands(source, "multiply")  # A mask may be one of them.
        return Ending("softmax", None) if any(self._operands(x, "exp") for x in factors) else None

    def _is_log_softmax(self, y: Value) -> bool:
        """Also as x - log(sum(exp(x))), where the maximum may be taken out and added again."""
        if (node := self.makers.get(y)) and isinstance(node.op, Softmax):
            return node.op.algorithm == "log"
        for taken in self._operands(y, "subtract")[1:]:
            for term in taken, *self._operands(self._before(taken, _MOVING), "add"):
                inner = self._operands(self._before(term, _MOVING), "log")
                if inner and (total := self._sum_behind(inner[0])):
                    return bool(self._operands(total[0], "exp"))
        return False
