"""Bringing a network back to where its run stopped."""

import dataclasses
from pathlib import Path

from plait.core.errors import DataError
from plait.core.notices import notify
from plait.data import Dataset
from plait.dist.group import agree
from plait.train import snapshot
from plait.train.checkpoint import BEST, Checkpoint, Position, load_checkpoint
from plait.train.network import Network
from plait.train.recipe import Recipe
from plait.train.validation import merit, validated

# A smaller change of a score is not worth a notice.
_NOISE = 1e-4


def resumed(net: Network, data: Dataset, recipe: Recipe, path: Path, saved: Checkpoint) -> Position:
    """Loads the run in the folder `path` into `net`, and returns how far it has come."""
    at = dataclasses.replace(saved._position)
    agree("fit", [net._world], f"from the position {at}, and {recipe.epochs} epochs")
    try:
        if at.best_epoch and at.epoch < recipe.epochs and data.validation:
            _score_the_best_again(net, data, recipe, path, at)
    finally:
        _load(net, saved)
    try:
        snapshot.restore(net, snapshot.divided(net, saved._training))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise DataError(
            f"{path}: its training state does not fit this network ({error})"
        ) from error
    return at


def _load(net: Network, saved: Checkpoint) -> None:
    net.load_state_dict(snapshot.divided(net, saved._trained_state))


def _score_the_best_again(
    net: Network, data: Dataset, recipe: Recipe, path: Path, at: Position
) -> None:
    """The validation data or the loss may have changed, and with them what a score means."""
    try:
        best = load_checkpoint(path / BEST)
    except DataError as error:
        notify(f"{error}; the best epoch will be one of those to come")
        at.best_epoch, at.best_merit = at.epoch, ()
        return
    _load(net, best)
    now = merit(validated(net, data, recipe.batch_size, best.shift), data)
    if best.epoch == at.best_epoch and at.best_merit and abs(now[0] - at.best_merit[0]) > _NOISE:
        notify(
            f"{path}: the validation is not what it was; epoch {best.epoch}, the best so far, "
            f"now scores {now[0]:.2%}"
        )
    at.best_epoch, at.best_merit = best.epoch, now
