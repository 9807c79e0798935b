"""The training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from os import PathLike
from typing import Any

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.files import as_path
from plait.core.interrupts import uninterrupted
from plait.data import Augmentation, Preprocessing
from plait.optim.schedules import Schedule
from plait.train.log.run_log import RunLog
from plait.train.loop.logging import AfterEpoch, Logging
from plait.train.loop.options import SAVE_EVERY, FitOptions, Metric
from plait.train.loop.progress import Display
from plait.train.loop.results import Results
from plait.train.loop.run import Epoch, Observer, Run
from plait.train.loop.saving import InterruptedRunError, Saving
from plait.train.loop.scoring import ScoredBatch
from plait.train.loop.starting import finish, started
from plait.train.loop.stopping import Divergence, EarlyStopping
from plait.train.loop.supplying import GivenData
from plait.train.step.fused import StepLook
from plait.train.step.network import Network
from plait.train.storage.run_folder import RunFolder


def fit(
    net: Network,
    data: Any,
    *,
    epochs: int,
    validation: Any = None,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    batch_size: int = 128,
    schedule: Schedule | None = None,
    augmentation: Augmentation | Callable[..., Any] | None = None,
    workers: int | None = None,
    metrics: Mapping[str, Metric] | Sequence[Metric] | None = None,
    best: str | None = None,
    patience: int | None = None,
    seed: int = 0,
    task: str | None = None,
    balance: bool = False,
    standardize: bool = False,
    average: float | None = None,
    out: str | PathLike[str] | RunFolder | None = None,
    resume: bool = False,
    overwrite: bool = False,
    save_every: float = SAVE_EVERY,
    notes: Mapping[str, Any] | None = None,
    progress: bool = True,
    after_epoch: Callable[[Epoch, RunLog], object] | None = None,
    observers: Sequence[Observer] = (),
) -> list[Epoch]:
    """Trains `net` on shuffled batches, and returns a record of each epoch that this call ends.

    `data` is a `plait.data.Dataset`. Or it is your own: anything indexable that gives (input,
    target), or an iterable of such batches. Then `validation` is another of those, `classes` has
    the names, and `preprocessing` says how files become such inputs. Your code runs in `workers`
    processes.

    `schedule` scales the optimiser's rate. `seed` fixes the order and the augmentation. The `task`
    says how to score, and by default follows from the labels and the loss. `metrics` are further
    functions of the outputs and the targets. `best` names the figure that picks the best epoch, and
    the run stops once `patience` epochs have passed without a better one.

    With `balance`, validation and the checkpoints name a rare class as readily as a common one.
    With `standardize`, regression learns values of mean 0 and deviation 1, and gives them in your
    units. With `average`, such as 0.999, the result is a running average of the weights.

    With a mesh, `batch_size` counts the samples of all ranks, and rank 0 shows and saves the run.

    With `out`, checkpoints go to that folder after each epoch, every `save_every` seconds, and on
    Ctrl-C or SIGTERM. They keep the `notes`. A run that is there already needs `resume` or
    `overwrite`. `after_epoch` gets each epoch's record, and the run's log to add to.
    """
    if not isinstance(net, Network) or net.optimizer is None:
        raise InvalidArgument("fit: net must be a plait.Network with an optimizer")
    given = GivenData(data, validation, classes, preprocessing).checked()
    if after_epoch is not None and not callable(after_epoch):
        raise InvalidArgument(f"fit: after_epoch is {after_epoch!r}; expected a function")
    if not isinstance(observers, tuple | list) or not all(
        isinstance(x, Observer) for x in observers
    ):
        raise InvalidArgument(f"fit: observers is {observers!r}; expected a list of plait.Observer")
    chosen = FitOptions(
        epochs=epochs,
        batch_size=batch_size,
        schedule=schedule,
        augmentation=augmentation,
        patience=patience,
        seed=seed,
        save_every=save_every,
        task=task,
        balance=balance,
        standardize=standardize,
        average=average,
        metrics=metrics,
        best=best,
        workers=workers,
        notes=notes,
    )
    with (
        _opened(net, out, resume, overwrite) as folder,
        net.fused.objective.warm_up.fitting(
            net.model, folder.saved.settings if folder and folder.saved else None
        ),
    ):
        if folder:
            folder.check_usable(net.train_state.world)
        run = started(net, given, chosen, folder)
        display, logging = (
            Display(enabled=progress and not net.train_state.world.rank),
            Logging(folder),
        )
        with uninterrupted(enabled=bool(folder)) as interrupts, suppress(InterruptedRunError):
            # The order matters: a step that has diverged is logged, but never saved.
            every = [logging, Divergence()]
            saving = Saving(folder, interrupts, display.line) if folder else None
            every += [saving] if saving else []
            every += [Results(logging.log.recorder, folder.path)] if folder else []
            every += [display, *observers]
            every += [AfterEpoch(after_epoch, logging.log)] if after_epoch else []
            every += [EarlyStopping(chosen.patience, display.line)] if chosen.patience else []
            with ExitStack() as stack:
                stack.callback(finish, run)
                stack.enter_context(run.supply.working())
                stack.callback(setattr, net.optimizer, "lr_factor", net.optimizer.lr_factor)
                for observer in reversed(every):  # They nest, with the first innermost.
                    stack.enter_context(_watching(run, observer))
                _train(run, every, saving.confer if saving else Run.confer)
    return run.epochs


def _train(run: Run, observers: Sequence[Observer], confer: Callable[[Run], object]) -> None:
    def watch(batch: ScoredBatch) -> None:
        for observer in observers:
            observer.after_validation_batch(run, batch)

    while not run.is_complete:
        run.confer()
        if run.is_stopping:
            return
        for portion in run.batches():
            wishes = (observer.wants(run, portion.total) for observer in observers)
            result = run.take_step(portion, StepLook(*map(any, zip(*wishes, strict=True))))
            for observer in observers:
                observer.after_step(run, result)
            confer(run)
            if run.is_stopping and run.position.batches != run.supply.steps:
                return
        run.apply_waiting_gradients()
        validation = None
        if run.supply.has_validation:
            with run.averaged():
                validation = run.validated(watch)
        epoch = run.end_epoch(validation)
        for observer in observers:
            observer.after_epoch(run, epoch)


@contextmanager
def _watching(run: Run, observer: Observer) -> Iterator[None]:
    observer.before_run(run)
    try:
        yield
    except BaseException as error:
        observer.after_run(run, error)
        raise
    observer.after_run(run, None)


def _opened(
    net: Network, out: Any, resume: bool, overwrite: bool
) -> AbstractContextManager[RunFolder | None]:
    is_asked = options.flag("fit", "resume", resume) | options.flag("fit", "overwrite", overwrite)
    if not isinstance(out, RunFolder | None):
        mesh = net.train_state.ranks.mesh if net.train_state.ranks else None
        return RunFolder(as_path("fit", out), resume=resume, overwrite=overwrite, mesh=mesh)
    if is_asked:
        raise InvalidArgument(
            "fit: resume and overwrite need a path as out; a RunFolder takes its own"
        )
    return nullcontext(out)
