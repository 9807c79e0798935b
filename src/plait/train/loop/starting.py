"""Making a run ready for its first step, from nothing or from a checkpoint."""

import dataclasses
import json
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.notices import notify
from plait.data import Dataset, identity
from plait.data.dataset import record_of
from plait.data.preprocessing import as_record
from plait.dist.group import agree
from plait.models.registry import describe, description_of
from plait.nn import Module
from plait.nn.parts import pass_history
from plait.train.loop.options import FitOptions
from plait.train.loop.run import Run
from plait.train.loop.scoring import validated
from plait.train.step.losses import ignored_by
from plait.train.step.network import Network
from plait.train.step.ranks import BATCH_NORM, BY_BATCH, BY_RANK
from plait.train.step.state import Position
from plait.train.storage import migration
from plait.train.storage.checkpoint import BEST, Checkpoint, load_checkpoint
from plait.train.storage.graphs import last_layers
from plait.train.storage.history import History, StateDict, avoiding, histories_in
from plait.train.storage.migration import FirstPreprocessing
from plait.train.storage.run_folder import RunFolder
from plait.train.storage.settings import check_resumable, fingerprint
from plait.train.storage.shift import Shift
from plait.train.tasks import TASKS, usual_task
from plait.train.tasks.base import Task

# A smaller change of a score is not worth a notice.
_NOISE = 1e-4


def started(net: Network, data: Dataset, options: FitOptions, folder: RunFolder | None) -> Run:
    saved, state = folder.saved if folder else None, net.train_state
    before = saved.settings if saved else {}
    data, record = _with_history(net.model, data, saved)
    if options.patience and not data.validation:
        raise InvalidArgument("fit: stopping early needs a validation split")
    if data.ignore_index is not None:
        state.losses.ignore(data.ignore_index)
    if state.ranks:
        state.ranks.go_on_from(before if saved else None)
    name = options.task or before.get("task") or usual_task(data.train.labels)
    task = _task(name, net, data)
    notes = before.get("notes", {}) if options.notes is None else options.notes
    settings = _settings(net, data, options, task=name, measured=task.measured, notes=notes)
    if saved:
        shift = Shift.stored_in(saved.training)
    else:
        shift = _balancing(net, task, data) if options.balance else None
    task = dataclasses.replace(task, shift=shift.values if shift else None)
    run, state.position = Run(net, data, task, options, record, settings, shift), Position()
    if folder and saved:
        hint = migration.HINT * isinstance(saved.preprocessing, FirstPreprocessing)
        check_resumable(folder.path, before, settings, hint)
        _resume(run, folder, saved)
    for key, value in {"position": state.position, "shift": shift, **settings}.items():
        agree("fit", [state.world], f"with the {key} {value}")
    pass_history(StateDict({}, History(record, settings["reading"])), net.model)
    return run


def _with_history(model: Module, data: Dataset, saved: Checkpoint | None) -> tuple[Dataset, Array]:
    """Takes images that the weights have trained on out of the validation and test splits.

    Also returns the hashes of those images and of this run's training images.
    """
    if saved and isinstance(saved.preprocessing, FirstPreprocessing):
        if migration.resume_with(data, model, saved.preprocessing, saved.state):
            describe(model, description_of(model) and saved.description)
            notify("this run is from an earlier release, so its data is read as it was then")
        earlier = identity.NOTHING if saved.record is None else saved.record
    else:
        data, earlier = avoiding(data, [saved.history] if saved else histories_in(model))
    return data, np.union1d(earlier, record_of(data))


def _task(name: str, net: Network, data: Dataset) -> Task:
    if name not in TASKS or not TASKS[name].suits(data.train.labels):
        own = TASKS[usual_task(data.train.labels)].targets
        raise InvalidArgument(f"fit: the data has {own}, which the task {name!r} cannot take")
    task = TASKS[name](data.classes, ignored_by(net.train_state.losses.each[0]))
    return dataclasses.replace(task, measured=task.measure(data.train))


def _balancing(net: Network, task: Task, data: Dataset) -> Shift | None:
    if (values := task.balancing(data.train)) is None:
        return None
    _, biases = last_layers(net.model, data)
    parameters = net.model.parameters()
    fits = biases and all(parameters[name].shape == values.shape for name in biases)
    if not fits or not task.can_score(net.train_state.losses.each[0]):
        raise InvalidArgument(
            "fit: balance needs a cross-entropy, and a model that ends in a layer with a bias for "
            "each class"
        )
    return Shift(tuple(biases), values)


def _settings(net: Network, data: Dataset, options: FitOptions, **more: Any) -> dict[str, Any]:
    """What decides a run's course, as JSON holds it. Large things are there as checksums."""
    assert net.optimizer is not None
    ranks, objective, schedule = net.train_state.ranks, net.fused.objective, options.schedule
    settings = {
        "batch size": options.batch_size,
        "seed": options.seed,
        "optimiser": type(net.optimizer).__name__,
        "classes": data.classes,
        **fingerprint(data.train),
        "reading": data.loaded_from.remembered() if data.loaded_from else {},
        "preprocessing": as_record(data.preprocessing),
        "epochs": options.epochs,
        "ranks": net.train_state.world.size,
        BATCH_NORM: BY_RANK if ranks and not ranks.syncs_batch_norm else BY_BATCH,
        "batch norm warm-up": objective.warm_up.is_on,
        "optimiser settings": net.optimizer.settings(),
        "schedule": schedule and [float(schedule(n / 5)) for n in range(5)],
        "augmentation": options.augmentation and dataclasses.asdict(options.augmentation),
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
    agree("fit", [state.world], f"from the position {at}, and {epochs} epochs")
    try:
        if at.best_epoch and at.epoch < epochs and run.data.validation:
            _score_the_best_again(run, folder)
    finally:
        run.net.load_state_dict(state.divided(saved.trained_state))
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
    now = validated(run.net, run.data, run.task, run.options.batch_size).merit
    if best.epoch == at.best_epoch and at.best_merit and abs(now[0] - at.best_merit[0]) > _NOISE:
        notify(
            f"{folder.path}: the validation is not what it was; epoch {best.epoch}, the best so "
            f"far, now scores {now[0]:.2%}"
        )
    at.best_epoch, at.best_merit = best.epoch, now
