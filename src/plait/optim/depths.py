"""How far into a model each parameter lies."""

from collections import defaultdict
from typing import Any

from plait.core.interrupts import contained
from plait.graph import trace
from plait.graph.nodes import Type, Value
from plait.nn import Module, Parameter


@contained
def depths_of(model: Module, inputs: list[Type]) -> dict[Parameter, float]:
    """From 0 for the first layer to 1 for the last, by the longest path from the input.

    A layer's weight and bias have one depth. A parameter that inference does not use has none.
    """
    with trace.tracing() as now:
        now.is_for_a_cache = True  # It will not run, so the ranks need not agree on it.
        owners = {now.value_of(own, "taper"): own for own in model.parameters().values()}
        depth = dict.fromkeys(given := list(map(now.input, inputs)), 0)
        model(*given)
    made_of: dict[Value, set[Any]] = defaultdict(set, {x: {own} for x, own in owners.items()})
    found = dict[Parameter, int]()
    for node in now.nodes:
        used = set().union(*(made_of[x] for x in node.inputs))
        if not (reached := [depth[x] for x in node.inputs if x in depth]):
            made_of.update(dict.fromkeys(node.outputs, used))
            continue
        # Only a matrix or a filter makes a new layer.
        own = max(reached) + any(len(parameter.shape) > 1 for parameter in used)
        depth.update(dict.fromkeys(node.outputs, own))
        found |= {parameter: max(own, 1) for parameter in used if parameter not in found}
    last = max(found.values(), default=1)
    return {
        parameter: (own - 1) / (last - 1) if last > 1 else 1 for parameter, own in found.items()
    }
