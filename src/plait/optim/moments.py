"""What an optimiser remembers of each parameter."""

from collections.abc import Iterable, Mapping

import numpy as np

from plait.core.dtypes import widened
from plait.core.layout import order_of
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


def zeros_like(parameter: Parameter) -> State:
    """A state in the parameter's memory order, and in the type that arithmetic on it has."""
    zeros = np.broadcast_to(np.zeros((), widened(parameter.dtype)), parameter.shape)
    return State(zeros, order=order_of(parameter.spec.strides))
