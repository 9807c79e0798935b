"""What all optimisers share: settings, parameter groups, moments and penalties."""

from __future__ import annotations

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from plait import ops
from plait.core import options
from plait.core.arrays import Array
from plait.core.dtypes import FLOAT64, widened
from plait.core.errors import InvalidArgument
from plait.graph import trace, views
from plait.graph.formula import Term, where
from plait.graph.kinds import Map, cast, mapped, sums, wide
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.trace import record_all
from plait.nn.module import Module
from plait.nn.parts import Parameter, matches, matching, walk
from plait.nn.states import names as names_of
from plait.nn.versions import version
from plait.optim.moments import Moments
from plait.runtime.plan_cache import PlanCache

Check: TypeAlias = Callable[[str, str, Any], Any]
Names: TypeAlias = Mapping[Parameter, Sequence[str]]
Groups: TypeAlias = Mapping[str, Mapping[str, Any]] | None

NOT_NEGATIVE: Check = functools.partial(options.number, least=0)


class Rule(NamedTuple):
    """A formula from (w, g, moments..., scalars...) to (w, moments...).

    `scalars` computes the scalars from the learning rate and the step's number. Without it, the
    only scalar is the learning rate.
    """

    update: Map
    moments: int
    scalars: Map | None = None


class Penalties(NamedTuple):
    """l1 * sum(|w|) and l2 / 2 * sum(w**2): the terms whose gradients the optimiser adds."""

    l1: float
    l2: float


class _Rate(State):
    """A number that plans read when they run."""

    def __init__(self, number: float) -> None:
        super().__init__(np.array(number, FLOAT64))


class Optimizer(ABC):
    """The base of the optimisers. One holds its parameters' moments, so it serves one model.

    `l1` and `l2` add l1 * sign(w) + l2 * w to each gradient. `groups` maps patterns of parameter
    names to settings of their own. Changing `lr` or `lr_factor` compiles nothing.
    """

    CHECKS: ClassVar[Mapping[str, Check]] = {"l1": NOT_NEGATIVE, "l2": NOT_NEGATIVE}

    def __init__(self, lr: float, l1: float, l2: float, groups: Groups) -> None:
        """A subclass sets its own settings first. Each is checked by `CHECKS` when it is set."""
        self.lr_state, self._lr_factor = _Rate(0), _Rate(1)
        self.lr, self.l1, self.l2 = lr, l1, l2
        self.rule()  # Refuses settings that do not go together.
        self._groups: dict[str, dict[str, Any]] = {}
        self.moments = Moments()
        self._plans = PlanCache()
        groups = {} if groups is None else groups
        is_mapping = isinstance(groups, Mapping)
        if not is_mapping or not all(isinstance(own, Mapping) for own in groups.values()):
            raise InvalidArgument(
                f"{type(self).__name__}: groups is {groups!r}; it must be like "
                "{'*.bias': {'l2': 0}}"
            )
        for pattern, own in groups.items():
            self._set_group(pattern, own)

    def __setattr__(self, name: str, value: Any) -> None:
        check = self.CHECKS.get(name)
        super().__setattr__(name, check(type(self).__name__, name, value) if check else value)

    @property
    def lr(self) -> float:
        """The learning rate of every parameter whose group has none of its own."""
        return float(self.lr_state.value)

    @lr.setter
    def lr(self, rate: float) -> None:
        self.lr_state.load(np.array(NOT_NEGATIVE(type(self).__name__, "lr", rate)))

    @property
    def lr_factor(self) -> float:
        """Multiplies every group's learning rate. It is what a schedule sets."""
        return float(self._lr_factor.value)

    @lr_factor.setter
    def lr_factor(self, factor: float) -> None:
        self._lr_factor.load(np.array(NOT_NEGATIVE(type(self).__name__, "lr_factor", factor)))

    def set_group(self, pattern: str, /, **settings: Any) -> None:
        """Adds a group, changes its settings or, given none, removes it.

        Where groups overlap, the one that was added later wins.
        """
        self._set_group(pattern, settings)
        if not settings:
            del self._groups[pattern]

    def _set_group(self, pattern: str, settings: Mapping[str, Any]) -> None:
        who = f"{type(self).__name__}: group {pattern!r}"
        checks = {"lr": NOT_NEGATIVE, **self.CHECKS}
        if not isinstance(pattern, str):
            raise InvalidArgument(f"{who}: it must be named by a pattern such as 'layer1.*'")
        checked = {
            options.choice(who, "a setting", name, checks): checks[name](who, name, value)
            for name, value in settings.items()
        }
        group = self._groups.setdefault(pattern, {})
        if "lr" in checked:
            group.setdefault("lr_state", _Rate(0)).load(np.array(checked.pop("lr")))
        group.update(checked)

    def penalties(self, model: Module) -> Penalties:
        """The L1 and L2 penalties of the model's parameters, apart from frozen ones."""
        if not isinstance(model, Module):
            raise InvalidArgument(f"penalties: got {type(model).__name__}; expected nn.Module")

        def record() -> list[Value]:
            l1 = l2 = views.full((), 0, FLOAT64)
            for parameter, called in names_of(walk(model)).items():
                own = self.for_parameter(called)
                w = wide(trace.current().value_of(parameter, "penalties"))
                if (own.l1 or own.l2) and not parameter.frozen:
                    sizes, squares = sums(range(w.ndim), ops.absolute(w), w * w)
                    l1, l2 = l1 + sizes * own.l1, l2 + squares * (own.l2 / 2)
            return [l1, l2]

        found = self._plans.run("penalties", record, (), (version(model), self.version()))
        return Penalties(*map(float, found))

    @abstractmethod
    def rule(self) -> Rule: ...

    def implied_gradient(self, before: Sequence[Array], after: Sequence[Array]) -> Array | None:
        """The gradient of one update, worked back from the weight and moments around it."""
        return None

    def for_parameter(self, names: Sequence[str]) -> Self:
        """A shallow copy with the settings of a parameter's groups."""
        own = copy.copy(self)
        for pattern, settings in self._groups.items():
            vars(own).update(settings if any(matches(name, pattern) for name in names) else {})
        return own

    def rules(self, names: Names) -> dict[Parameter, tuple[Self, Rule]]:
        """Each parameter's settings and rule. It refuses a group that matches no parameter."""
        every = [name for own in names.values() for name in own]
        matching(f"{type(self).__name__}: groups", "parameter", every, self._groups)
        return {p: (own := self.for_parameter(called), own.rule()) for p, called in names.items()}

    def version(self) -> Hashable:
        groups = tuple((pattern, *own.items()) for pattern, own in self._groups.items())
        return self, groups, *(getattr(self, name) for name in self.CHECKS)

    def record_update(self, names: Names, gradients: Mapping[Parameter, Value]) -> None:
        """Records one step's updates, of those parameters that have a gradient."""
        now = trace.current()
        for parameter, (own, rule) in self.rules(names).items():
            if (grad := gradients.get(parameter)) is None:
                continue
            scalars: Sequence[Value] = [own.lr_state * self._lr_factor]
            if rule.scalars:
                steps = self.moments.steps(parameter).advance()
                scalars = record_all(rule.scalars, *scalars, steps)
            if own.l1 or own.l2:
                grad = mapped(_penalty, parameter, grad, constants=(own.l1, own.l2))
            states = [parameter, *(self.moments.of(parameter, n) for n in range(rule.moments))]
            typed = [cast(scalar, widened(parameter.dtype)) for scalar in scalars]
            results = record_all(rule.update, parameter, grad, *states[1:], *typed)
            for state, result in zip(states, results, strict=True):
                now.assign(state, cast(result, state.dtype))

    def settings(self) -> dict[str, Any]:
        groups = {
            pattern: dict(
                ("lr", float(x.value)) if k == "lr_state" else (k, x) for k, x in own.items()
            )
            for pattern, own in self._groups.items()
        }
        return {"lr": self.lr, **{name: getattr(self, name) for name in self.CHECKS}, **groups}


def _penalty(w: Term, g: Term, l1: float, l2: float) -> Term:
    if l1:
        g = g + where(w > 0, w.like(l1), where(w < 0, w.like(-l1), 0))
    return w.fma(l2, g) if l2 else g
