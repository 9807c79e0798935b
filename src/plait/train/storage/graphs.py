"""The graph of a model that is being trained."""

from plait.core.dtypes import FLOAT32
from plait.core.errors import Error
from plait.data import Dataset
from plait.graph.nodes import Type
from plait.models.registry import description_of, ends_of
from plait.nn import Module
from plait.stored.format import StoredGraph
from plait.stored.heads import heads_of
from plait.stored.recording import recorded


def graph_for(model: Module, data: Dataset) -> StoredGraph | str:
    """The graph for this data's images, or the reason why there is none."""
    try:
        return recorded(model, [Type((2, *data.train.images.shape[1:]), FLOAT32)])
    except Exception as error:  # Whatever the model's code raises, its weights must be saved.
        return str(error) if isinstance(error, Error) else f"its forward raised {error!r}"


def last_layers(model: Module, data: Dataset) -> tuple[list[str], list[str]]:
    """The names of all the parameters that give the logits, and of the biases among them."""
    if about := description_of(model):
        head = ends_of(about.name)[1]
        return [f"{head}.weight", f"{head}.bias"], [f"{head}.bias"]
    heads = [] if isinstance(graph := graph_for(model, data), str) else heads_of(graph)
    known = model.parameters()
    biases = [head.bias for head in heads if head.bias]
    if not all(name in known and known[name].shape == (len(data.classes),) for name in biases):
        return [], []
    weights = [head.weight for head in heads if head.weight in known]
    return weights + biases, biases if len(biases) == len(heads) else []
