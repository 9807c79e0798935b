"""What all optimisers share: settings, parameter groups, moments and penalties."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from plait import ops
from plait.core import options
from plait.core.dtypes import FLOAT64
from plait.core.errors import InvalidArgument, Unsupported
from plait.core.spec import Spec
from plait.graph import trace, views
from plait.graph.formula import Term, where
from plait.graph.kinds import cast, mapped, sums, wide
from plait.graph.nodes import Type, Value
from plait.graph.state import State
from plait.nn.module import Module
from plait.nn.parts import Parameter, matches, matching, walk
from plait.nn.states import names as names_of
from plait.nn.versions import version
from plait.optim.depths import depths_of
from plait.optim.moments import Memory, Moments, as_update
from plait.runtime.inputs import to_any_array
from plait.runtime.plan import check_arity
from plait.runtime.plan_cache import PlanCache

Check: TypeAlias = Callable[[str, str, Any], Any]
Names: TypeAlias = Mapping[Parameter, Sequence[str]]
Groups: TypeAlias = Mapping[str, Mapping[str, Any]] | None

NOT_NEGATIVE: Check = functools.partial(options.number, least=0)
FRACTION: Check = functools.partial(options.number, least=0, most=1)
_PLAIN = bool | int | float | str | np.number | None


class Penalties(NamedTuple):
    """l1 * sum(|w|) and l2 / 2 * sum(w**2): the terms whose gradients the optimiser adds."""

    l1: float
    l2: float


class _Rate(State):
    """A number that plans read when they run."""

    def __init__(self, number: float) -> None:
        super().__init__(np.array(number, FLOAT64))
        self.number = float(number)  # Quicker to read than `value`, for the log of each step.

    def set(self, number: float) -> None:
        self.load(np.array(number, FLOAT64))
        self.number = float(number)


class Optimizer:
    """The base of the optimisers. One holds its parameters' moments, so it serves one model.

    `l1` and `l2` add l1 * sign(w) + l2 * w to each gradient. `groups` maps patterns of parameter
    names to settings of their own. Changing `lr` or `lr_factor` compiles nothing.

    For one of your own, subclass it and write `update`. The numbers and texts that a subclass keeps
    in attributes are its settings.
    """

    CHECKS: ClassVar[Mapping[str, Check]] = {"l1": NOT_NEGATIVE, "l2": NOT_NEGATIVE}

    def __init__(self, lr: float, l1: float = 0.0, l2: float = 0.0, groups: Groups = None) -> None:
        self.lr_state, self._lr_factor = _Rate(0), _Rate(1)
        self.lr, self.l1, self.l2 = lr, l1, l2
        self.check()
        self._tapered: dict[str, _Rate] = {}
        self._first = 1.0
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

    def __repr__(self) -> str:
        shown = (f"{name}={x!r}" for name, x in self.settings().items() if x or name == "lr")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: Any) -> None:
        check = self.CHECKS.get(name)
        super().__setattr__(name, check(type(self).__name__, name, value) if check else value)

    @property
    def lr(self) -> float:
        """The learning rate of every parameter whose group has none of its own."""
        return float(self.lr_state.value)

    @lr.setter
    def lr(self, rate: float) -> None:
        self.lr_state.set(NOT_NEGATIVE(type(self).__name__, "lr", rate))

    @property
    def lr_factor(self) -> float:
        """Multiplies every group's learning rate. It is what a schedule sets."""
        return float(self._lr_factor.value)

    @lr_factor.setter
    def lr_factor(self, factor: float) -> None:
        self._lr_factor.set(NOT_NEGATIVE(type(self).__name__, "lr_factor", factor))

    @property
    def rate(self) -> float:
        """`lr` times `lr_factor`."""
        return self.lr_state.number * self._lr_factor.number

    def set_group(self, pattern: str, /, **settings: Any) -> None:
        """Adds a group, changes its settings or, given none, removes it.

        Where groups overlap, the one that was added later wins.
        """
        self._set_group(pattern, settings)
        if not settings:
            del self._groups[pattern]

    def _set_group(self, pattern: str, settings: Mapping[str, Any]) -> None:
        who = f"{type(self).__name__}: group {pattern!r}"
        checks = {
            "lr": NOT_NEGATIVE,
            **dict.fromkeys(self._own_settings(), _as_it_is),
            **self.CHECKS,
        }
        if not isinstance(pattern, str):
            raise InvalidArgument(f"{who}: it must be named by a pattern such as 'layer1.*'")
        checked = {
            options.choice(who, "a setting", name, checks): checks[name](who, name, value)
            for name, value in settings.items()
        }
        group = self._groups.setdefault(pattern, {})
        if "lr" in checked:
            group.setdefault("lr_state", _Rate(0)).set(checked.pop("lr"))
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

    def taper(self, model: Module, x: Any, *, first: float) -> None:
        """Gives earlier layers lower rates, from `first` times the rate up to all of it.

        Each layer's factor is the same multiple of that before it. `x` is a batch for the model,
        or its `plait.spec`, from which the order of the layers is found. Nothing is run.
        """
        if not isinstance(model, Module):
            raise InvalidArgument(f"taper: got {type(model).__name__}; expected nn.Module")
        first = options.number("taper", "first", first, 1e-9, 1)
        given = (
            own if isinstance(own, Spec) else to_any_array(own, "taper")
            for own in (x if type(x) is tuple else [x])
        )
        depths = depths_of(model, [Type(own.shape, own.dtype) for own in given])
        named = names_of(walk(model))
        self._tapered = {named[p][0]: _Rate(first ** (1 - depth)) for p, depth in depths.items()}
        self._first = first

    def update(self, w: Any, g: Any, lr: Any, memory: Memory) -> Any:
        """The new value of the parameter `w`, from its gradient, written with `plait.ops`.

        It is traced once for each parameter, with `self` having the settings of its groups.
        """
        raise Unsupported(f"{type(self).__name__} has no update method")

    def check(self) -> None:
        """Refuses settings that do not go together."""

    def record_one(self, parameter: Parameter, g: Value, lr: Value, memory: Memory) -> Any:
        w = wide(trace.current().value_of(parameter, "update"))
        check_arity(f"{type(self).__name__}.update", self.update, w, g, lr, memory)
        return self.update(w, cast(g, w.dtype), cast(lr, w.dtype), memory)

    def for_parameter(self, names: Sequence[str]) -> Self:
        """A shallow copy with the settings of a parameter's groups."""
        own = copy.copy(self)
        for pattern, settings in self._groups.items():
            vars(own).update(settings if any(matches(name, pattern) for name in names) else {})
        return own

    def by_parameter(self, names: Names) -> dict[Parameter, Self]:
        """Each parameter's settings. It refuses a group that matches no parameter."""
        every = [name for own in names.values() for name in own]
        matching(f"{type(self).__name__}: groups", "parameter", every, self._groups)
        found = {parameter: self.for_parameter(called) for parameter, called in names.items()}
        for own in found.values():
            own.check()
        return found

    def _own_settings(self) -> dict[str, Any]:
        """Those of `CHECKS` come first. A list is one setting."""
        found = {name: getattr(self, name) for name in self.CHECKS}
        for name, value in vars(self).items():
            parts = value if isinstance(value, list | tuple) else [value]
            if not name.startswith("_") and all(isinstance(part, _PLAIN) for part in parts):
                found.setdefault(name, _as_it_is("", name, value))
        return found

    def version(self) -> Hashable:
        groups = tuple((pattern, *own.items()) for pattern, own in self._groups.items())
        tapered = next(iter(self._tapered.values()), None)
        return self, groups, tapered, *self._own_settings().values()

    def record_update(self, names: Names, gradients: Mapping[Parameter, Value]) -> None:
        """Records one step's updates, of those parameters that have a gradient."""
        for parameter, own in self.by_parameter(names).items():
            if (grad := gradients.get(parameter)) is None:
                continue
            lr, memory = own.lr_state * self._lr_factor, Memory(self.moments, parameter)
            if share := self._tapered.get(names[parameter][0]):
                lr = lr * share
            if own.l1 or own.l2:
                grad = mapped(_penalty, parameter, grad, constants=(own.l1, own.l2))
            made = own.record_one(parameter, grad, lr, memory)
            trace.current().assign(parameter, as_update("its result", made, parameter))
            memory.store()

    def settings(self) -> dict[str, Any]:
        groups = {
            pattern: dict(
                ("lr", float(x.value)) if k == "lr_state" else (k, x) for k, x in own.items()
            )
            for pattern, own in self._groups.items()
        }
        taper = {"taper": self._first} if self._tapered else {}
        return {"lr": self.lr, **self._own_settings(), **taper, **groups}


def _as_it_is(who: str, name: str, value: Any) -> Any:
    """A setting of a subclass's own, in a form that JSON and a plan's key can hold."""
    if isinstance(value, list | tuple):
        return tuple(_as_it_is(who, name, part) for part in value)
    if not isinstance(value, _PLAIN):
        raise InvalidArgument(f"{who}: {name} is {value!r}; it must be a number or a text")
    return value.item() if isinstance(value, np.number) else value


def _penalty(w: Term, g: Term, l1: float, l2: float) -> Term:
    if l1:
        g = g + where(w > 0, w.like(l1), where(w < 0, w.like(-l1), 0))
    return w.fma(l2, g) if l2 else g
