"""`plait train`."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import plait
from plait import dist, models, nn
from plait.cli import choices
from plait.cli.choices import PRECISIONS, Choices
from plait.cli.data import DataArgument, loaded_for
from plait.cli.monitor import monitoring
from plait.cli.reading import Flags, SizeOption, size_from, with_flags
from plait.cli.resuming import data_to_resume, run_to_resume
from plait.cli.training import train_and_test
from plait.core import launcher
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path, numbered
from plait.core.notices import muted, notify
from plait.data import Dataset
from plait.dist.group import gathered
from plait.models.registry import fitting_size
from plait.ops.ranks.transfer import ALONE
from plait.runtime.devices import resolve
from plait.train.loop.options import SAVE_EVERY
from plait.train.tasks import TASKS, usual_task

RunOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="RUN", help="The run folder. By default a new one under runs/."),
]
ReplaceOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace the run, once the new one has finished.")
]
DeviceOption = Annotated[str, typer.Option(help="Where to compute: cpu, cuda or cuda:N.")]
PRECISION_HELP = f"The activations' type: {', '.join(PRECISIONS)}."
PrecisionOption = Annotated[str, typer.Option(help=PRECISION_HELP)]


@with_flags
def train(
    data: DataArgument,
    model: Annotated[str | None, typer.Option(help=f"One of: {', '.join(models.names())}.")] = None,
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="FILE_OR_HUB_ID", help="Fine-tune these, such as timm/resnet18.a1_in1k."
        ),
    ] = None,
    freeze: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Layers to keep as they are. '*' is all but the last."
        ),
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="Passes over the training images.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Images in each step.")] = None,
    size: SizeOption = None,
    lr: Annotated[float | None, typer.Option(help="Adam's peak learning rate.")] = None,
    augment: Annotated[
        str | None, typer.Option(help="none, or any of shrink,crop,flip,colour.")
    ] = None,
    patience: Annotated[
        int | None, typer.Option(help="Stop after this many epochs without a better score.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes every random choice. Default 0.")] = None,
    precision: Annotated[str | None, typer.Option(help=PRECISION_HELP)] = None,
    balance: Annotated[
        bool | None,
        typer.Option(help="Name rare classes as readily as common ones. On by default."),
    ] = None,
    sync_batch_norm: Annotated[
        bool | None, typer.Option(help="Under MPI, normalise by the whole batch. On by default.")
    ] = None,
    device: DeviceOption = "cpu",
    out: RunOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run, as it was but for --device.")
    ] = False,
    overwrite: ReplaceOption = False,
    save_every: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time between checkpoints within an epoch.")
    ] = SAVE_EVERY,
    monitor: Annotated[bool, typer.Option("--monitor", help="Serve a live page too.")] = False,
    *,
    flags: Flags,
) -> None:
    """Train a classifier or a segmenter. Options that are left out are chosen to suit the data."""
    mesh = dist.Mesh() if launcher.ranks() > 1 else None  # It decides which GPU "cuda" is.
    resolve("train", device)
    patterns = freeze and [part.strip() for text in freeze for part in text.split(",")]
    given = Choices(
        model,
        weights,
        patterns or None,
        size_from("train", size),
        epochs,
        batch_size,
        lr,
        augment,
        patience,
        seed,
        precision,
        sync_batch_norm,
        balance,
    )
    if overwrite and out is None:
        raise InvalidArgument("train: --overwrite needs --out, the run to replace")
    source = Path(os.path.abspath(data))
    name = source.name if os.path.isdir(source) else source.stem
    group, stem = mesh.world if mesh else ALONE, Path("runs", name or "run")
    path = (out and as_path("train", out)) or (
        run_to_resume(stem, as_path("train", data), given, flags) if resume else numbered(stem)
    )
    gathered("choosing the folder", group, 0)  # No rank may make it while another still chooses.
    with (
        muted(when=group.rank > 0),
        plait.RunFolder(path, resume=resume, overwrite=overwrite, mesh=mesh) as folder,
        monitoring(path) if monitor and not group.rank else nullcontext(),
    ):
        if saved := folder.saved:
            chosen = choices.resumed(path, saved, given)
            dataset = data_to_resume(as_path("train", data), path, saved, flags)
            made, task = saved.model(), flags.task or saved.settings.get("task")
        else:
            made, dataset, chosen = _new_model(as_path("train", data), given, flags)
            task = flags.task
        train_and_test(made, dataset, chosen, folder, device, task, save_every, mesh)


def _new_model(path: Path, given: Choices, flags: Flags) -> tuple[nn.Module, Dataset, Choices]:
    trained = None
    if given.weights is not None:
        trained = plait.load_pretrained(given.weights, model=given.model)
        given.model = trained.name
    data = loaded_for("train", path, given.size, flags, trained)
    if len(data.classes) < 2:
        raise DataError(f"{path}: there is only the class {data.classes[0]!r}; it takes two")
    if given.model and not given.size and not trained:
        data = _enlarged_for(given.model, data, path, flags)
    chosen = choices.completed(given, data, TASKS[flags.task or usual_task(data.train.labels)])
    plait.seed(chosen.seed)
    channels, height, width = data.train.images.shape[1:]
    size = height, width
    if trained:
        return trained.model(data.classes, size=size), data, chosen
    made = models.create(chosen.model, classes=len(data.classes), channels=channels, size=size)
    return made, data, chosen


def _enlarged_for(model: str, data: Dataset, path: Path, flags: Flags) -> Dataset:
    """The data again at a larger size, if the model needs one."""
    height, width = data.train.images.shape[2:]
    if (size := fitting_size(model, (height, width))) == (height, width):
        return data
    notify(f"the images are enlarged from {height}x{width} to {size[0]}x{size[1]} for {model}")
    with muted():  # The first reading has told all there is about the files.
        return loaded_for("train", path, size, flags, None)
