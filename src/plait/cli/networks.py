"""The network that `plait train` starts from, and the data at a size that suits it."""

from pathlib import Path
from typing import Any

import plait
from plait import models, nn
from plait.cli import choices
from plait.cli.choices import Choices
from plait.cli.data import loaded_for
from plait.cli.reading import Flags
from plait.core.dtypes import FLOAT32
from plait.core.errors import DataError, InvalidArgument, Unsupported
from plait.core.files import as_path
from plait.core.layout import round_up
from plait.core.notices import listed, muted, notify
from plait.data import Dataset
from plait.data.dataset import sample_shape
from plait.data.options import CLASSIFICATION, SEGMENTATION, TARGETS
from plait.graph.nodes import Type, Value
from plait.graph.trace import tracing
from plait.models.registry import UNETS, fitting_size
from plait.pytorch import libraries_for, timm_defaults
from plait.train.storage.onnx_start import OnnxStart
from plait.train.tasks import TASKS
from plait.train.tasks.base import Task

# Most of timm's networks halve their maps five times.
_TIMMS_STEP = 32


def new_network(path: Path, given: Choices, flags: Flags) -> tuple[nn.Module, Dataset, Choices]:
    name, trained, start, timms = given.model, None, None, {}
    if given.weights is not None:
        trained = _pretrained(given.weights, name)
        given.model = trained.name
    elif name and name.lower().endswith(".onnx"):
        start = OnnxStart(as_path("train", name))
        flags.channels = flags.channels or start.channels
    elif name and name not in models.names():
        timms = timm_defaults("train: --model", name)
        if "." in name:
            raise InvalidArgument(
                f"train: {name} names weights, and --model would start from random ones; pass "
                f"--weights timm/{name}, or --model {timms['architecture']}"
            )
    data = loaded_for("train", path, given.size or (start and start.size), flags, trained or start)
    if len(data.classes) < 2 and data.task in (CLASSIFICATION, SEGMENTATION):
        raise DataError(f"{path}: there is only the class {data.classes[0]!r}; it takes two")
    if not (name or trained) and (trained := _usual_encoder(data, flags)):
        given.weights, given.model = choices.ENCODER, trained.name
        with muted():  # The first reading has told all there is about the files.
            data = loaded_for("train", path, given.size, flags, trained)
    if name and not given.size and not (trained or start or data.preprocessing.tiled):
        data = _resized_for(name, timms, data, path, flags)
    task = TASKS[flags.task or str(data.task)]
    if is_encoder := trained is not None and task.gives_maps and trained.name in UNETS:
        given.model = UNETS[given.model]
    chosen = choices.completed(given, data, task)
    plait.seed(chosen.seed)
    channels, height, width = sample_shape(data)
    size, count = (height, width), len(data.classes)
    if trained:
        made = (trained.unet if is_encoder else trained.model)(data.classes, size=size)
    elif start:
        made = start.model(data.classes, (channels, height, width))
    elif timms:
        source, arguments = (
            f"{name} at {height}x{width}",
            {"num_classes": count, "in_chans": channels},
        )
        made = libraries_for("timm").timm_model(source, name, arguments, size)
    else:
        made = models.create(chosen.model, classes=count, channels=channels, size=size)
    with tracing() as trace:
        output = made(trace.input(Type((2, channels, height, width), FLOAT32)))
    _check_output(chosen.model, output, task, count)
    return made, data, choices.suited(chosen, {type(node.op) for node in trace.nodes})


def _pretrained(source: str, model: str | None) -> plait.Pretrained:
    """A U-Net's name goes with weights of its own, or with those of its encoder."""
    if model not in ("unet", *UNETS.values()):
        return plait.load_pretrained(source, model=model)
    found = plait.load_pretrained(source)
    if model != found.name and (
        found.name not in UNETS or model not in ("unet", UNETS[found.name])
    ):
        raise DataError(
            f"{source}: these are weights of {found.name}, not of {model} or its encoder"
        )
    return found


def _usual_encoder(data: Dataset, flags: Flags) -> plait.Pretrained | None:
    """A U-Net learns far more from a few masks if its encoder is pretrained."""
    channels, *size = sample_shape(data)
    is_fit = channels in (1, 3) and data.preprocessing.white and max(size) > choices.SMALL_SIDE
    if data.task != SEGMENTATION or not is_fit or flags.channels == 1:
        return None
    try:
        return plait.load_pretrained(choices.ENCODER)
    except (DataError, Unsupported) as error:
        notify(f"the U-Net starts from random weights, which learn less well, since {error}")
        return None


def _check_output(name: str, output: object, task: type[Task], classes: int) -> None:
    if not isinstance(output, Value):
        raise InvalidArgument(f"train: {name} gives several outputs; train it in Python")
    if task.gives_maps != (output.ndim > 2):
        gives = "one label for each image" if task.gives_maps else "maps"
        hint = f"; a U-Net can be built on the weights of {listed(UNETS)}" * task.gives_maps
        targets = TARGETS[str(task.reads_as)]
        raise InvalidArgument(f"train: the data has {targets}, and {name} gives {gives}{hint}")
    if output.shape[1:2] != (classes,):
        raise InvalidArgument(
            f"train: the data has {classes} classes, and {name} gives {output.shape}"
        )


def _resized_for(
    name: str, timms: dict[str, Any], data: Dataset, path: Path, flags: Flags
) -> Dataset:
    """The data again at another size, if the model needs one."""
    height, width = data.train.images.shape[2:]
    if not timms:
        size: tuple[int, ...] = fitting_size(name, (height, width))
    elif timms["fixed_input_size"]:
        size = tuple(timms["input_size"][1:])
    else:
        least = timms.get("min_input_size", [0])[-1]
        size = tuple(round_up(max(side, least), _TIMMS_STEP) for side in (height, width))
    if size == (height, width):
        return data
    change = "enlarged" if size[0] * size[1] > height * width else "resized"
    notify(f"the images are {change} from {height}x{width} to {size[0]}x{size[1]} for {name}")
    with muted():  # The first reading has told all there is about the files.
        return loaded_for("train", path, size, flags, None)
