"""A run's model in 8 bits, for `plait export` and `plait predict`."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from plait.core.errors import DataError
from plait.core.files import as_path
from plait.core.notices import listed, muted, notify, printable
from plait.data import Split
from plait.data.feeding.splits import portions_of
from plait.data.readers.words import TEST, VALIDATION
from plait.quantization.calibration import QuantizedModel, quantize
from plait.train.log.events import data_of
from plait.train.loop.scoring import evaluated
from plait.train.storage.checkpoint import Checkpoint
from plait.train.trust.subject import TO_SCORE, TYPICAL, Subject
from plait.train.use.predictor import network_for

DataOption = Annotated[
    Path | None,
    typer.Option(help="For int8: images to calibrate and score on. By default the run's own."),
]
# Calibration takes as many images as fit in so many elements, but within these limits.
_ELEMENTS, _FEWEST, _MOST = 1 << 24, 8, 512
_MOST_SCORED = 10_000


def in_int8(
    who: str, run: Path, checkpoint: Checkpoint, data: Path | None, device: str = "cpu"
) -> tuple[QuantizedModel, str]:
    """The model, and the lines that say how its scores compare on images that it has never seen."""
    path = as_path(who, data) if data else _own_data(run)
    with muted(when=data is None):  # Training has told all there is about the run's own files.
        subject = Subject(who, checkpoint, checkpoint.predictor(device), path, {})
        held = next(subject.subsets(TO_SCORE, with_trained=False))
    with muted():
        typical = next(subject.subsets(TYPICAL, with_trained=True)).split
    assert typical is not None
    samples, scored = _apart(path, typical, held.split)
    if len(samples) < _FEWEST:
        notify(
            f"{path}: it has too few images to show the activations' ranges; pass more by --data"
        )
    portions = portions_of(samples, held.how, held.model.tiler, len(samples))
    made = quantize(checkpoint.model(), next(portions).x)
    quantized = replace(held.model, net=network_for(made, held.model.task, device))
    before, after = (evaluated(own, scored, held.how)[1] for own in (held.model, quantized))
    kept = [name for name, kind in made.layers.items() if kind != "int8"]
    count = len(made.layers)
    lines = [f"int8: {count - len(kept)} of {count} layers, calibrated on {len(samples):,} images"]
    lines += [f"kept in float32: {listed(kept)}"] * bool(kept)
    kind = held.name if held.name in (TEST, VALIDATION) else "held-out"
    lines += [
        f"{title} on {len(scored):,} {kind} images: {before.shown(title, figure)} in float32, "
        f"{after.shown(title, after.figures[title])} in int8"
        for title, figure in before.figures.items()
    ]
    return made, "\n".join(map(printable, lines))


def _own_data(run: Path) -> Path:
    path = data_of(run if os.path.isdir(run) else run.parent)
    if path is None or not os.path.lexists(path):
        cause = f"its data is no longer at {path}" if path else "it does not say where its data is"
        raise DataError(f"{run}: int8 needs images to calibrate on, and {cause}; pass --data")
    return path


def _some(split: Split, most: int) -> Split:
    return split.take(np.sort(np.random.default_rng(0).permutation(len(split))[:most]))


def _apart(path: Path, typical: Split, held: Split | None) -> tuple[Split, Split]:
    """The images to calibrate on, and those to score on. None is among both."""
    if held is None:
        raise DataError(
            f"{path}: the model was trained on all of these images, so none can show what int8 "
            "costs; pass --data with some others"
        )
    count = min(max(_ELEMENTS // math.prod(held.images.shape[1:]), _FEWEST), _MOST)
    is_other = ~np.isin(typical.hashes[:, 0], held.hashes[:, 0])
    if is_other.any():
        return _some(typical.take(is_other), count), _some(held, _MOST_SCORED)
    samples = _some(held, max(min(count, len(held) // 2), 1))
    is_other = ~np.isin(held.hashes[:, 0], samples.hashes[:, 0])
    if not is_other.any():
        raise DataError(f"{path}: it takes one image to calibrate on, and another to score on")
    return samples, _some(held.take(is_other), _MOST_SCORED)
