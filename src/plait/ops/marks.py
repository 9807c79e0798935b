"""Operators that leave values alone, and mark them in the graph."""

from dataclasses import dataclass

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.graph.call import call
from plait.graph.nodes import Gradients, Node
from plait.graph.views import Alias, Named, StopGradient
from plait.graph.vocabulary import word
from plait.ops.checks import Tensor, only


def stop_gradient(x: Tensor) -> Tensor:
    """x, as a constant: no gradient flows back through it."""
    return call(StopGradient(), x)


@dataclass(frozen=True)
class _ScaleGradient(Alias):
    factor: float

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return [only(grads) * self.factor]


@word
def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """x. The gradient that flows back through it is multiplied by `factor`."""
    return call(_ScaleGradient(options.number("scale_gradient", "factor", factor)), x)


def name(x: Tensor, name: str) -> Tensor:
    """x, under a name that `plait.plan(..., named=[name])` can ask for.

    The gradient that flows back through the result is named `name + ".grad"`.
    """
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f"name: the name is {name!r}; it must be text")
    return call(Named(name), x)
