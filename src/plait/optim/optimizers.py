"""Update rules. Each is an elementwise formula, so it fuses into the kernel of its gradient."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.graph.formula import Term
from plait.graph.kinds import Map
from plait.optim.base import NOT_NEGATIVE, Check, Groups, Optimizer, Rule

_FRACTION: Check = functools.partial(options.number, least=0, most=1)


def _checks(**own: Check) -> Mapping[str, Check]:
    return {**Optimizer.CHECKS, **own}


class SGD(Optimizer):
    """Gradient descent, with heavy-ball or Nesterov momentum."""

    CHECKS: ClassVar = _checks(momentum=_FRACTION, nesterov=options.flag)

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

    def implied_gradient(self, before: Sequence[Array], after: Sequence[Array]) -> Array | None:
        if self.momentum:
            return after[1] - self.momentum * before[1]
        rate = self.lr * self.lr_factor
        return (before[0] - after[0]) / rate if rate else None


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
    return tuple(_FRACTION(who, "a beta", beta) for beta in betas)


class Adam(Optimizer):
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

    def implied_gradient(self, before: Sequence[Array], after: Sequence[Array]) -> Array | None:
        return _from_mean(before[1], after[1], self.betas[0])


def _from_mean(before: Array, after: Array, beta: float) -> Array:
    return (after - beta * before) / (1 - beta)


def _from_square(square: Array, before: Sequence[Array], after: Sequence[Array]) -> Array:
    signed: Array = np.copysign(np.sqrt(np.maximum(square, 0)), before[0] - after[0])
    return signed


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


class AdamW(Optimizer):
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

    def implied_gradient(self, before: Sequence[Array], after: Sequence[Array]) -> Array | None:
        return _from_mean(before[1], after[1], self.betas[0])


def _adamw_factors(lr: Term, step: Term, decay: float, *betas: float) -> Sequence[Term]:
    return lr * decay, *_adam_corrections(lr, step, *betas)


def _adamw(w: Term, g: Term, mean: Term, square: Term, shrink: Term, *rest: Any) -> Sequence[Term]:
    return _adam(_sgd(w, w, shrink), g, mean, square, *rest)


class AdaGrad(Optimizer):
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

    def implied_gradient(self, before: Sequence[Array], after: Sequence[Array]) -> Array | None:
        return _from_square(after[1] - before[1], before, after)


def _decayed(lr: Term, step: Term, decay: float) -> Term:
    return lr / ((step.cast(lr.dtype) - 1) * decay + 1)


def _adagrad(w: Term, g: Term, total: Term, lr: Term, initial: float, eps: float) -> Sequence[Term]:
    total = g.fma(g, total)
    return _sgd(w, g / ((total + initial).sqrt() + eps), lr), total


class AdaDelta(Optimizer):
    """Scales each gradient by the recent size of its updates over its own recent size."""

    CHECKS: ClassVar = _checks(rho=_FRACTION, eps=NOT_NEGATIVE)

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

    def implied_gradient(self, before: Sequence[Array], after: Sequence[Array]) -> Array | None:
        if self.rho == 1:
            return None
        return _from_square(_from_mean(before[1], after[1], self.rho), before, after)


def _adadelta(
    w: Term, g: Term, square: Term, moves: Term, lr: Term, rho: float, eps: float
) -> Sequence[Term]:
    square = square.fma(rho, g * g * (1 - rho))
    move = (moves + eps).sqrt() / (square + eps).sqrt() * g
    return _sgd(w, move, lr), square, moves.fma(rho, move * move * (1 - rho))
