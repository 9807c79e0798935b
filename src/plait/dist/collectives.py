"""Collectives on arrays, or on values inside a plan. Every rank of the group must make the call."""

from collections.abc import Sequence
from typing import Any

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.dist.group import agree
from plait.graph import trace
from plait.graph.call import call
from plait.ops.checks import Blend, Tensor, type_of
from plait.ops.ranks import collectives
from plait.ops.ranks.transfer import Group


def agree_on(who: str, groups: Sequence[Any], tensors: dict[str, Any], **settings: Any) -> None:
    """Checks that all ranks have like arguments. Later checks then fail on all ranks or on none."""
    for group in groups:
        if not isinstance(group, Group):
            raise InvalidArgument(f"{who}: group is {group!r}; expected one such as mesh.world")
    if (now := trace.active()) and now.is_for_a_cache:
        return  # Other ranks may have this plan cached. The plans are compared when they run.
    described = [f"{name} {_described(x)}" for name, x in tensors.items()]
    agree(who, groups, ", ".join(described + [f"{k}={x!r}" for k, x in settings.items()]))


def _described(tensor: Any) -> str:
    try:
        shape, dtype = type_of("", tensor)
    except InvalidArgument:
        return "None" if tensor is None else type(tensor).__name__
    return f"{dtype} {shape}"


def _along(kind: Any, who: str, x: Tensor, group: Group, axis: int, **into: Any) -> Tensor:
    agree_on(who, [group], {"x": x}, axis=axis)
    return call(
        kind(group, *options.axis_numbers(who, [axis], len(type_of(who, x).shape))), x, **into
    )


def all_reduce(x: Tensor, *, group: Group, out: Tensor = None, blend: Blend = None) -> Tensor:
    """The sum of all ranks' x. It has the same bits on each."""
    agree_on("all_reduce", [group], {"x": x})
    return call(collectives.AllReduce(group), x, out=out, blend=blend)


def all_gather(
    x: Tensor, *, group: Group, axis: int = 0, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """All ranks' x, joined along `axis` in their order."""
    return _along(collectives.AllGather, "all_gather", x, group, axis, out=out, blend=blend)


def reduce_scatter(
    x: Tensor, *, group: Group, axis: int = 0, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """Rank r gets piece r, along `axis`, of the sum of all ranks' x."""
    return _along(collectives.ReduceScatter, "reduce_scatter", x, group, axis, out=out, blend=blend)


def all_to_all(
    x: Tensor, *, group: Group, axis: int = 0, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """Piece q of rank r's result, along `axis`, is piece r of rank q's x."""
    return _along(collectives.AllToAll, "all_to_all", x, group, axis, out=out, blend=blend)


def broadcast(
    x: Tensor, *, group: Group, root: int = 0, out: Tensor = None, blend: Blend = None
) -> Tensor:
    """The x of rank `root`. On the other ranks, x only gives the shape and type."""
    agree_on("broadcast", [group], {"x": x}, root=root)
    op = collectives.Broadcast(group, options.integer("broadcast", "root", root, 0, group.size - 1))
    return call(op, x, out=out, blend=blend)
