"""`plait train`."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import plait
from plait import dist, models
from plait.cli import choices
from plait.cli.choices import AUGMENTATIONS, PRECISIONS, Choices
from plait.cli.data import DataArgument
from plait.cli.monitor import monitoring
from plait.cli.networks import new_network
from plait.cli.reading import Flags, PatchOption, SizeOption, patch_from, size_from, with_flags
from plait.cli.resuming import data_to_resume, run_to_resume
from plait.cli.training import train_and_test
from plait.core import launcher, options
from plait.core.errors import InvalidArgument
from plait.core.files import as_path, numbered
from plait.core.notices import muted
from plait.dist.group import gathered
from plait.ops.ranks.transfer import ALONE
from plait.runtime.devices import resolve
from plait.train.loop.options import SAVE_EVERY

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
    model: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(models.names())}; one of timm's; or an ONNX file."),
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="FILE_OR_HUB_ID", help="Fine-tune these, such as microsoft/resnet-50."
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
    patch: PatchOption = None,
    optimizer: Annotated[str | None, typer.Option(help="adam, the default, or muon.")] = None,
    lr: Annotated[float | None, typer.Option(help="The peak learning rate.")] = None,
    head_lr: Annotated[float | None, typer.Option(help="That of the last layer.")] = None,
    taper: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="Lower the rates of earlier layers, the first's to this."
        ),
    ] = None,
    augment: Annotated[
        str | None,
        typer.Option(help=f"none, or some of {', '.join(AUGMENTATIONS)}, as in flip,rotate=30."),
    ] = None,
    average: Annotated[
        float | None,
        typer.Option(
            metavar="[DECAY]", help="Keep a running average of the weights. 0.999 if bare."
        ),
    ] = None,
    best: Annotated[
        str | None, typer.Option(metavar="FIGURE", help="What picks the best epoch, such as loss.")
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
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The most that a step's values may take, such as 2GB."),
    ] = None,
    out: RunOption = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Go on with the run, as it was but for --device and --memory."
        ),
    ] = False,
    overwrite: ReplaceOption = False,
    save_every: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time between checkpoints within an epoch.")
    ] = SAVE_EVERY,
    monitor: Annotated[bool, typer.Option("--monitor", help="Serve a live page too.")] = False,
    *,
    flags: Flags,
) -> None:
    """Train on classes, tags, values or masks. Options left out are chosen to suit the data."""
    mesh = dist.Mesh() if launcher.ranks() > 1 else None  # It decides which GPU "cuda" is.
    resolve("train", device)
    budget = None if memory is None else options.byte_count("train", "--memory", memory)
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
        head_lr,
        taper,
        average,
        best,
        optimizer,
    )
    flags.patch = patch_from("train", patch)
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
            made, dataset, chosen = new_network(as_path("train", data), given, flags)
            task = flags.task
        train_and_test(made, dataset, chosen, folder, device, task, save_every, mesh, budget)
