"""Activation functions and their gradients."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from plait.core import options
from plait.graph.call import call
from plait.graph.formula import Term, where
from plait.graph.kinds import Elementwise
from plait.graph.nodes import Gradients, Node, Value
from plait.graph.trace import record
from plait.ops.checks import Blend, Tensor, expect_shape, float_type


class Activation(Elementwise):
    @property
    def keeps_sign(self) -> bool:
        """Whether `backward` may be given y for x. A step then stores one tensor, not two."""
        return False

    @abstractmethod
    def backward(self, dy: Term, x: Term) -> Term: ...

    def check(self, *inputs: Value) -> None:
        float_type(self.name, x=inputs[0])

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        saved = node.outputs if self.keeps_sign else node.inputs
        return [record(ActivationBackward(self), *grads, *saved)]


@dataclass(frozen=True)
class ActivationBackward(Elementwise):
    forward: Activation

    @property
    def name(self) -> str:
        return f"{self.forward.name}_backward"

    def check(self, dy: Value, x: Value) -> None:
        float_type(self.name, dy=dy, x=x)
        expect_shape(self.name, "dy", dy, x.shape, "like x")

    def formula(self, dy: Term, x: Term) -> Term | Sequence[Term]:
        return self.forward.backward(dy, x)


@dataclass(frozen=True)
class Relu(Activation):
    propagate_nan: bool

    @property
    def keeps_sign(self) -> bool:
        return True

    def formula(self, x: Term) -> Term:
        return where(x < 0, 0, x) if self.propagate_nan else where(x > 0, x, 0)

    def backward(self, dy: Term, x: Term) -> Term:
        return where(x <= 0, 0, dy) if self.propagate_nan else where(x > 0, dy, 0)


@dataclass(frozen=True)
class LeakyRelu(Activation):
    slope: float

    @property
    def keeps_sign(self) -> bool:
        return self.slope >= 0

    def formula(self, x: Term) -> Term:
        return where(x > 0, x, x * self.slope)

    def backward(self, dy: Term, x: Term) -> Term:
        return where(x > 0, dy, dy * self.slope)


def relu(
    x: Tensor, *, propagate_nan: bool = True, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """max(x, 0). A NaN stays NaN, or with `propagate_nan=False` becomes 0."""
    op = Relu(options.flag("relu", "propagate_nan", propagate_nan))
    return call(op, x, out=out, blend=blend)


def relu_backward(
    dy: Tensor, x: Tensor, *, propagate_nan: bool = True, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """dy where x > 0, else 0. The forward result may be given for `x`."""
    op = Relu(options.flag("relu_backward", "propagate_nan", propagate_nan))
    return call(ActivationBackward(op), dy, x, out=out, blend=blend)


def leaky_relu(
    x: Tensor, *, slope: float = 0.01, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """max(0, x) + slope * min(0, x), for any slope."""
    return call(LeakyRelu(options.number("leaky_relu", "slope", slope)), x, out=out, blend=blend)


def leaky_relu_backward(
    dy: Tensor, x: Tensor, *, slope: float = 0.01, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """dy where x > 0, else slope * dy."""
    op = LeakyRelu(options.number("leaky_relu_backward", "slope", slope))
    return call(ActivationBackward(op), dy, x, out=out, blend=blend)
