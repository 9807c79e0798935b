"""The options of `plait train`, and what they become when they are left out."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait import optim
from plait.core import options, seeding
from plait.core.errors import DataError, InvalidArgument
from plait.core.layout import ceil_div
from plait.data import Augmentation, Dataset
from plait.data.dataset import sample_shape
from plait.data.feeding.splits import owners_of
from plait.data.options import flag as flag_of
from plait.data.preprocessing import MAX_SIDE
from plait.graph.nodes import Op
from plait.models.registry import UNETS
from plait.ops.attention_passes import Attention
from plait.ops.matmul import Matmul
from plait.ops.normalization import Normalize
from plait.ops.softmax import Softmax
from plait.train.storage.checkpoint import Checkpoint
from plait.train.storage.settings import COMMAND
from plait.train.tasks.base import Task

PRECISIONS = ("float32", "bfloat16", "float16")
AUGMENTATIONS: dict[str, Any] = {
    "shrink": 0.125, "crop": 0.125, "flip": True, "colour": 0.2, "vertical-flip": True,
    "rotate": 15, "scale": 0.15, "resized-crop": 0.35, "erase": 0.25, "mixup": 0.2, "cutmix": 1.0,
}  # fmt: skip
OPTIMIZERS = {"adam": optim.Adam, "muon": optim.Muon}
# A run cannot go on with another value of these.
_FIXED = ("model", "weights", "size", "batch_size", "seed", "balance", "optimizer")
# Every run has a value of these.
_ALWAYS = ("epochs", "batch_size", "augment", "seed", "optimizer")
# The steps to aim for, and the most epochs.
_FROM_SCRATCH, _TO_TUNE, _TO_TUNE_MASKS = (1500, 30), (200, 10), (500, 10)
# The networks that learn better at another peak rate than their family's.
_RATES = {"small": 5e-3, "autoencoder": 1e-3, "alexnet": 1e-4, "vgg16": 1e-4}
_RATES |= dict.fromkeys(UNETS.values(), 2e-3)
# Masks for images with a longer side than this get a U-Net on a ResNet, with these weights.
SMALL_SIDE, ENCODER = 64, "timm/resnet18.a1_in1k"
_USUAL_RATE = 1e-3


@dataclass
class Choices:
    """None means not given. `completed` fills in each option that has a default."""

    model: Any = None
    weights: str | None = None
    freeze: list[str] | None = None
    size: int | tuple[int, int] | None = None
    epochs: Any = None
    batch_size: Any = None
    lr: Any = None
    augment: Any = None
    patience: int | None = None
    seed: Any = None
    precision: str | None = None
    sync_batch_norm: bool | None = None
    balance: bool | None = None
    head_lr: float | None = None
    taper: float | None = None
    average: float | None = None
    best: str | None = None
    optimizer: str | None = None
    loss: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            flag = flag_of(name)
            if name == "precision":
                options.choice("train", flag, value, PRECISIONS)
            elif name in ("epochs", "batch_size", "patience"):
                options.integer("train", flag, value, most=10**9)
            elif name == "size":
                sides = options.integers("train", flag, value, 2)
                options.integer("train", flag, max(sides), most=MAX_SIDE)
            elif name in ("lr", "head_lr"):
                options.number("train", flag, value, least=0)
            elif name in ("taper", "average"):
                options.number("train", flag, value, 1e-9, 1)
            elif name == "optimizer":
                options.choice("train", flag, value, OPTIMIZERS)
            elif name == "seed":
                seeding.as_seed("train", flag, value)
            elif name == "augment":
                augmentation(value)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def augmentation(text: str) -> Augmentation | None:
    if text == "none":
        return None
    chosen = dict[str, Any]()
    for part in text.lower().replace("color", "colour").replace("_", "-").split(","):
        name, _, value = map(str.strip, part.partition("="))
        usual = AUGMENTATIONS[options.choice("train", "a part of --augment", name, AUGMENTATIONS)]
        try:
            chosen[name.replace("-", "_")] = float(value) if value else usual
        except ValueError:
            raise InvalidArgument(
                f"train: --augment has {part!r}; expected such as rotate=30"
            ) from None
    return Augmentation(**chosen)


def completed(given: Choices, data: Dataset, task: type[Task]) -> Choices:
    """Fills in the options that were left out, from the data alone and never from the machine."""
    count, (channels, height, width) = len(owners_of(data)), sample_shape(data)
    side = max(height, width)
    is_plain = channels == 1 and side <= 32 and not given.weights
    by_size = "small" if is_plain or side < 16 else "resnet9" if side <= SMALL_SIDE else "resnet18"
    if task.gives_maps:
        by_size = "unet" if side <= SMALL_SIDE else UNETS["resnet18"]
    model = given.model or by_size
    # A small set gets small batches, so that an epoch has some steps.
    largest = min(task.largest_batch, 128 if side <= SMALL_SIDE and not given.weights else 32)
    batch_size = given.batch_size or min(max(1 << (count // 64).bit_length(), 8), largest)
    to_tune = _TO_TUNE_MASKS if task.gives_maps else _TO_TUNE
    steps, most_epochs = to_tune if given.weights else _FROM_SCRATCH
    # Shrinking would blur thin lines off their masks, and patches lie anywhere already.
    moves = [] if data.preprocessing.tiled else ["crop" if task.gives_maps else "shrink"]
    augment = ",".join(moves + ["colour"] * (channels in (1, 3))) or "none"
    usual = Choices(
        model=model,
        epochs=min(max(ceil_div(steps, ceil_div(count, batch_size)), 5), most_epochs),
        batch_size=batch_size,
        lr=_RATES.get(model),
        augment="none" if is_plain or not task.bears_augmentation else augment,
        seed=0,
        precision="float32",
        sync_batch_norm=True,
        balance=True,
        optimizer="adam",
        loss=task.loss,
    )
    return dataclasses.replace(usual, **given.given())


def suited(chosen: Choices, operators: Collection[type[Op]]) -> Choices:
    """Fills in the learning rates by the family of a model whose inference has these operators."""
    if chosen.lr is not None:
        return chosen
    attends = Attention in operators or (Softmax in operators and Matmul in operators)
    if Normalize in operators:  # Batch norm makes a network bear large steps.
        lr = 3e-4 if attends else _USUAL_RATE
    elif chosen.weights:
        lr = 2e-5 if attends else 1e-4
    else:
        lr = 1e-4 if attends else _USUAL_RATE
    # A new last layer has far to go, however gently the rest must move.
    head_lr = _USUAL_RATE if chosen.weights and lr != _USUAL_RATE else None
    return dataclasses.replace(chosen, lr=lr, head_lr=chosen.head_lr or head_lr)


def resumed(folder: Path, checkpoint: Checkpoint, given: Choices) -> Choices:
    if not (saved := checkpoint.notes.get(COMMAND)):
        raise DataError(f"{folder}: this run was started from Python; resume it with plait.fit")
    # Runs of the last release had no other.
    saved = dict.fromkeys(vars(given)) | {"optimizer": "adam", "loss": "cross_entropy"} | saved
    if unknown := saved.keys() - vars(given).keys():
        raise DataError(
            f"{folder}: cannot resume: this Plait does not know the run's option "
            f"{min(unknown)!r}; upgrade Plait"
        )
    if lost := [flag_of(name) for name in _ALWAYS if saved[name] is None]:
        raise DataError(f"{folder}: cannot resume: its checkpoint has no {', '.join(lost)}")
    size = given.size and options.integers("train", "--size", given.size, 2)
    if size == checkpoint.preprocessing.size:
        given = dataclasses.replace(given, size=None)
    for name, value in given.given().items():
        if name in _FIXED and value != saved[name]:
            now, before = _spelled(name, value), _spelled(name, saved[name])
            raise DataError(f"{folder}: cannot resume with {now}: it had {before}")
    return Choices(**{**saved, **given.given()})


def _spelled(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    return f"no {flag_of(name)}" if value is None else f"{flag_of(name)} {value}"
