"""`plait.quantize`."""

import math
from typing import Any

import numpy as np

from plait.core import options
from plait.core.arrays import as_array
from plait.core.errors import InvalidArgument, Unsupported
from plait.graph import tree
from plait.graph.nodes import Type
from plait.nn import Module, passes
from plait.quantization.rewriting import Rewriter
from plait.quantization.study import Batch, Study
from plait.stored.model import GraphModel
from plait.stored.recorder import PythonCodeError
from plait.stored.recording import recorded

TOLERANCE = 0.1
_WHO = "quantize"
# A batch has about this many input elements, since every layer's input is kept at once.
_BATCH_ELEMENTS, _LARGEST_BATCH = 1 << 20, 64


class QuantizedModel(GraphModel):
    """A model for inference, as `quantize` makes it.

    `layers` says of each convolution and linear layer whether it runs in "int8" or "float32".
    `error` is that of its outputs on the samples, as `quantize` measures it.
    """

    layers: dict[str, str]
    error: float


def quantize(model: Module, samples: Any, *, tolerance: float | None = TOLERANCE) -> QuantizedModel:
    """A copy of a trained float32 model whose convolutions and linear layers run in 8 bits.

    `samples` are typical inputs as one batch, or a tuple of them for several inputs. They set the
    activations' ranges. The layers that lose most stay in float, until each output's root mean
    square error is within `tolerance` times its standard deviation. With None, no layer stays.
    """
    if not isinstance(model, Module) or isinstance(model, QuantizedModel):
        raise InvalidArgument(
            f"{_WHO}: model is {type(model).__name__}; it must be a float nn.Module, such as "
            "plait.from_torch makes of a PyTorch model"
        )
    most = math.inf if tolerance is None else options.number(_WHO, "tolerance", tolerance, 0)
    batches = _batches(samples, passes.is_channels_last(model))
    try:
        graph = recorded(model, [Type(x.shape, x.dtype) for x in batches[0]])
    except PythonCodeError as error:
        raise Unsupported(f"{_WHO}: the model cannot be rewritten, since {error}") from error
    study = Study(graph, model.state_dict(), batches)
    for chosen in study.choices(most):
        made = study.rewritten(QuantizedModel, Rewriter(chosen))
        made.layers = {own.name: "int8" if own.key in chosen else "float32" for own in study.layers}
        if (error_found := study.error(made)) <= most:
            break
    made.error = error_found
    passes.place_like(made, model)
    return made


def _batches(samples: Any, is_channels_last: bool) -> list[Batch]:
    """They have one size, so that one plan serves them. The last may repeat some samples."""
    arrays = [as_array(x, f"{_WHO}: samples") for x in tree.several(samples)]
    if len({x.shape[:1] for x in arrays}) != 1 or not all(x.ndim and x.size for x in arrays):
        raise InvalidArgument(
            f"{_WHO}: samples have shape {', '.join(str(x.shape) for x in arrays)}; they must be a "
            "batch of inputs that is not empty, or equally long ones for several inputs"
        )
    if is_channels_last:
        arrays = [np.moveaxis(x, -1, 1) if x.ndim > 2 else x for x in arrays]
    count = len(arrays[0])
    size = min(
        max(_BATCH_ELEMENTS * count // sum(x.size for x in arrays), 1), _LARGEST_BATCH, count
    )
    starts = (min(start, count - size) for start in range(0, count, size))
    return [tuple(x[start : start + size] for x in arrays) for start in starts]
