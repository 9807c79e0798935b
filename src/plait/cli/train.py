"""`plait train`."""

import logging
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from plait import dist, models, nn, optim
from plait.cli import choices
from plait.cli.choices import PRECISIONS, Choices
from plait.cli.data import DataArgument, loaded_for
from plait.cli.monitor import monitoring
from plait.cli.reading import Flags, SizeOption, size_from, with_flags
from plait.core import launcher, seeding
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path
from plait.data import Dataset, loading, report
from plait.data.framing import Wishes
from plait.data.options import Options
from plait.data.source import recalled
from plait.models.registry import ends_of
from plait.nn.parts import walk
from plait.ops.ranks.transfer import ALONE
from plait.runtime.devices import resolve
from plait.train import migration
from plait.train.checkpoint import Checkpoint, load_checkpoint
from plait.train.loop import Run
from plait.train.network import Network
from plait.train.pretrained import load_pretrained
from plait.train.recipe import SAVE_EVERY, Recipe
from plait.train.run_folder import RunFolder, numbered_folder

RunOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="RUN", help="The run folder. By default a new one under runs/."),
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
    sync_batch_norm: Annotated[
        bool, typer.Option("--sync-batch-norm", help="Under MPI, normalise by the whole batch.")
    ] = False,
    device: DeviceOption = "cpu",
    out: RunOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run, as it was but for --device.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run.")] = False,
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
        sync_batch_norm or None,
    )
    if overwrite and out is None:
        raise InvalidArgument("train: --overwrite needs --out, the run to replace")
    source = Path(os.path.abspath(data))
    name = source.name if os.path.isdir(source) else source.stem
    path = out or numbered_folder(Path("runs", name or "run"), latest=resume)
    group = mesh.world if mesh else ALONE
    logging.getLogger("plait").disabled = group.rank > 0
    with (
        RunFolder(path, resume=resume, overwrite=overwrite, group=group) as folder,
        monitoring(path) if monitor and not group.rank else nullcontext(),
    ):
        if saved := folder.saved:
            chosen = choices.resumed(path, saved, given)
            dataset = _data_to_resume(as_path("train", data), path, saved, flags)
            train_and_test(saved.model(), dataset, chosen, folder, save_every, device, mesh)
        else:
            train_and_test(
                *_new_model(as_path("train", data), given, flags), folder, save_every, device, mesh
            )


def _data_to_resume(path: Path, folder: Path, saved: Checkpoint, flags: Flags) -> Dataset:
    how = saved.preprocessing
    crop = (how.crop or 1.0) if flags.crop is True else flags.crop or None
    if flags.alpha not in (None, how.alpha) or (flags.crop is not None and crop != how.crop):
        raise DataError(f"{folder}: cannot resume with another --alpha or --crop than it had")
    if isinstance(how, migration.FirstPreprocessing):
        if flags.options.given().keys() & {"ignore", "mask_values", "group_column"}:
            raise DataError(f"{folder}: cannot resume with other labels or groups than it had")
        if found := how._own_data(path, flags.options, None):
            return found
        raise DataError(
            f"{folder}: cannot resume: {path} does not give the training images that the run had; "
            f"to go on from its weights, pass --weights {folder} and another --out"
        )
    kept = recalled(saved._settings.get("reading", {}), path, flags.options)
    options = Options.checked("train", kept | flags.options.given())
    wishes = Wishes.checked("train", None, flags.channels, how, how.crop or False, None)
    return loading.loaded(path, options, wishes)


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
        sync_batch_norm=bool(chosen.sync_batch_norm),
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
        f"--augment {chosen.augment} --out {folder.path}",
        file=sys.stderr,
    )
    run.train()
    best = load_checkpoint(folder.path)
    net.load_state_dict(best.state)
    name, split = ("test", data.test) if data.test else ("validation", data.validation)
    if split:
        accuracy = run.test(split, name, best.epoch)
        print(f"{name} accuracy {accuracy:.2%} on {len(split):,} images (epoch {best.epoch})")
    print(f"saved to {folder.path}")
    return net
