"""`plait evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.cli.train import DeviceOption
from plait.core.errors import DataError
from plait.core.notices import notify
from plait.data.loading import load_for_scoring, set_aside
from plait.data.readers.parts import WHOLE
from plait.models.registry import classifiers
from plait.train.checkpoint import load_checkpoint
from plait.train.network import Network
from plait.train.recipe import was_trained_on
from plait.train.scoring import class_report
from plait.train.tables import table

RunArgument = Annotated[Path, typer.Argument(help="A run folder, or one checkpoint file.")]
_WIDEST_MATRIX, _CONFUSIONS = 20, 10


def evaluate(
    run: RunArgument,
    data: Annotated[Path, typer.Argument(help="A data set. Its test split is used if it has one.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: DeviceOption = "cpu",
) -> None:
    """Score a run's best checkpoint, class by class."""
    checkpoint = load_checkpoint(run)
    net, about = Network(checkpoint.model(), device=device), checkpoint.description
    name, found = load_for_scoring(data, checkpoint.classes, checkpoint.preprocessing)
    assert about is not None
    if (has_masks := found.train.labels.ndim > 1) == (about.name in classifiers()):
        raise DataError(
            f"{data}: it has {'masks' if has_masks else 'no masks'}, unlike the run's data"
        )
    if name in (WHOLE, "train") and was_trained_on(checkpoint._settings, set_aside(found.train)[0]):
        notify(f"{data}: the model was trained on most of these images, so they flatter it")
    report = class_report(net, found.train, found.preprocessing, checkpoint.classes)
    if as_json:
        print(json.dumps(report | {"split": name, "skipped": len(found.skipped)}))
        return
    scores = f"accuracy {report['accuracy']:.2%}  loss {report['loss']:.4f}"
    print(f"{'' if name == WHOLE else name + ' '}{scores}  on {report['samples']:,} images")
    print(_class_table(report), _confusions(report), sep="\n\n", end="\n", flush=True)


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
