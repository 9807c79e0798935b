"""`plait evaluate`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Annotated

import typer

from plait.data.dataset import check_split
from plait.data.loading import load_evaluation_split
from plait.train.checkpoint import load_checkpoint
from plait.train.loop import score
from plait.train.network import Network


def evaluate(
    run: Annotated[Path, typer.Argument(help="A run folder, or one checkpoint file.")],
    data: Annotated[Path, typer.Argument(help="A data set. Its test split is used if it has one.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a run's best checkpoint."""
    checkpoint = load_checkpoint(run)
    model, about = checkpoint.model(), checkpoint.description
    assert about is not None
    name, split = load_evaluation_split(data)
    check_split(f"{data}: {name}", split, (about.channels, *about.size), about.classes)
    metrics = score(Network(model), split, checkpoint.preprocessing)
    if as_json:
        loss = metrics.loss if math.isfinite(metrics.loss) else None
        print(json.dumps(dataclasses.asdict(metrics) | {"loss": loss, "split": name}))
    else:
        scores = f"accuracy {metrics.accuracy:.2%}  loss {metrics.loss:.4f}"
        print(f"{name} {scores}  on {metrics.samples:,} images")
