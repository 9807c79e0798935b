"""PyTorch's models on Plait's kernels. All of this needs the extra `torch`."""

import difflib
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from plait import models
from plait.core.errors import InvalidArgument, Unsupported
from plait.core.extras import require
from plait.core.notices import listed
from plait.nn import Module


def backend(graph: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """What `torch.compile(model, backend="plait")` calls for each graph that it captures."""
    from plait.pytorch.pieces import CompiledGraph

    return CompiledGraph(graph, **settings).run


def libraries_for(package: str) -> Any:
    """The module `libraries`, for the models of timm or of transformers."""
    require(package, package)
    return importlib.import_module("plait.pytorch.libraries")


def timm_defaults(option: str, name: str) -> dict[str, Any]:
    """What timm knows of a model that is none of Plait's. An error names the `option`."""
    ours = f"{option} is {name!r}; it must be one of {', '.join(models.names())}"
    try:
        found: dict[str, Any] | None = libraries_for("timm").timm_config(name)
    except Unsupported as error:
        raise InvalidArgument(f"{ours}. For one of timm's, {error}") from error
    if found is None:
        close = difflib.get_close_matches(name, require("timm", "timm").list_models())
        raise InvalidArgument(
            f"{ours}, or one of timm's{', such as ' * bool(close)}{listed(close)}"
        )
    return found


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
