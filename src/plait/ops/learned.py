"""Activations with learned parameters: PReLU and threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.errors import InvalidArgument
from plait.graph import views
from plait.graph.call import call, call_all, places
from plait.graph.formula import Term, where
from plait.graph.kinds import Elementwise, Map, wide
from plait.graph.nodes import Gradients, Node, Recipe, Value
from plait.graph.trace import record, record_all
from plait.ops.checks import Blend, Tensor, float_type, only, parameter_type, pulled_back


@dataclass(frozen=True)
class Prelu(Elementwise):
    def formula(self, x: Term, slope: Term) -> Term:
        return where(x > 0, x, x * slope)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        return record_all(Map(_prelu_backward), only(grads), *node.inputs)


def _prelu_backward(dy: Term, x: Term, slope: Term) -> Sequence[Term]:
    return where(x > 0, dy, dy * slope), where(x > 0, 0, dy * x)


@dataclass(frozen=True)
class Threshold(Elementwise):
    def formula(self, x: Term, above: Term, below: Term, limit: Term) -> Term:
        return x * where(x > limit, above, below)

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        # The limit has no true gradient, so dy stands in for one.
        return [*record_all(Map(_threshold_backward), only(grads), *node.inputs), only(grads)]


def _threshold_backward(dy: Term, x: Term, above: Term, below: Term, limit: Term) -> Sequence[Term]:
    over = x > limit
    return dy * where(over, above, below), where(over, dy * x, 0), where(over, 0, dy * x)


def _forward(who: str, op: Elementwise, names: tuple[str, ...], x: Value, *given: Value) -> Value:
    float_type(who, x=x)
    parameter_type(who, x, **dict(zip(names, given, strict=True)))
    spread = []
    for name, parameter in zip(names, given, strict=True):
        if parameter.shape in ((), (1,)):
            parameter, axes = views.reshape(parameter, ()), range(0)
        elif parameter.shape in (x.shape[1:2], x.shape[1:]):
            axes = range(1, 1 + parameter.ndim)
        else:
            raise InvalidArgument(
                f"{who}: {name} has shape {parameter.shape}; for x of {x.shape} it must be one "
                f"value, {x.shape[1:2]} or {x.shape[1:]}"
            )
        # Widened first, so that a 16-bit parameter's gradient is summed before it is rounded.
        spread.append(views.broadcast(wide(parameter), x.shape, axes))
    return record(op, x, *spread)


def _backward(
    who: str, op: Elementwise, names: tuple[str, ...], dy: Value, *inputs: Value
) -> Sequence[Value]:
    return pulled_back(who, lambda *values: _forward(who, op, names, *values), dy, *inputs)


_PRELU, _THRESHOLD = (Prelu(), ("slope",)), (Threshold(), ("p", "q", "t"))


def prelu(x: Tensor, slope: Tensor, *, out: Tensor = None, blend: Blend = None) -> Tensor:
    """x where x > 0, else slope * x. There is one slope, one per channel or one per element."""
    return call(Recipe("prelu", _forward, _PRELU, in_place=True), x, slope, out=out, blend=blend)


def prelu_backward(
    dy: Tensor,
    x: Tensor,
    slope: Tensor,
    *,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
    parameter_blend: Blend = None,
) -> tuple[Tensor, ...]:
    """(dx, dslope)."""
    recipe = Recipe("prelu_backward", _backward, _PRELU, in_place=True)
    into = places(recipe.name, out, [blend, parameter_blend])
    return tuple(call_all(recipe, (dy, x, slope), into))


def threshold(
    x: Tensor, p: Tensor, q: Tensor, t: Tensor, *, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """p * x where x > t, else q * x. Each parameter is per channel or per element."""
    recipe = Recipe("threshold", _forward, _THRESHOLD, in_place=True)
    return call(recipe, x, p, q, t, out=out, blend=blend)


def threshold_backward(
    dy: Tensor,
    x: Tensor,
    p: Tensor,
    q: Tensor,
    t: Tensor,
    *,
    out: Sequence[Tensor] | None = None,
    blend: Blend = None,
    parameter_blend: Blend = None,
) -> tuple[Tensor, ...]:
    """(dx, dp, dq, dt). t has no true gradient; dt is the sum of dy."""
    recipe = Recipe("threshold_backward", _backward, _THRESHOLD, in_place=True)
    into = places(recipe.name, out, [blend, *[parameter_blend] * 3])
    return tuple(call_all(recipe, (dy, x, p, q, t), into))
