"""What an optimiser remembers of each parameter."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from plait.core import options
from plait.core.dtypes import FLOATS, widened
from plait.core.errors import InvalidArgument
from plait.core.layout import order_of
from plait.graph import trace
from plait.graph.kinds import cast
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.nn.parts import Counter, Parameter


class Moments:
    """A moment is made, as zeros, when first needed. `made` has them by parameter and number."""

    def __init__(self) -> None:
        self.made: dict[tuple[Parameter, int], State] = {}
        self._steps: dict[Parameter, Counter] = {}

    def of(self, parameter: Parameter, n: int) -> State:
        if (parameter, n) not in self.made:
            self.made[parameter, n] = zeros_like(parameter)
        return self.made[parameter, n]

    def steps(self, parameter: Parameter) -> Counter:
        """A parameter has its own step count, since it may have been frozen or added later."""
        return self._steps.setdefault(parameter, Counter(in_state_dict=False))

    def named(self, parameters: Mapping[str, Parameter]) -> dict[str, State]:
        """The moments and step counts so far, as "0/name", "1/name" and "steps/name"."""
        names = {parameter: name for name, parameter in parameters.items()}
        steps = {(parameter, "steps"): count for parameter, count in self._steps.items()}
        every = [*self.made.items(), *steps.items()]
        return {f"{role}/{names[p]}": state for (p, role), state in every if p in names}

    def make(self, parameters: Mapping[str, Parameter], keys: Iterable[str]) -> None:
        """Makes the moments and step counts that `named` would list under these keys."""
        for role, _, name in (key.partition("/") for key in keys):
            if name in parameters and role == "steps":
                self.steps(parameters[name])
            elif name in parameters and role.isdecimal():
                self.of(parameters[name], int(role))


class Memory:
    """What an optimiser remembers of one parameter, while its `update` is traced.

    `memory[0]`, `memory[1]` and so on are tensors of the parameter's shape, which start as zeros
    and can be assigned. `step` counts the parameter's updates, from 1.
    """

    def __init__(self, moments: Moments, parameter: Parameter) -> None:
        self._moments, self._parameter = moments, parameter
        self._assigned = dict[int, Value]()

    def _state(self, n: int) -> State:
        return self._moments.of(self._parameter, options.integer("memory", "the index", n, 0, 99))

    def __getitem__(self, n: int) -> Any:
        state = self._state(n)
        return (
            self._assigned[n] if n in self._assigned else trace.current().value_of(state, "memory")
        )

    def __setitem__(self, n: int, value: Any) -> None:
        self._assigned[n] = as_update(f"memory[{n}]", value, self._state(n))

    @functools.cached_property
    def count(self) -> Value:
        return self._moments.steps(self._parameter).advance()

    @property
    def step(self) -> Any:
        return cast(self.count, widened(self._parameter.dtype))

    def store(self) -> None:
        for n, value in self._assigned.items():
            trace.current().assign(self._state(n), value)


def as_update(name: str, value: Any, state: State) -> Value:
    if not isinstance(value, Value) or value.shape != state.shape or value.dtype not in FLOATS:
        raise InvalidArgument(
            f"update: {name} is {value!r}; it must be a float tensor of {state.shape}"
        )
    return cast(value, state.dtype)


def zeros_like(parameter: State) -> State:
    """A state in the parameter's memory order, and in the type that arithmetic on it has."""
    zeros = np.broadcast_to(np.zeros((), widened(parameter.dtype)), parameter.shape)
    return State(zeros, order=order_of(parameter.spec.strides))
