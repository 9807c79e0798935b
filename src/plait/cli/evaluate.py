"""`plait evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.cli.reading import Flags, with_flags
from plait.cli.train import DeviceOption
from plait.core.errors import DataError
from plait.core.files import as_path
from plait.core.notices import notify
from plait.core.tables import table
from plait.data import scoring
from plait.data.framing import Wishes
from plait.data.options import CLASSIFICATION, SEGMENTATION
from plait.data.readers.reading import WHOLE
from plait.data.readers.words import TRAIN
from plait.data.scoring import Scored
from plait.models.registry import classifiers
from plait.train.checkpoint import Checkpoint, load_checkpoint
from plait.train.network import Network
from plait.train.scoring import class_report

RunArgument = Annotated[Path, typer.Argument(help="A run folder, or one checkpoint file.")]
_WIDEST_MATRIX, _CONFUSIONS = 20, 10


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
    found = _to_score(as_path("evaluate", data), checkpoint, flags, include_trained)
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
    name, pools = found.name, found.pools
    report = class_report(net, found.split, pools.preprocessing, pools.classes, pools.ignore_index)
    if as_json:
        counts = {"skipped": len(found.source.skipped), "left_out": found.left_out}
        print(json.dumps(report | {"split": name} | counts))
        return
    scores = f"accuracy {report['accuracy']:.2%}  loss {report['loss']:.4f}"
    others = f" ({found.left_out:,} left out)" if found.left_out else ""
    is_rest = name == WHOLE or (name == TRAIN and found.left_out)
    print(f"{'' if is_rest else name + ' '}{scores}  on {report['samples']:,} images{others}")
    print(_class_table(report), _confusions(report), sep="\n\n", end="\n", flush=True)


def _to_score(path: Path, checkpoint: Checkpoint, flags: Flags, include_trained: bool) -> Scored:
    assert checkpoint.description is not None
    how = checkpoint.preprocessing
    crop = how.crop or False if flags.crop is None else flags.crop
    wishes = Wishes.checked("evaluate", None, flags.channels, how, crop, flags.alpha)
    task = CLASSIFICATION if checkpoint.description.name in classifiers() else SEGMENTATION
    history = checkpoint._history.of_data(path, flags.options)
    model = scoring.Model(
        task, checkpoint.classes, wishes, None if include_trained else history.record
    )
    return scoring.load(path, model, flags.options, history.options)


def _class_table(report: dict[str, Any]) -> str:
    rows = [["class", *next(iter(report["per_class"].values()))]]
    for name, own in report["per_class"].items():
        *shares, support = own.values()
        rows.append([name, *("-" if x is None else f"{x:.1%}" for x in shares), f"{support:,}"])
    return "\n" + table(rows, left=1)


def _confusions(report: dict[str, Any]) -> str:
    """The matrix or, if that would not fit a screen, its largest mistakes."""
    classes, matrix = report["classes"], report["confusion"]
    if len(classes) <= _WIDEST_MATRIX:
        letters = [f"({chr(ord('a') + n)})" for n in range(len(classes))]
        named = zip(letters, classes, matrix, strict=True)
        rows = [[f"{letter} {name}", *map(str, row)] for letter, name, row in named]
        return table([["true \\ predicted", *letters], *rows], left=1)
    cells = [(-n, a, b) for a, row in enumerate(matrix) for b, n in enumerate(row) if n and a != b]
    rows = [[classes[a], classes[b], str(-n)] for n, a, b in sorted(cells)[:_CONFUSIONS]]
    return table([["true", "taken for", "times"], *rows], left=2)
