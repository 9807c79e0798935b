"""The graph of a model that is being trained."""

from collections.abc import Sequence
from typing import NamedTuple

from plait.core.errors import Error
from plait.graph.nodes import Type
from plait.models.registry import description_of, ends_of
from plait.nn import Module
from plait.stored.format import StoredGraph
from plait.stored.heads import heads_of
from plait.stored.recording import recorded


def graph_for(model: Module, inputs: Sequence[Type]) -> StoredGraph | str:
    """The graph for samples of these types, or the reason why there is none."""
    try:
        return recorded(model, [Type((2, *own.shape), own.dtype) for own in inputs])
    except Exception as error:  # Whatever the model's code raises, its weights must be saved.
        return str(error) if isinstance(error, Error) else f"its forward raised {error!r}"


class LastLayers(NamedTuple):
    """The parameters that give the outputs. Each weight has the outputs along its axis.

    There are no `biases` unless each layer has one. `is_linear` if no weight is missing either.
    """

    names: list[str]
    biases: tuple[str, ...]
    weights: tuple[tuple[str, int], ...]

    @property
    def is_linear(self) -> bool:
        return len(self.weights) == len(self.biases) > 0


def last_layers(model: Module, inputs: Sequence[Type], outputs: int) -> LastLayers:
    known, heads = model.parameters(), list[tuple[str | None, int, str | None]]()
    if about := description_of(model):
        head = ends_of(about.name)[1]
        heads = [(f"{head}.weight", 0, f"{head}.bias")]
    elif not isinstance(graph := graph_for(model, inputs), str):
        heads = [head[:3] for head in heads_of(graph)]
    biases = tuple(bias for *_, bias in heads if bias)
    if not all(name in known and known[name].shape == (outputs,) for name in biases):
        return LastLayers([], (), ())
    weights = tuple((name, axis) for name, axis, _ in heads if name and name in known)
    return LastLayers([*dict(weights), *biases], biases * (len(biases) == len(heads)), weights)
