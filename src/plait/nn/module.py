"""The base of layers and models."""

from __future__ import annotations

import argparse
from collections.abc import Hashable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument, Unsupported
from plait.core.layout import Order
from plait.graph import trace
from plait.graph.formula import Term
from plait.graph.kinds import mapped
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.runtime.inputs import to_array
from plait.runtime.plan import PlanCache, check_arity

_PLANS = "_plait_plans"
_SETTINGS = (bool, int, float, str, type(None), np.generic)


class Parameter(State):
    """A tensor that an optimiser trains. It holds a copy of `initial`.

    `order` lists the axes as they should lie in memory, outermost first.
    """

    def __init__(self, initial: Any, *, order: Order | None = None) -> None:
        super().__init__(initial, order=order)
        if self.dtype not in FLOATS:
            raise InvalidArgument(f"Parameter: got {self.dtype}; a parameter must be a float array")


class Counter(State):
    """An integer that a training step advances. A state dict may lack it."""

    def __init__(self, *, in_state_dict: bool) -> None:
        super().__init__(np.zeros((), np.int64))
        self.in_state_dict = in_state_dict

    def advance(self) -> None:
        """Records adding 1."""
        trace.current().assign(self, mapped(_next, self))


def _next(count: Term) -> Term:
    return count + 1


class _Pass(NamedTuple):
    """What a model is being traced for, and where in it each module is."""

    training: bool
    paths: dict[int, str]


_pass: ContextVar[_Pass | None] = ContextVar("pass", default=None)


class _LayerError(InvalidArgument):
    """An error that already names its layer."""


class Module:
    """Subclass it and write `forward`. Its attributes, lists and dicts are searched for parts.

    `forward` is traced, not run: once for each kind of input, and again if an attribute changes.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(f"{type(self).__name__} has no forward method")

    @property
    def training(self) -> bool:
        """Whether `forward` is being traced for a training step."""
        now = _pass.get()
        return now is not None and now.training

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Runs inference on arrays. Inside a traced function, records `forward`."""
        if not trace.active():
            if options:
                raise InvalidArgument(f"{type(self).__name__}: pass inputs by position")
            plans = vars(self).get(_PLANS) or vars(self).setdefault(_PLANS, PlanCache())
            return plans.run(type(self).__name__, self, inputs, version(self))
        now = _pass.get()
        if now is None:
            return traced(self, inputs, options, training=False)
        try:
            check_arity(f"{type(self).__name__}.forward", self.forward, *inputs, **options)
            return self.forward(*inputs, **options)
        except InvalidArgument as error:
            path = path_of(self)
            if not path or isinstance(error, _LayerError):
                raise
            raise _LayerError(f"layer {path} ({type(self).__name__}): {error}") from error

    def parameters(self) -> dict[str, Parameter]:
        """Each parameter once, under the first of its names."""
        first: dict[Parameter, str] = {}
        for name, part in _walk(self):
            if isinstance(part, Parameter):
                first.setdefault(part, name)
        return {name: parameter for parameter, name in first.items()}

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters and running statistics, with PyTorch's names and shapes."""
        return {name: np.array(state.value, order="C") for name, state in self._stored().items()}

    def load_state_dict(self, arrays: Mapping[str, Any]) -> None:
        """Loads every entry or none. The error names what is missing, extra or misshapen."""
        who, states = "load_state_dict", self._stored()
        if not isinstance(arrays, Mapping):
            raise InvalidArgument(f"{who}: got {type(arrays).__name__}; expected a mapping")
        given = {
            name: to_array(arrays[name], f"{who}: {name}") for name in states if name in arrays
        }
        problems = [f"{name!r} is not in the model" for name in arrays if name not in states]
        for name, state in states.items():
            if name not in given:
                problems += [] if isinstance(state, Counter) else [f"{name!r} is missing"]
            elif not state.accepts(given[name]):
                problems.append(
                    f"{name!r} is {given[name].dtype} {given[name].shape}, "
                    f"not {state.dtype} {state.shape}"
                )
        if problems:
            more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
            raise InvalidArgument(f"{who}: {'; '.join(problems[:8])}{more}")
        for name, array in given.items():
            states[name].load(array)

    def _stored(self) -> dict[str, State]:
        return {
            name: part
            for name, part in _walk(self)
            if isinstance(part, State) and (not isinstance(part, Counter) or part.in_state_dict)
        }

    def _parts(self) -> Mapping[str, Any]:
        """The attributes, under the names that their parameters' names start with."""
        return vars(self)


def traced(model: Module, inputs: Any, options: Mapping[str, Any], *, training: bool) -> Any:
    """Records the model's forward pass for training or for inference."""
    paths = {id(part): name for name, part in reversed(_walk(model))}
    token = _pass.set(_Pass(training, paths))
    try:
        return model(*inputs, **options)
    finally:
        _pass.reset(token)


def path_of(module: Module) -> str:
    """The module's name in the model that is being traced."""
    now = _pass.get()
    return now.paths.get(id(module), "") if now else ""


def version(model: object) -> Hashable:
    """Changes when a part of the model is added, removed or replaced, or a setting changes."""
    parts = [("", model), *(_walk(model) if isinstance(model, Module) else ())]
    return tuple([(name, x if isinstance(x, _SETTINGS) else _Same(x)) for name, x in parts])


class _Same:
    """Equal to another wrapper of the very same object, which it keeps alive."""

    __slots__ = ("part",)

    def __init__(self, part: object) -> None:
        self.part = part

    def __hash__(self) -> int:
        return id(self.part)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.part is self.part


def _walk(model: Module) -> list[tuple[str, Any]]:
    """Every module and every leaf below `model`, with its dotted name."""
    found: list[tuple[str, Any]] = []
    _visit("", model._parts().items(), (id(model),), found)
    return found


def _visit(
    prefix: str,
    parts: Iterable[tuple[Any, Any]],
    above: tuple[int, ...],
    found: list[tuple[str, Any]],
) -> None:
    for key, part in parts:
        # A part may refer back to a module above it, or be a value that `forward` left behind.
        if key == _PLANS or id(part) in above or isinstance(part, Value):
            continue
        name = f"{prefix}{key}"
        if isinstance(part, list | tuple):
            _visit(name + ".", enumerate(part), (*above, id(part)), found)
        elif isinstance(part, dict):
            _visit(name + ".", part.items(), (*above, id(part)), found)
        else:
            found.append((name, part))
            if isinstance(part, Module):
                _visit(name + ".", part._parts().items(), (*above, id(part)), found)
            elif isinstance(part, SimpleNamespace | argparse.Namespace) or is_dataclass(part):
                _visit(name + ".", getattr(part, "__dict__", {}).items(), (*above, id(part)), found)
