"""A run's options in words and numbers, by which the monitor tells runs apart."""

import os
from pathlib import Path
from typing import Any

from plait.data import Dataset
from plait.models.registry import description_of
from plait.train.loop.run import Run
from plait.train.step.ranks import BATCH_NORM
from plait.train.storage.settings import COMMAND

_MOST_NOTES, _LONGEST_NOTE = 30, 60


def _last_part(name: str | None) -> str | None:
    """A file's folder may say who the user is. A hub's name stays whole."""
    return Path(os.path.abspath(name)).name if name and os.path.lexists(name) else name


def _model(run: Run) -> str:
    about, command = description_of(run.net.model), run.settings["notes"].get(COMMAND, {})
    return about.name if about else _last_part(command.get("model")) or type(run.net.model).__name__


def _images(run: Run) -> int | None:
    return len(run.data.train) if isinstance(run.data, Dataset) else run.supply.length


def facts_of(run: Run) -> list[str]:
    images, ranks = _images(run), run.net.train_state.world.size
    return [
        _model(run),
        *([f"{images:,} images"] if images else []),
        run.net.device + f" on {ranks} ranks" * (ranks > 1),
    ]


def _in_words(value: Any) -> Any:
    if isinstance(value, dict):
        return ",".join(
            name if x is True else f"{name}={_in_words(x)}" for name, x in value.items()
        )
    if isinstance(value, list):
        return " ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in value)
    return ("no", "yes")[value] if isinstance(value, bool) else value


def options_of(run: Run) -> dict[str, Any]:
    """Those that are off are left out."""
    settings, options, notes = run.settings, run.options, run.settings["notes"]
    command, (clip_value, clip_norm) = notes.get(COMMAND, {}), settings["clipping"]
    source = run.data.loaded_from if isinstance(run.data, Dataset) else None
    losses = (getattr(x, "__name__", type(x).__name__) for x in run.net.train_state.losses.each)
    found = {
        "model": _model(run),
        "weights": _last_part(command.get("weights")),
        "data": source and _last_part(str(source.path)),
        "data checksum": settings.get("training contents", "").removeprefix("checksum "),
        "images": _images(run),
        "size": "x".join(map(str, run.taking.inputs[0].shape)),
        **{name: settings[name] for name in ("epochs", "batch size", "optimiser")},
        **settings["optimiser settings"],
        "loss": command.get("loss") or ", ".join(losses),
        "augment": command.get("augment") or settings["augmentation"],
        "schedule": not command and settings["schedule"],
        "precision": settings["precision"] or "float32",
        **{name: settings[name] for name in ("average", "best", "frozen parameters")},
        **{name: getattr(options, name) for name in ("patience", "balance")},
        **{name: settings[name] for name in ("accumulation", "ranks") if settings[name] > 1},
        BATCH_NORM: settings["ranks"] > 1 and settings[BATCH_NORM],
        "clip value": clip_value,
        "clip norm": clip_norm,
    }
    if command:  # The groups of its optimiser come from this option.
        found = {name: x for name, x in found.items() if name == "augment" or type(x) is not dict}
        found["head lr"] = command.get("head_lr")
    found = {name: x for name, x in found.items() if x or name == "lr"} | {"seed": options.seed}
    short = [
        (name, x)
        for name, x in notes.items()
        if isinstance(x, int | float | str) and len(str(x)) <= _LONGEST_NOTE and name not in found
    ]
    return {name: _in_words(x) for name, x in [*found.items(), *short[:_MOST_NOTES]]}
