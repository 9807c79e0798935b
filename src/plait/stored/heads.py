"""The last layer of a classifier, found in its stored graph."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from plait.core import seeding
from plait.core.arrays import Array
from plait.stored import format
from plait.stored.format import Routine, StoredGraph
from plait.stored.model import GraphModel

# A shift of a class's logit passes through these unchanged.
_PASSING = {format.READ, "reshape", "identity", "cast", "astype", "global_avg_pool", "name"}
_PASSING |= {"adaptive_avg_pool", "stop_gradient", "scale_gradient"}


class Head(NamedTuple):
    """The names of a layer's parameters. The weight has the classes along `axis`."""

    weight: str | None
    axis: int
    bias: str | None
    share: float  # How much of the layer's output is in the model's.


def heads_of(graph: StoredGraph) -> list[Head]:
    """One layer, or several whose outputs are averaged. Empty if the model ends otherwise."""
    routine = graph.inference[-1]
    try:
        found = list(_heads(routine, routine[-1].arguments[0], 1.0))
    except (LookupError, RecursionError, TypeError, ZeroDivisionError):
        return []
    return found if math.isclose(sum(head.share for head in found), 1) else []


def _heads(routine: Routine, result: Any, share: float) -> Iterator[Head]:
    """Raises LookupError or TypeError where it meets something else."""
    op, given, options, _ = routine[result["step"]]
    if op in _PASSING or (op == "reduce" and given[1] == "mean"):
        yield from _heads(routine, given[0], share)
    elif op in ("multiply", "divide"):
        yield from _heads(routine, given[0], share * given[1] ** (1 if op == "multiply" else -1))
    elif op in ("linear", "conv", "matmul"):
        entry = options.get("bias") or next(iter(given[2:]), None)
        if (bias := _part(routine, entry)) is None and entry is not None:
            raise LookupError(op)
        yield Head(*_weight(routine, result), bias, share)
    elif op != "add":
        raise LookupError(op)
    elif bias := _part(routine, given[0]) or _part(routine, given[1]):
        product = given[not _part(routine, given[1])]
        yield Head(*_weight(routine, product), bias, share)
    else:
        for term in given:
            yield from _heads(routine, term, share)


def _part(routine: Routine, entry: Any) -> str | None:
    if isinstance(entry, dict) and "step" in entry and routine[entry["step"]].op == format.READ:
        entry = routine[entry["step"]].arguments[0]
    return entry.get("part") if isinstance(entry, dict) else None


def _weight(routine: Routine, product: Any) -> tuple[str | None, int]:
    op, given, _, _ = routine[product["step"]]
    if op not in ("linear", "conv", "matmul"):
        return None, 0
    weight, axis = given[1], int(op == "matmul")
    if "step" in weight and routine[weight["step"]].op == "transpose":
        weight, axis = routine[weight["step"]].arguments[0], 1 - axis
    return _part(routine, weight), axis


def with_new_heads(
    graph: StoredGraph, state: Mapping[str, Array], classes: int
) -> GraphModel | None:
    """The model with fresh last layers for that many classes. None if it has none to replace."""
    heads, fresh = heads_of(graph), dict[str, Array]()
    for weight, axis, bias, _ in heads:
        if weight is None:
            return None
        shape = list(state[weight].shape)
        bound, shape[axis] = math.sqrt(shape[axis] / state[weight].size), classes
        for name, own in (weight, shape), (bias, [classes]):
            if name is not None:
                fresh[name] = (
                    seeding.generator().uniform(-bound, bound, own).astype(state[name].dtype)
                )
    return GraphModel(graph, {**state, **fresh}) if heads else None
