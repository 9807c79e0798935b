"""`plait summary`."""

import os
from typing import Annotated

import numpy as np
import typer

from plait import models, nn, optim
from plait.cli.choices import PRECISIONS
from plait.cli.train import PrecisionOption
from plait.core import options
from plait.core.arrays import Array, empty
from plait.core.dtypes import FLOAT32, INT64
from plait.core.errors import InvalidArgument
from plait.core.layout import dense_strides
from plait.core.notices import printable
from plait.graph.nodes import Type
from plait.graph.trace import tracing
from plait.models.registry import description_of
from plait.stored.model import GraphModel
from plait.train.step.network import Network
from plait.train.storage.checkpoint import load_checkpoint

ModelArgument = Annotated[
    str, typer.Argument(help=f"A run folder, a checkpoint, or one of: {', '.join(models.names())}.")
]
SideOption = Annotated[int | None, typer.Option(help="Their side. By default the model's usual.")]


def summary(
    model: ModelArgument,
    batch_size: Annotated[int, typer.Option(help="Images in each step.")] = 1,
    size: SideOption = None,
    classes: Annotated[int | None, typer.Option(help="By default the model's usual.")] = None,
    precision: PrecisionOption = "float32",
) -> None:
    """Show each layer's output, parameters and FLOPs, and the memory of a step with Adam."""
    options.integer("summary", "--batch-size", batch_size)
    options.choice("summary", "--precision", precision, PRECISIONS)
    made = named_model("summary", model, size, classes)
    x, labels, loss = blank_batch(made, batch_size)
    print(f"{printable(model)} on {'x'.join(map(str, x.shape))}\n", flush=True)
    print(Network(made, loss=loss, optimizer=optim.Adam(), precision=precision).summary(x, labels))


def named_model(who: str, name: str, size: int | None, classes: int | None = None) -> nn.Module:
    if name in models.names() or not os.path.lexists(name):
        return models.create(name, classes=classes, size=size)
    if size is not None or classes is not None:
        raise InvalidArgument(f"{who}: a checkpoint has its own --size and --classes")
    return load_checkpoint(name).model()


def sample_shape(model: nn.Module) -> tuple[int, ...]:
    """For one of `plait.models`, or a checkpoint's model."""
    if about := description_of(model):
        return about.channels, *about.size
    assert isinstance(model, GraphModel)
    return model.graph.inputs[0].shape[1:]


def blank_batch(model: nn.Module, batch_size: int) -> tuple[Array, Array, str]:
    """Images that hold nothing yet, targets of 0, and a loss that suits those."""
    shape = options.shape("the batch", "its shape", (batch_size, *sample_shape(model)))
    x = empty(shape, FLOAT32, dense_strides(shape), "the batch")
    with tracing() as trace:
        output = model(trace.input(Type(shape, FLOAT32))).shape
    if output[1:2] in ((), (1,)):
        return x, np.zeros(output, FLOAT32), "mse"
    return x, np.zeros((batch_size, *output[2:]), INT64), "cross_entropy"
