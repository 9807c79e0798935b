"""The optional scale and bias of the norms that work on each sample by itself."""

from collections.abc import Callable, Sequence
from typing import Any

from plait.core.dtypes import widened
from plait.core.layout import Shape
from plait.graph import views
from plait.graph.call import call_all, places
from plait.graph.kinds import cast
from plait.graph.nodes import Recipe, Value
from plait.ops.checks import Blend, Tensor, expect_shape, float_type, parameter_type, pulled_back


def given_parameters(
    who: str, x: Value, shape: Shape, reason: str, scale: Value | None, bias: Value | None
) -> list[Value]:
    """A norm's scale and bias in the type that it computes in. A missing one changes nothing."""
    found, dtype = [], widened(float_type(who, x=x))
    for name, value, neutral in ("scale", scale, 1), ("bias", bias, 0):
        if value is not None:
            parameter_type(who, x, **{name: value})
            expect_shape(who, name, value, shape, reason)
        found.append(views.full(shape, neutral, dtype) if value is None else cast(value, dtype))
    return found


def norm_gradients(
    who: str,
    forward: Callable[..., Value],
    has_bias: bool,
    x: Value,
    dy: Value,
    scale: Value | None,
) -> Sequence[Value]:
    if scale is None:
        return pulled_back(who, forward, dy, x)
    bias = [views.full(scale.shape, 0, scale.dtype)] if has_bias else []
    return pulled_back(who, forward, dy, x, scale, *bias)


def call_backward(
    recipe: Recipe, x: Tensor, dy: Tensor, scale: Tensor, out: Any, blends: Sequence[Blend]
) -> tuple[Tensor, ...]:
    """Without a scale, the only result is dx."""
    into = places(recipe.name, out, blends[:1] if scale is None else blends)
    return tuple(call_all(recipe, (x, dy), into, {"scale": scale}))
