"""`plait train`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from plait import data as datasets
from plait import models, optim
from plait.core import options, seeding
from plait.models.registry import classifiers
from plait.runtime.devices import check_device
from plait.train.checkpoint import load_checkpoint
from plait.train.loop import fit, score
from plait.train.network import Network
from plait.train.run_folder import unused_folder

LEARNING_RATE = 5e-3
PRECISIONS = ("float32", "bfloat16", "float16")

RunOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="RUN", help="The run folder. By default a new one under runs/."),
]

PrecisionOption = Annotated[
    str, typer.Option(help="The activations' type: float32, bfloat16 or float16.")
]


def train(
    data: Annotated[Path, typer.Argument(help="A folder of IDX files, plain or gzipped.")],
    model: Annotated[str, typer.Option(help=f"One of: {', '.join(classifiers())}.")] = "small",
    epochs: Annotated[int, typer.Option(help="Passes over the training images.")] = 5,
    batch_size: Annotated[int, typer.Option(help="Images in each step.")] = 128,
    lr: Annotated[float, typer.Option(help="Adam's peak learning rate.")] = LEARNING_RATE,
    seed: Annotated[int, typer.Option(help="Fixes the first weights, dropout and order.")] = 0,
    precision: PrecisionOption = "float32",
    device: Annotated[str, typer.Option(help="Where to compute.")] = "cpu",
    out: RunOption = None,
) -> None:
    """Train a classifier with Adam and a one-cycle learning rate."""
    check_device("train", device)
    options.choice("train", "--model", model, classifiers())
    options.integer("train", "--epochs", epochs)
    options.integer("train", "--batch-size", batch_size)
    options.number("train", "--lr", lr, least=0)
    seeding.as_seed("train", "--seed", seed)
    folder = out or unused_folder(Path("runs", model))
    train_and_test(datasets.load(data), model, folder, epochs, batch_size, lr, seed, precision)


def train_and_test(
    data: datasets.Dataset,
    name: str,
    out: Path,
    epochs: int,
    batch_size: int,
    lr: float,
    seed: int,
    precision: str,
) -> Network:
    """Trains a new model, and returns it at its best checkpoint, whose test score it prints."""
    options.choice("train", "--precision", precision, PRECISIONS)
    channels, height, width = data.train.images.shape[1:]
    seeding.seed(seed)
    model = models.create(name, classes=len(data.classes), channels=channels, size=(height, width))
    held_out = f", {len(data.validation):,} more to validate" if data.validation else ""
    print(
        f"training {name} on {len(data.train):,} images of {channels}x{height}x{width} in "
        f"{len(data.classes)} classes{held_out}",
        file=sys.stderr,
    )
    net = Network(model, loss="cross_entropy", optimizer=optim.Adam(lr), precision=precision)
    fit(
        net,
        data,
        epochs=epochs,
        batch_size=batch_size,
        schedule=optim.one_cycle(),
        seed=seed,
        out=out,
    )
    best = load_checkpoint(out)
    model.load_state_dict(best.state)
    if data.test:
        metrics = score(net, data.test, data.preprocessing)
        tested = f"{metrics.samples:,} images (epoch {best.epoch})"
        print(f"test accuracy {metrics.accuracy:.2%} on {tested}")
    print(f"saved to {out}")
    return net
