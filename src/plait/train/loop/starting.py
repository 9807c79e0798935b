"""Making a run ready for its first step, from nothing or from a checkpoint."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.layout import Shape, ceil_div
from plait.core.notices import notify
from plait.core.tables import amount
from plait.data import Dataset
from plait.data.augmentation import as_settings
from plait.data.feeding.supply import Supply
from plait.data.options import MULTILABEL, REGRESSION, TARGETS
from plait.data.preprocessing import as_record
from plait.data.readers.reading import VALUE
from plait.dist.group import agree
from plait.nn.parts import pass_history
from plait.runtime.inputs import to_array
from plait.train.loop.options import Criterion, FitOptions
from plait.train.loop.run import Run
from plait.train.loop.supplying import GivenData, supplied
from plait.train.loop.taking import Taking
from plait.train.step.average import Average
from plait.train.step.losses import ignored_by, is_cross_entropy
from plait.train.step.network import Network
from plait.train.step.ranks import BATCH_NORM, BY_BATCH, BY_RANK
from plait.train.step.state import Position
from plait.train.storage import migration
from plait.train.storage.checkpoint import AVERAGED, BEST, LATEST, Checkpoint, load_checkpoint
from plait.train.storage.graphs import last_layers
from plait.train.storage.history import History, StateDict
from plait.train.storage.migration import FirstPreprocessing
from plait.train.storage.run_folder import RunFolder
from plait.train.storage.sample_losses import SampleLosses
from plait.train.storage.settings import READY, check_resumable, fingerprint, pipelines_fingerprint
from plait.train.storage.shift import Shift
from plait.train.tasks import OTHER, TASKS, usual_task
from plait.train.tasks.rows import RowTask

# A smaller change of a score is not worth a notice.
_NOISE = 1e-4
_CLEARLY = 0.8


def started(net: Network, given: GivenData, options: FitOptions, folder: RunFolder | None) -> Run:
    saved, state = folder.saved if folder else None, net.train_state
    before = saved.settings if saved else {}
    data, supply, record = supplied(net, given, options, saved)
    _check(supply, options)
    if supply.ignore_index is not None:
        state.losses.ignore(supply.ignore_index)
    if state.ranks:
        state.ranks.go_on_from(before if saved else None)
    name, taking = (
        _task_name(net, supply, options.task or before.get("task")),
        Taking(net, supply.example),
    )
    needs_output = supply.classes is None or TASKS[name].reads_as in (MULTILABEL, REGRESSION)
    output = taking.output() if needs_output and name != OTHER else None
    task, loss = TASKS[name](supply.classes or _numbered(name, output)), state.losses.each[0]
    # An error is compared with that of guessing the training mean, which takes a pass to find.
    is_needed = task.reads_as == REGRESSION and supply.has_validation and supply.is_rereadable
    has_all = isinstance(data, Dataset) or ((options.standardize or is_needed) and not saved)
    measured = task.measure(supply.targets() if has_all else supply.example.target, has_all)
    task = dataclasses.replace(
        task,
        ignore_index=ignored_by(loss),
        measured=measured if has_all else before.get("measured", measured),
    )
    is_scored = (
        name != OTHER
        and not state.losses.is_paired
        and (task.can_score(loss) or bool(options.task))
    )
    run = Run(net, data, supply, taking, task, options, record, output, is_scored)
    if options.best:
        titles = [*(task.titles if is_scored else ()), *options.metrics]
        run.criterion = Criterion.named(
            options.best, titles + ["accuracy"] * is_cross_entropy(loss)
        )
    notes = before.get("notes", {}) if options.notes is None else options.notes
    run.settings = settings = _settings(run, task=name, measured=task.measured, notes=notes)
    run.shift = shift = Shift.stored_in(saved.training) if saved else _new_shift(run)
    if shift:
        run.task = dataclasses.replace(task, shift=shift.values, scale=shift.scale)
    state.position = Position()
    if folder and isinstance(data, Dataset) and isinstance(task, RowTask):
        run.sample_losses = SampleLosses(data.train, saved.training if saved else {})
    if folder and saved:
        hint = migration.HINT * isinstance(saved.preprocessing, FirstPreprocessing)
        check_resumable(folder.path, before, settings, hint)
        _resume(run, folder, saved)
    else:
        _leave_the_users_units(run)
        _start_the_average(run, 0)
    for key, value in {"position": state.position, "shift": shift, **settings}.items():
        agree("fit", [state.world], f"with the {key} {value}")
    pass_history(StateDict({}, History(record, settings["reading"])), net.model)
    return run


def finish(run: Run) -> None:
    """Leaves the network with its average weights, and with outputs in the user's units."""
    if run.average:
        run.average.show(True)
    if run.shift and run.shift.scale is not None:
        _load(run, run.shift.applied(_values(run)))


def _values(run: Run) -> dict[str, Array]:
    return {name: own.value for name, own in run.net.model.parameters().items()}


def _load(run: Run, arrays: dict[str, Array]) -> None:
    parameters = run.net.model.parameters()
    for name, array in arrays.items():
        parameters[name].load(array)


def _check(supply: Supply, options: FitOptions) -> None:
    if options.patience and not supply.has_validation:
        raise InvalidArgument("fit: stopping early needs a validation split")
    if (options.best or options.metrics) and not supply.has_validation:
        raise InvalidArgument("fit: metrics and best need a validation split")
    if options.schedule and not supply.steps:
        raise InvalidArgument(
            "fit: a schedule needs to know how many batches an epoch has; give data a __len__"
        )


def _task_name(net: Network, supply: Supply, asked: str | None) -> str:
    target, kind, losses = supply.example.target, supply.task, net.train_state.losses
    name = asked or usual_task(target, kind, losses.each[0])
    if name not in TASKS or not TASKS[name].suits(target, kind):
        own = TARGETS.get(kind or "", "targets of your own")
        raise InvalidArgument(f"fit: the data has {own}, which the task {name!r} cannot take")
    # The network itself checks rows of floats, which may be probabilities.
    is_misfit = kind in (MULTILABEL, REGRESSION) and is_cross_entropy(losses.each[0])
    if kind and is_misfit and (target.dtype.kind != "f" or target.shape[1:] in ((), (1,))):
        raise InvalidArgument(
            f"fit: the labels are {target.dtype} {target.shape[1:]} for each image, so they are "
            f"taken for {TARGETS[kind]}; pass loss={TASKS[kind].loss!r} to the network. A "
            "cross-entropy takes one integer for each image, with no axis of its own"
        )
    return name


def _numbered(task: str, output: Shape | None) -> tuple[str, ...]:
    count = 0 if output is None else math.prod(output[:1])
    return (VALUE,) if (task, count) == (REGRESSION, 1) else tuple(map(str, range(count)))


def _new_shift(run: Run) -> Shift | None:
    task, options, loss = run.task, run.options, run.net.train_state.losses.each[0]
    if options.standardize and (found := task.standardizing(run.supply.targets())):
        last = last_layers(run.net.model, run.taking.inputs, len(found[0]))
        if not last.is_linear:
            raise InvalidArgument(
                "fit: standardize needs a model that ends in a linear layer with a bias for each "
                "value"
            )
        return Shift(last.biases, found[0], last.weights, found[1])
    if not options.balance or (values := task.balancing(run.supply.targets())) is None:
        return None
    biases = last_layers(run.net.model, run.taking.inputs, len(values)).biases
    if not biases or not task.can_score(loss):
        raise InvalidArgument(
            "fit: balance needs a cross-entropy, and a model that ends in a layer with a bias for "
            "each class"
        )
    return Shift(biases, values)


def _leave_the_users_units(run: Run) -> None:
    """Weights that were trained before give the user's units, and new ones do not.

    Nothing records which these are, so it goes by the reading that fits some samples better.
    """
    shift, example = run.shift, run.supply.example
    if shift is None or shift.scale is None:
        return
    made = to_array(run.net.predict(run.taking.x(example.x)), "fit")
    outputs, wanted = (own.reshape(len(made), -1) for own in (made, example.target))
    as_they_are, scaled = (
        np.abs((own - wanted) / shift.scale).mean()
        for own in (outputs, outputs * shift.scale + shift.values)
    )
    if as_they_are < _CLEARLY * scaled:
        _load(run, shift.undone(_values(run)))


def _start_the_average(run: Run, count: int) -> None:
    if run.options.average:
        run.average = Average(run.net.train_state, run.net.device, run.options.average, count)


def _settings(run: Run, **more: Any) -> dict[str, Any]:
    """What decides a run's course, as JSON holds it. Large things are there as checksums."""
    net, data, options, how = run.net, run.data, run.options, run.supply.preprocessing
    assert net.optimizer is not None
    source = data.loaded_from if isinstance(data, Dataset) else None
    ranks, objective, schedule = net.train_state.ranks, net.fused.objective, options.schedule
    settings = {
        "batch size": options.batch_size,
        "seed": options.seed,
        "optimiser": type(net.optimizer).__name__,
        "classes": run.task.classes,
        **(
            fingerprint(data.train, data.preprocessing)
            if isinstance(data, Dataset)
            else pipelines_fingerprint(run.supply)
        ),
        "reading": source.remembered() if source else {},
        "preprocessing": as_record(how) if how else READY,
        "epochs": options.epochs,
        "ranks": net.train_state.world.size,
        BATCH_NORM: BY_RANK if ranks and not ranks.syncs_batch_norm else BY_BATCH,
        "batch norm warm-up": objective.warm_up.is_on,
        "optimiser settings": net.optimizer.settings(),
        "schedule": schedule and [float(schedule(n / 5)) for n in range(5)],
        "augmentation": options.augmentation and (as_settings(options.augmentation) or None),
        "average": options.average,
        "best": run.criterion and str(run.criterion),
        "frozen parameters": sum(own.frozen for own in net.train_state.parameters().values()),
        "precision": objective.mixed and objective.mixed.dtype.name,
        "accumulation": net.fused.steps_per_update,
        "clipping": dataclasses.astuple(net.fused.clipping),
    }
    plain: dict[str, Any] = json.loads(json.dumps(settings | more))
    return plain


def _resume(run: Run, folder: RunFolder, saved: Checkpoint) -> None:
    state, epochs = run.net.train_state, run.options.epochs
    state.position = at = dataclasses.replace(saved.position)
    if run.supply.length is not None and (steps := run.supply.steps):  # Older runs lack these.
        at.batches = ceil_div(at.samples, run.options.batch_size)
        at.steps = at.epoch * steps + at.batches
    agree("fit", [state.world], f"from the position {at}, and {epochs} epochs")
    try:
        if at.best_epoch and at.epoch < epochs and run.supply.has_validation:
            _score_the_best_again(run, folder)
    finally:
        run.net.load_state_dict(state.divided(saved.trained_state))
    _start_the_average(run, int(saved.training.get(AVERAGED, 0)))
    if latest := {
        n.removeprefix(LATEST): x for n, x in saved.training.items() if n.startswith(LATEST)
    }:
        run.net.load_state_dict(state.divided(latest))
    try:
        state.load_training_arrays(state.divided(saved.training))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise DataError(
            f"{folder.path}: its training state does not fit this network ({error})"
        ) from error


def _score_the_best_again(run: Run, folder: RunFolder) -> None:
    """The validation data or the loss may have changed, and with them what a score means."""
    at = run.position
    try:
        best = load_checkpoint(folder.path / BEST)
    except DataError as error:
        notify(f"{error}; the best epoch will be one of those to come")
        at.best_epoch, at.best_merit = at.epoch, ()
        return
    run.net.load_state_dict(run.net.train_state.divided(best.trained_state))
    now = run.merit(run.validated())
    figure = amount(abs(now[0])) if run.criterion else f"{abs(now[0]):.2%}"
    if best.epoch == at.best_epoch and at.best_merit and abs(now[0] - at.best_merit[0]) > _NOISE:
        notify(
            f"{folder.path}: the validation is not what it was; epoch {best.epoch}, the best so "
            f"far, now scores {figure}"
        )
    at.best_epoch, at.best_merit = best.epoch, now
