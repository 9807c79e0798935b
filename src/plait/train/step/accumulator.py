"""The parameters' gradients between a backward pass and the update."""

from collections.abc import Collection, Mapping

import numpy as np

from plait import ops
from plait.core.arrays import Array
from plait.graph import trace
from plait.graph.blend import blended
from plait.graph.kinds import cast
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.nn.parts import Parameter
from plait.optim.moments import zeros_like


class Accumulator:
    """`waiting` has the parameters whose buffers hold a gradient. The others' hold nothing of use.

    `steps` and `samples` count what `Network.step` has put there.
    """

    def __init__(self) -> None:
        self.buffers: dict[Parameter, State] = {}
        self.waiting: set[Parameter] = set()
        self.steps = self.samples = 0

    def clear(self) -> None:
        self.waiting, self.steps, self.samples = set(), 0, 0

    def record(self, gradients: Mapping[Parameter, Value], factors: tuple[Value, Value]) -> None:
        """Records buffer = a * gradient + b * buffer."""
        now = trace.current()
        for parameter, grad in gradients.items():
            if parameter not in self.buffers:
                self.buffers[parameter] = zeros_like(parameter)
            state = self.buffers[parameter]
            old = now.value_of(state, "backward")
            now.assign(state, blended("backward", cast(grad, old.dtype), old, factors, old.dtype))

    def factors(self, a: float, b: float) -> tuple[Array, Array]:
        """The a and b for `record`. If nothing is waiting, b is 0, so buffers need no clearing."""
        return np.array(float(a)), np.array(float(b) if self.waiting else 0.0)

    def scale(self, parameters: Collection[Parameter], factor: float) -> None:
        """Applies a blend's b to waiting gradients that a backward pass did not reach."""
        for state in (self.buffers[parameter] for parameter in parameters if factor != 1):
            state.load(ops.multiply(state, factor) if factor else np.broadcast_to(0.0, state.shape))

    def prepare(self, parameters: Collection[Parameter]) -> None:
        """Clears the buffers of parameters that join others which are waiting already."""
        for parameter in set(parameters) - self.waiting if self.waiting else ():
            self.buffers[parameter].load(np.broadcast_to(0.0, parameter.shape))
