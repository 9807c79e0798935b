"""The module that runs a stored graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.graph import trace
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.nn import Module, Parameter, passes
from plait.nn.noise import Random
from plait.nn.parts import Counter
from plait.ops.checks import Tensor
from plait.stored import format
from plait.stored.format import StoredGraph, StoredPart
from plait.stored.replay import OtherSizeError, Player


def player_of(graph: StoredGraph, state: Mapping[str, Array]) -> Player:
    made = [(part, _made(part, state)) for part in graph.parts]
    parts = {name: own for part, own in made for name in part.names}
    return Player(parts, list(map(State, graph.constants)))


class GraphModel(Module):
    """A model that is data. Its state has the names that it had in the model's code."""

    def __init__(self, graph: StoredGraph, state: Mapping[str, Array]) -> None:
        self.graph, self._player = graph, player_of(graph, state)

    def __plait_parts__(self) -> Mapping[str, Any]:
        own = {name: x for name, x in vars(self).items() if name not in ("graph", "_player")}
        return {**self._player.parts, **own}

    def forward(self, *inputs: Tensor) -> Any:
        graph, values = self.graph, [trace.current().value_of(x, "the model") for x in inputs]
        given, recorded = _listed(values), _listed(graph.inputs)
        if [(x.ndim, x.dtype) for x in values] != [(len(s), dtype) for s, dtype in graph.inputs]:
            raise InvalidArgument(f"the model takes inputs like {recorded}, and got {given}")
        routines = graph.training if self.training else graph.inference
        try:
            routine = self._player.first_fit(routines, [x.type for x in values])
            return self._player.play(routine, values)
        except OtherSizeError as error:
            raise InvalidArgument(
                f"the model was recorded with {recorded}, and cannot take {given}: {error}"
            ) from error

    def check(self) -> None:
        """Traces each mode at the recorded sizes, so that a damaged graph fails early."""
        for training in False, True:
            with trace.tracing() as now, passes.passing(self, training=training):
                returned = self(*map(now.input, self.graph.inputs))
            if not any(isinstance(y, Value) for y in format.results_of(returned)):
                raise InvalidArgument("the graph returns no tensor")


def _listed(tensors: Any) -> str:
    return " and ".join(f"{x.dtype} {x.shape}" for x in tensors)


def _made(part: StoredPart, state: Mapping[str, Array]) -> Any:
    if part.kind == format.RANDOM:
        return Random()
    if part.kind == format.COUNTER:
        counter = Counter(in_state_dict=True)
        counter.load(state.get(part.names[0], np.zeros((), np.int64)))
        return counter
    if (initial := state.get(part.names[0])) is None:
        raise InvalidArgument(f"{part.names[0]!r} is missing")
    if part.kind == format.BUFFER:
        return State(initial, order=part.order)
    parameter = Parameter(initial, order=part.order)
    parameter.frozen = part.kind == format.FROZEN
    return parameter
