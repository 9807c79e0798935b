"""`plait evaluate`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.cli.reading import Flags, with_flags
from plait.cli.train import DeviceOption
from plait.core.errors import DataError
from plait.core.files import as_path
from plait.core.notices import notify, printable
from plait.data import scoring
from plait.data.framing import Wishes
from plait.data.options import Options
from plait.data.readers.reading import WHOLE
from plait.data.readers.words import TRAIN
from plait.data.scoring import Scored
from plait.train.loop.scoring import evaluated
from plait.train.step.network import Network
from plait.train.storage.checkpoint import Checkpoint, load_checkpoint, task_of
from plait.train.tasks.base import Task, as_keys

RunArgument = Annotated[Path, typer.Argument(help="A run folder, or one checkpoint file.")]


@with_flags
def evaluate(
    run: RunArgument,
    data: Annotated[Path, typer.Argument(help="A data set. Its test split is used if it has one.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    include_trained: Annotated[
        bool, typer.Option("--include-trained", help="Also score images that the run trained on.")
    ] = False,
    device: DeviceOption = "cpu",
    *,
    flags: Flags,
) -> None:
    """Score a run's best checkpoint, class by class."""
    checkpoint = load_checkpoint(run)
    net = Network(checkpoint.model(), device=device)
    task, path = task_of(checkpoint), as_path("evaluate", data)
    found = scoring.load(path, *model_to_score(path, checkpoint, task, flags, include_trained))
    if found.split is None:
        raise DataError(
            f"{data}: the model was trained on all {found.left_out:,} of these images, or on their "
            "copies or groups, so they would flatter it; to score them, pass --include-trained"
        )
    if found.left_out:
        notify(
            f"{data}: left out {found.left_out:,} images that would flatter the model: it was "
            "trained on them, or on their copies or groups. --include-trained scores them too"
        )
    name, task = found.name, scored_task(task, found)
    metrics, scores = evaluated(net, found.split, found.pools.preprocessing, task)
    if as_json:
        about = {"loss": metrics.loss, "samples": metrics.samples, "split": name}
        counts = {"skipped": len(found.source.skipped), "left_out": found.left_out}
        print(json.dumps(about | counts | as_keys(scores.figures) | scores.report()))
        return
    others = f" ({found.left_out:,} left out)" if found.left_out else ""
    is_rest = name == WHOLE or (name == TRAIN and found.left_out)
    where = f" loss {metrics.loss:.4f}  on {metrics.samples:,} images{others}"
    verdict = (printable(line.strip()) for line in scores.verdict("" if is_rest else name, where))
    print("\n".join(verdict), *scores.tables(), sep="\n\n", flush=True)


def model_to_score(
    path: Path, checkpoint: Checkpoint, task: Task, flags: Flags, include_trained: bool = False
) -> tuple[scoring.Model, Options, Mapping[str, Any]]:
    """What `scoring.load` takes after the path."""
    how = checkpoint.preprocessing
    crop = how.crop or False if flags.crop is None else flags.crop
    wishes = Wishes.checked("evaluate", None, flags.channels, how, crop, flags.alpha)
    history = checkpoint.history.of_data(path, flags.options)
    record = None if include_trained else history.record
    model = scoring.Model(task.reads_as, checkpoint.classes, wishes, record)
    return model, flags.options, history.options


def scored_task(task: Task, found: Scored) -> Task:
    task = replace(task, classes=found.pools.classes, ignore_index=found.pools.ignore_index)
    assert found.split is not None
    # A run of format 1 has recorded nothing.
    return task if task.measured else replace(task, measured=task.measure(found.split))
