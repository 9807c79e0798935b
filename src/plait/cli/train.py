"""`plait train`."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from plait import dist, models, nn, optim
from plait.cli import choices
from plait.cli.choices import PRECISIONS, Choices
from plait.cli.data import DataArgument, loaded_for
from plait.cli.monitor import monitoring
from plait.cli.reading import Flags, SizeOption, size_from, with_flags
from plait.cli.resuming import data_to_resume, run_to_resume
from plait.cli.verdict import verdict
from plait.core import launcher, seeding
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path, numbered
from plait.core.notices import muted, printable
from plait.data import Dataset, report
from plait.dist.group import gathered
from plait.models.registry import ends_of
from plait.nn.parts import walk
from plait.ops.ranks.transfer import ALONE
from plait.runtime.devices import resolve
from plait.train.checkpoint import load_checkpoint
from plait.train.decision import Shift
from plait.train.loop import Run
from plait.train.network import Network
from plait.train.pretrained import load_pretrained
from plait.train.recipe import SAVE_EVERY, Recipe
from plait.train.run_folder import RunFolder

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
    gathered("choosing the folder", group, 0)  # None may make it while another still looks.
    with (
        muted(when=group.rank > 0),
        RunFolder(path, resume=resume, overwrite=overwrite, group=group) as folder,
        monitoring(path) if monitor and not group.rank else nullcontext(),
    ):
        if saved := folder.saved:
            chosen = choices.resumed(path, saved, given)
            dataset = data_to_resume(as_path("train", data), path, saved, flags)
            train_and_test(saved.model(), dataset, chosen, folder, save_every, device, mesh)
        else:
            train_and_test(
                *_new_model(as_path("train", data), given, flags), folder, save_every, device, mesh
            )


def _new_model(path: Path, given: Choices, flags: Flags) -> tuple[nn.Module, Dataset, Choices]:
    trained = None if given.weights is None else load_pretrained(given.weights, model=given.model)
    if trained:
        given.model = trained.name
    data = loaded_for("train", path, given.size, flags, trained)
    if len(data.classes) < 2:
        raise DataError(f"{path}: there is only the class {data.classes[0]!r}; it takes two")
    chosen = choices.completed(given, data)
    seeding.seed(chosen.seed)
    channels, height, width = data.train.images.shape[1:]
    if trained:
        return trained.model(data.classes, size=(height, width)), data, chosen
    options: dict[str, Any] = {"classes": len(data.classes), "channels": channels}
    return models.create(chosen.model, **options, size=(height, width)), data, chosen


def train_and_test(
    model: nn.Module,
    data: Dataset,
    chosen: Choices,
    folder: RunFolder,
    save_every: float,
    device: str,
    mesh: dist.Mesh | None = None,
) -> Network:
    """Returns the network at its best checkpoint, whose test score it prints."""
    if chosen.freeze:
        if not chosen.weights:
            raise InvalidArgument("train: --freeze would keep random weights; give --weights too")
        model.freeze(*chosen.freeze)
        model.unfreeze(ends_of(chosen.model)[1])
    for _, layer in walk(model):
        if isinstance(layer, nn.BatchNorm) and not chosen.weights:
            layer._forgets_its_start = True
    net = Network(
        model,
        optimizer=optim.Adam(chosen.lr),
        precision=chosen.precision,
        device=device,
        mesh=mesh,
        sync_batch_norm=chosen.sync_batch_norm,
    )
    recipe = Recipe(
        chosen.epochs,
        chosen.batch_size,
        optim.one_cycle(),
        choices.augmentation(chosen.augment),
        chosen.patience,
        chosen.seed,
        save_every,
    )
    run = Run(net, data, recipe, folder, command=vars(chosen))
    if chosen.balance and not folder.saved and data.train.labels.ndim == 1:
        bias, labels = f"{ends_of(chosen.model)[1]}.bias", np.asarray(run.data.train.labels)
        run.shift = Shift.balancing(bias, labels, len(data.classes))
    if mesh and mesh.world.rank:
        run.train()
        return net
    data = run.data
    ranks = f", on {mesh.world.size} ranks" if mesh else ""
    ranks += f", on {net.device}" * (net.device != "cpu")
    print(
        f"{report.brief(report.facts(data))}\n"
        f"training {chosen.model}{ranks}\n"
        f"--epochs {chosen.epochs} --batch-size {chosen.batch_size} --lr {chosen.lr:g} "
        f"--augment {chosen.augment} --out {printable(folder.path)}",
        file=sys.stderr,
    )
    run.train()
    best = load_checkpoint(folder.path)
    net = Network(best.model(), device=device)  # In float32, as the other commands run it.
    name, split = ("test", data.test) if data.test else ("validation", data.validation)
    if split:
        scores = run.test(net, split, name, best.epoch)
        print(verdict(scores, name, f"on {len(split):,} images (epoch {best.epoch})"))
    print(f"saved to {printable(folder.path)}")
    return net
