"""Update rules. Each is an elementwise formula, so it fuses into the kernel of its gradient."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

import numpy as np

from plait.core import options
from plait.core.dtypes import widened
from plait.core.errors import InvalidArgument
from plait.core.layout import order_of
from plait.graph import trace
from plait.graph.formula import Term, where
from plait.graph.kinds import Map, cast, mapped
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.trace import record_all
from plait.nn.module import Counter, Parameter


class Optimizer(ABC):
    """The base of the optimisers. One holds its parameters' moments, so it serves one model.

    `l1` and `l2` add l1 * sign(w) + l2 * w to each gradient. Changing `lr` compiles nothing.
    """

    def __init__(self, lr: float, l1: float, l2: float) -> None:
        who = type(self).__name__
        self._lr = State(np.zeros(()))
        self.lr = lr
        self.l1 = options.number(who, "l1", l1, least=0)
        self.l2 = options.number(who, "l2", l2, least=0)
        self._steps: dict[Parameter, Counter] = {}
        self._moments: dict[tuple[Parameter, int], State] = {}

    @property
    def lr(self) -> float:
        return float(self._lr.value)

    @lr.setter
    def lr(self, rate: float) -> None:
        self._lr.load(np.array(options.number(type(self).__name__, "lr", rate, least=0)))

    @abstractmethod
    def _rule(self) -> tuple[Map, int]:
        """The formula from (w, g, moments..., scalars...) to (w, moments...); and the moments."""

    def _scalars(self, lr: Value, step: Value) -> Sequence[Value]:
        """Records what the formula needs that is the same for every element."""
        return [lr]

    def _version(self) -> Hashable:
        return self._rule(), self.l1, self.l2

    def _record(self, gradients: dict[Parameter, Value]) -> None:
        """Records one step's updates."""
        now, (rule, count) = trace.current(), self._rule()
        # Parameters that join later, such as a new head, count their steps from then on.
        newcomers = Counter(in_state_dict=False)
        counters = {p: self._steps.setdefault(p, newcomers) for p in gradients}
        for counter in dict.fromkeys(counters.values()):
            counter.advance()
        for parameter, grad in gradients.items():
            lr, step = (now.value_of(x, rule.name) for x in (self._lr, counters[parameter]))
            scalars = self._scalars(lr, step)
            if self.l1 or self.l2:
                grad = mapped(_penalty, parameter, grad, constants=(self.l1, self.l2))
            states = [parameter, *(self._moment(parameter, n) for n in range(count))]
            typed = [cast(scalar, widened(parameter.dtype)) for scalar in scalars]
            results = record_all(rule, parameter, grad, *states[1:], *typed)
            for state, result in zip(states, results, strict=True):
                now.assign(state, cast(result, state.dtype))

    def _moment(self, parameter: Parameter, n: int) -> State:
        if (parameter, n) not in self._moments:
            zeros = np.broadcast_to(np.zeros((), widened(parameter.dtype)), parameter.shape)
            self._moments[parameter, n] = State(zeros, order=order_of(parameter.spec.strides))
        return self._moments[parameter, n]


def _penalty(w: Term, g: Term, l1: float, l2: float) -> Term:
    if l1:
        g = g + where(w > 0, w.like(l1), where(w < 0, w.like(-l1), 0))
    return w.fma(l2, g) if l2 else g


class SGD(Optimizer):
    """Gradient descent, with heavy-ball or Nesterov momentum."""

    def __init__(
        self,
        lr: float,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        l1: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        super().__init__(lr, l1, l2)
        self.momentum = options.number("SGD", "momentum", momentum, 0, 1)
        self.nesterov = options.flag("SGD", "nesterov", nesterov)
        if nesterov and not momentum:
            raise InvalidArgument("SGD: nesterov=True needs a momentum above 0")

    def _rule(self) -> tuple[Map, int]:
        if not self.momentum:
            return Map(_sgd), 0
        return Map(_sgd_momentum, (self.momentum, self.nesterov)), 1


def _sgd(w: Term, g: Term, lr: Term) -> Term:
    return g.fma(-lr, w)


def _sgd_momentum(
    w: Term, g: Term, velocity: Term, lr: Term, momentum: float, nesterov: bool
) -> Sequence[Term]:
    velocity = velocity.fma(momentum, g)
    return _sgd(w, velocity.fma(momentum, g) if nesterov else velocity, lr), velocity


class Adam(Optimizer):
    """Adam, with its moments corrected for their start at 0."""

    def __init__(
        self,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        l1: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        super().__init__(lr, l1, l2)
        if not isinstance(betas, tuple | list) or len(betas) != 2 or 1 in betas:
            raise InvalidArgument(f"Adam: betas is {betas!r}; it must be two numbers below 1")
        self.betas = tuple(options.number("Adam", "a beta", beta, 0, 1) for beta in betas)
        self.eps = options.number("Adam", "eps", eps, least=0)

    def _rule(self) -> tuple[Map, int]:
        return Map(_adam, (*self.betas, self.eps)), 2

    def _scalars(self, lr: Value, step: Value) -> Sequence[Value]:
        return record_all(Map(_adam_corrections, tuple(self.betas)), lr, step)


def _adam_corrections(lr: Term, step: Term, *betas: float) -> Sequence[Term]:
    first, second = (1 - (step.cast(lr.dtype) * lr.like(beta).log()).exp() for beta in betas)
    return lr / first, 1 / second.sqrt()


def _adam(
    w: Term,
    g: Term,
    mean: Term,
    square: Term,
    rate: Term,
    boost: Term,
    beta1: float,
    beta2: float,
    eps: float,
) -> Sequence[Term]:
    mean = (g - mean).fma(1 - beta1, mean)
    square = square.fma(beta2, g * g * (1 - beta2))
    return _sgd(w, mean / square.sqrt().fma(boost, eps), rate), mean, square
