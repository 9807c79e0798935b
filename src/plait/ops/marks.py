"""Operators that leave values alone, and mark them in the graph."""

from plait.core.errors import InvalidArgument
from plait.graph.call import call
from plait.graph.views import Named, StopGradient
from plait.ops.checks import Tensor


def stop_gradient(x: Tensor) -> Tensor:
    """x, as a constant: no gradient flows back through it."""
    return call(StopGradient(), x)


def name(x: Tensor, name: str) -> Tensor:
    """x, under a name that `plait.plan(..., named=[name])` can ask for.

    The gradient that flows back through the result is named `name + ".grad"`.
    """
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f"name: the name is {name!r}; it must be text")
    return call(Named(name), x)
