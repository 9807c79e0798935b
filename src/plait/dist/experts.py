"""The fused expert-parallel matmuls: their arguments and checks."""

from collections.abc import Sequence
from typing import Any

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.dist.collectives import agree_on
from plait.dist.mesh import Mesh
from plait.graph import views
from plait.graph.call import call, call_all
from plait.graph.nodes import Recipe, Value
from plait.graph.trace import record, record_all
from plait.ops.activation import Unary, fused
from plait.ops.checks import Blend, Tensor, float_type, parameter_type
from plait.ops.ranks.experts import AlltoallAllgatherBmm, BmmReducescatterAlltoall
from plait.ops.ranks.stages import Sharding
from plait.ops.ranks.transfer import ALONE, Group

_ACTIVATIONS = ("gelu", "silu", "relu", "fast_gelu")


def groups_of(who: str, mesh: Any) -> tuple[Group, Group]:
    """The expert group and the tensor group."""
    if not isinstance(mesh, Mesh | None):
        raise InvalidArgument(f"{who}: mesh is {mesh!r}; expected a plait.dist.Mesh")
    return (ALONE, ALONE) if mesh is None else (mesh.expert, mesh.tensor)


def checked_activation(who: str, name: Any) -> Unary | None:
    if name is not None and options.choice(who, "activation", name, _ACTIVATIONS) == "gelu":
        return fused(who, ("gelu", "tanh"))
    return fused(who, name)


def _by_tokens(who: str, shard: Any) -> bool:
    return options.choice(who, "shard", shard, ("hidden", "tokens")) == "tokens"


def _check(who: str, x: Value, w: Value, fits: bool, rule: str, groups: Sequence[Group]) -> None:
    float_type(who, x=x, w=w)
    if not fits:
        raise InvalidArgument(
            f"{who}: x has shape {x.shape} and w {w.shape}; with ep={groups[0].size} and "
            f"tp={groups[1].size} they must be {rule}, and not empty"
        )


def _padded(*values: Value) -> list[int]:
    """Three sizes of each, or zeros for one that has another number of axes."""
    return [size for value in values for size in (value.shape if value.ndim == 3 else (0, 0, 0))]


def _bias(who: str, x: Value, bias: Value | None, experts: int, width: int) -> list[Value]:
    if bias is None:
        return []
    parameter_type(who, x, bias=bias)
    if bias.shape not in ((experts, width), (experts, 1, width)):
        raise InvalidArgument(
            f"{who}: bias has shape {bias.shape}; expected {experts, width} or {experts, 1, width}"
        )
    return [views.reshape(bias, (experts, width))]


def _gather_and_multiply(
    who: str,
    groups: tuple[Group, Group],
    by_tokens: bool,
    activation: Unary | None,
    wanted: tuple[bool, ...],
    x: Value,
    w: Value,
    bias: Value | None = None,
) -> Sequence[Value]:
    every, rows, width, experts, hidden, columns = sizes = _padded(x, w)
    sharding = Sharding(groups[0].size, groups[1].size, by_tokens, experts, rows, width)
    expected = sharding.scattered_shape[0], sharding.gathered_shape[2]
    fits = all(sizes) and (every, hidden) == expected
    rule = f"{'(E, C / tp, H)' if by_tokens else '(E, C, H / tp)'} and (E / ep, H, M / tp)"
    _check(who, x, w, fits, rule, groups)
    op = AlltoallAllgatherBmm(*groups, sharding, activation)
    results = record_all(op, x, w, *_bias(who, x, bias, experts, columns))
    return [y for y, is_wanted in zip(results, wanted, strict=True) if is_wanted]


def alltoall_allgather_bmm(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    mesh: Mesh | None,
    shard: str = "hidden",
    activation: str | None = None,
    return_gathered: bool = False,
    return_preactivation: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Brings every rank's rows for this rank's experts here, and multiplies them by their weights.

    Returns activation(gathered @ w + bias), the gathered rows, and the preactivation. The last
    two are None unless they are asked for. "gelu" is the tanh form.
    """
    who = "alltoall_allgather_bmm"
    flags = {"return_gathered": return_gathered, "return_preactivation": return_preactivation}
    groups, tensors = groups_of(who, mesh), {"x": x, "w": w, "bias": bias}
    agree_on(who, groups[::-1], tensors, shard=shard, activation=activation, **flags)
    wanted = (True, *(options.flag(who, *flag) for flag in flags.items()))
    if return_preactivation and activation is None:
        raise InvalidArgument(f"{who}: without an activation there is no preactivation to return")
    settings = groups, _by_tokens(who, shard), checked_activation(who, activation), wanted
    found = iter(call_all(Recipe(who, _gather_and_multiply, settings), (x, w), (), {"bias": bias}))
    y1, y2, y3 = (next(found) if is_wanted else None for is_wanted in wanted)
    return y1, y2, y3


def _multiply_and_scatter(
    who: str,
    groups: tuple[Group, Group],
    by_tokens: bool,
    x: Value,
    w: Value,
    bias: Value | None = None,
) -> Value:
    (ep, tp), sizes = (group.size for group in groups), _padded(x, w)
    experts, rows, depth, *matrices, hidden = sizes
    own = (rows // (ep * tp), hidden) if by_tokens else (rows // ep, hidden // tp)
    sharding = Sharding(ep, tp, by_tokens, experts, *own)
    divides = sharding.gathered_shape[1:] == (rows, hidden)
    fits = all(sizes) and matrices == [experts, depth] and divides
    divided = "C" if by_tokens else "H"
    rule = f"(L, ep C, M / tp) and (L, M / tp, H), with {divided} a multiple of tp"
    _check(who, x, w, fits, rule, groups)
    op = BmmReducescatterAlltoall(*groups, sharding, bias is not None)
    return record(op, x, w, *_bias(who, x, bias, experts, sharding.width))


def bmm_reducescatter_alltoall(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    mesh: Mesh | None,
    shard: str = "hidden",
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """Multiplies, sums over the tensor group, adds the bias, and returns each row to its rank."""
    who = "bmm_reducescatter_alltoall"
    groups = groups_of(who, mesh)
    agree_on(who, groups[::-1], {"x": x, "w": w, "bias": bias}, shard=shard)
    recipe = Recipe(who, _multiply_and_scatter, (groups, _by_tokens(who, shard)))
    return call(recipe, x, w, optional={"bias": bias}, out=out, blend=blend)
