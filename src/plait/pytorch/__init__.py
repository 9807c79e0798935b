"""PyTorch's models on Plait's kernels. All of this needs the extra `torch`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from plait.core.extras import require
from plait.nn import Module


def backend(graph: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """What `torch.compile(model, backend="plait")` calls for each graph that it captures."""
    from plait.pytorch.pieces import CompiledGraph

    return CompiledGraph(graph, **settings).run


def from_torch(model: Any, example: Any) -> Module:
    """A module that computes what a PyTorch model does, with a copy of its weights.

    `example` is a batch that the model takes, or a tuple of them for several inputs. The module
    takes any batch size, trains with `plait.Network`, and does not need PyTorch.
    """
    require("torch", "torch")
    from plait.pytorch.converting import converted

    return converted(model, example)


def to_torch(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict as PyTorch's tensors, for a PyTorch model's `load_state_dict`."""
    require("torch", "torch")
    from plait.pytorch.converting import as_tensors

    return as_tensors(state)
