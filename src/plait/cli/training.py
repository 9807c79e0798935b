"""What `plait train` and `plait demo` do once all is chosen. It trains as a Python user would."""

import glob
import sys
from pathlib import Path

import plait
from plait import dist, nn, optim
from plait.backends.cpu import settings
from plait.backends.cpu.jit.multipliers import instructions_of
from plait.cli.choices import OPTIMIZERS, Choices, augmentation
from plait.core.dtypes import FLOAT32
from plait.core.errors import InvalidArgument
from plait.core.notices import notify, printable
from plait.data import Dataset, report
from plait.data.dataset import facts, sample_shape
from plait.data.options import CLASSIFICATION, REGRESSION
from plait.graph.nodes import Type
from plait.train.loop.options import SAVE_EVERY
from plait.train.loop.results import tested
from plait.train.storage.graphs import last_layers
from plait.train.storage.settings import COMMAND
from plait.train.use.predictor import Predictor

_FASTER = "this processor has bfloat16 instructions, so --precision bfloat16 may train faster"


class _Heading(plait.Observer):
    """Prints the data and the options once the run starts, since `fit` may change the splits."""

    run: plait.Run

    def __init__(self, chosen: Choices, folder: Path, ranks: int) -> None:
        self._chosen, self._folder, self._ranks = chosen, folder, ranks

    def before_run(self, run: plait.Run) -> None:
        self.run, own, device = run, self._chosen, run.net.device
        where = f", on {self._ranks} ranks" if self._ranks > 1 else ""
        where += f", on {device}" if device != "cpu" else ""
        start = f" from {printable(own.weights)}" if own.weights else ""
        head = "" if own.head_lr is None else f"--head-lr {own.head_lr:g} "
        print(
            f"{report.brief(facts(run.data))}\n"
            f"training {printable(own.model)}{start}{where}\n"
            f"--epochs {own.epochs} --batch-size {own.batch_size} --lr {own.lr:g} {head}"
            f"--augment {own.augment} --out {printable(self._folder)}",
            file=sys.stderr,
        )
        has_bfloat16 = device == "cpu" and "bfloat16" in instructions_of(settings.current().machine)
        if has_bfloat16 and own.precision == "float32" and not run.step:
            print(_FASTER, file=sys.stderr)


def train_and_test(
    model: nn.Module,
    data: Dataset,
    chosen: Choices,
    folder: plait.RunFolder,
    device: str,
    task: str | None = None,
    save_every: float = SAVE_EVERY,
    mesh: dist.Mesh | None = None,
    memory: int | None = None,
) -> Predictor | None:
    """Rank 0 returns the model at its best checkpoint, whose test score it prints."""
    sample = Type(sample_shape(data), FLOAT32)
    last = last_layers(model, [sample], len(data.classes))
    heads = list(map(glob.escape, last.names))
    if chosen.balance and not last.biases and data.task == CLASSIFICATION:
        notify("the model does not end in a layer with a bias, so its rare classes get no shift")
    if data.task == REGRESSION and not last.is_linear:
        notify("the model does not end in a linear layer, so it learns the values unscaled")
    if chosen.head_lr is not None and not heads:
        notify("the model does not end in a linear layer, so --head-lr changes nothing")
    groups = {name: {"lr": chosen.head_lr} for name in heads if chosen.head_lr is not None}
    if chosen.freeze:
        if not chosen.weights:
            raise InvalidArgument("train: --freeze would keep random weights; give --weights too")
        model.freeze(*chosen.freeze)
        if heads:
            model.unfreeze(*heads)
    optimizer = OPTIMIZERS[str(chosen.optimizer)](chosen.lr, groups=groups)
    if chosen.taper:
        optimizer.taper(model, plait.spec((2, *sample.shape)), first=chosen.taper)
    net = plait.Network(
        model,
        loss=chosen.loss,
        optimizer=optimizer,
        precision=chosen.precision,
        device=device,
        mesh=mesh,
        sync_batch_norm=chosen.sync_batch_norm,
        warm_up_batch_norm=not chosen.weights,
        memory=memory,
    )
    rank, ranks = (mesh.world.rank, mesh.world.size) if mesh else (0, 1)
    heading = _Heading(chosen, folder.path, ranks)
    plait.fit(
        net,
        data,
        epochs=chosen.epochs,
        batch_size=chosen.batch_size,
        schedule=optim.one_cycle(),
        augmentation=augmentation(chosen.augment),
        patience=chosen.patience,
        seed=chosen.seed,
        task=task,
        balance=bool(chosen.balance and last.biases),
        standardize=last.is_linear,
        average=chosen.average,
        best=chosen.best,
        out=folder,
        save_every=save_every,
        notes={COMMAND: vars(chosen)},
        observers=[] if rank else [heading],
    )
    if rank:
        return None
    best, data = plait.load_checkpoint(folder.path), heading.run.data
    trained = best.predictor(device)  # In float32, as the other commands run it.
    lines = list[str]()
    for name, split in ("validation", data.validation), ("test", data.test):
        if split:  # The monitor shows both.
            scores = tested(heading.run, folder.path, trained, best.epoch, name, split)
            lines = scores.verdict(name, f"on {len(split):,} images (epoch {best.epoch})")
    for line in lines:
        print(printable(line))
    print(f"saved to {printable(folder.path)}")
    return trained
