"""Update rules. Each is an elementwise formula, so it fuses into the kernel of its gradient."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from plait.core import options
from plait.core.dtypes import widened
from plait.core.errors import InvalidArgument
from plait.graph.formula import Term
from plait.graph.kinds import Map, cast
from plait.graph.nodes import Value
from plait.graph.trace import record_all
from plait.nn.parts import Parameter
from plait.optim.base import FRACTION, NOT_NEGATIVE, Check, Groups, Optimizer
from plait.optim.moments import Memory


class Rule(NamedTuple):
    """A formula from (w, g, moments..., scalars...) to (w, moments...).

    `scalars` computes the scalars from the learning rate and the step's number. Without it, the
    only scalar is the learning rate.
    """

    update: Map
    moments: int
    scalars: Map | None = None


class _ByFormula(Optimizer, ABC):
    @abstractmethod
    def rule(self) -> Rule: ...

    def check(self) -> None:
        self.rule()

    def record_one(self, parameter: Parameter, g: Value, lr: Value, memory: Memory) -> Any:
        """The rate stays in float64, for the scalars."""
        if type(self).update is not _ByFormula.update:
            return super().record_one(parameter, g, lr, memory)
        return self.update(parameter, g, lr, memory)

    def update(self, w: Any, g: Any, lr: Any, memory: Memory) -> Any:
        rule = self.rule()
        scalars = record_all(rule.scalars, lr, memory.count) if rule.scalars else [lr]
        typed = [cast(scalar, widened(w.dtype)) for scalar in scalars]
        made, *moments = record_all(
            rule.update, w, g, *(memory[n] for n in range(rule.moments)), *typed
        )
        for n, moment in enumerate(moments):
            memory[n] = moment
        return made


def _checks(**own: Check) -> Mapping[str, Check]:
    return {**Optimizer.CHECKS, **own}


class SGD(_ByFormula):
    """Gradient descent, with heavy-ball or Nesterov momentum."""

    CHECKS: ClassVar = _checks(momentum=FRACTION, nesterov=options.flag)

    def __init__(
        self,
        lr: float,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        l1: float = 0.0,
        l2: float = 0.0,
        groups: Groups = None,
    ) -> None:
        self.momentum, self.nesterov = momentum, nesterov
        super().__init__(lr, l1, l2, groups)

    def rule(self) -> Rule:
        if self.momentum:
            return Rule(Map(_sgd_momentum, (self.momentum, self.nesterov)), 1)
        if self.nesterov:
            raise InvalidArgument("SGD: nesterov=True needs a momentum above 0")
        return Rule(Map(_sgd), 0)


def _sgd(w: Term, g: Term, lr: Term) -> Term:
    return g.fma(-lr, w)


def _sgd_momentum(
    w: Term, g: Term, velocity: Term, lr: Term, momentum: float, nesterov: bool
) -> Sequence[Term]:
    velocity = velocity.fma(momentum, g)
    return _sgd(w, velocity.fma(momentum, g) if nesterov else velocity, lr), velocity


def _betas(who: str, name: str, betas: Any) -> tuple[float, ...]:
    if not isinstance(betas, tuple | list) or len(betas) != 2 or 1 in betas:
        raise InvalidArgument(f"{who}: {name} is {betas!r}; it must be two numbers below 1")
    return tuple(FRACTION(who, "a beta", beta) for beta in betas)


class Adam(_ByFormula):
    """Adam, with its moments corrected for their start at 0."""

    CHECKS: ClassVar = _checks(betas=_betas, eps=NOT_NEGATIVE)

    def __init__(
        self,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        l1: float = 0.0,
        l2: float = 0.0,
        groups: Groups = None,
    ) -> None:
        self.betas, self.eps = betas, eps
        super().__init__(lr, l1, l2, groups)

    def rule(self) -> Rule:
        return Rule(Map(_adam, (*self.betas, self.eps)), 2, Map(_adam_corrections, self.betas))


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


class AdamW(_ByFormula):
    """Adam, after shrinking each weight by lr * weight_decay of itself."""

    CHECKS: ClassVar = _checks(betas=_betas, eps=NOT_NEGATIVE, weight_decay=NOT_NEGATIVE)

    def __init__(
        self,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        l1: float = 0.0,
        l2: float = 0.0,
        groups: Groups = None,
    ) -> None:
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        super().__init__(lr, l1, l2, groups)

    def rule(self) -> Rule:
        scalars = Map(_adamw_factors, (self.weight_decay, *self.betas))
        return Rule(Map(_adamw, (*self.betas, self.eps)), 2, scalars)


def _adamw_factors(lr: Term, step: Term, decay: float, *betas: float) -> Sequence[Term]:
    return lr * decay, *_adam_corrections(lr, step, *betas)


def _adamw(w: Term, g: Term, mean: Term, square: Term, shrink: Term, *rest: Any) -> Sequence[Term]:
    return _adam(_sgd(w, w, shrink), g, mean, square, *rest)


class AdaGrad(_ByFormula):
    """Divides each gradient by the root of `initial` plus all its squares so far.

    Step t has the rate lr / (1 + (t - 1) * lr_decay).
    """

    CHECKS: ClassVar = _checks(lr_decay=NOT_NEGATIVE, initial=NOT_NEGATIVE, eps=NOT_NEGATIVE)

    def __init__(
        self,
        lr: float = 1e-2,
        *,
        lr_decay: float = 0.0,
        initial: float = 0.0,
        eps: float = 1e-10,
        l1: float = 0.0,
        l2: float = 0.0,
        groups: Groups = None,
    ) -> None:
        self.lr_decay, self.initial, self.eps = lr_decay, initial, eps
        super().__init__(lr, l1, l2, groups)

    def rule(self) -> Rule:
        return Rule(Map(_adagrad, (self.initial, self.eps)), 1, Map(_decayed, (self.lr_decay,)))


def _decayed(lr: Term, step: Term, decay: float) -> Term:
    return lr / ((step.cast(lr.dtype) - 1) * decay + 1)


def _adagrad(w: Term, g: Term, total: Term, lr: Term, initial: float, eps: float) -> Sequence[Term]:
    total = g.fma(g, total)
    return _sgd(w, g / ((total + initial).sqrt() + eps), lr), total


class AdaDelta(_ByFormula):
    """Scales each gradient by the recent size of its updates over its own recent size."""

    CHECKS: ClassVar = _checks(rho=FRACTION, eps=NOT_NEGATIVE)

    def __init__(
        self,
        lr: float = 1.0,
        *,
        rho: float = 0.9,
        eps: float = 1e-6,
        l1: float = 0.0,
        l2: float = 0.0,
        groups: Groups = None,
    ) -> None:
        self.rho, self.eps = rho, eps
        super().__init__(lr, l1, l2, groups)

    def rule(self) -> Rule:
        return Rule(Map(_adadelta, (self.rho, self.eps)), 2)


def _adadelta(
    w: Term, g: Term, square: Term, moves: Term, lr: Term, rho: float, eps: float
) -> Sequence[Term]:
    square = square.fma(rho, g * g * (1 - rho))
    move = (moves + eps).sqrt() / (square + eps).sqrt() * g
    return _sgd(w, move, lr), square, moves.fma(rho, move * move * (1 - rho))
