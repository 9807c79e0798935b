"""`plait evaluate`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.cli.reading import Flags, with_flags
from plait.cli.train import DeviceOption
from plait.cli.verdict import verdict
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
from plait.train.scoring import Evaluation, evaluated
from plait.train.tally import Scores, background_of

RunArgument = Annotated[Path, typer.Argument(help="A run folder, or one checkpoint file.")]
_WIDEST_MATRIX, _CONFUSIONS, _MOST_CLASSES = 20, 10, 1000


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
    about = pools.preprocessing, pools.classes, pools.ignore_index, checkpoint.shift
    saved = checkpoint._settings  # A run of format 1 has not recorded its background.
    background = (
        saved["background"] if "background" in saved else background_of(found.split, pools.classes)
    )
    result = evaluated(net, found.split, *about, background)
    if as_json:
        counts = {"skipped": len(found.source.skipped), "left_out": found.left_out}
        print(json.dumps(_report(result) | {"split": name} | counts))
        return
    others = f" ({found.left_out:,} left out)" if found.left_out else ""
    is_rest = name == WHOLE or (name == TRAIN and found.left_out)
    where = f" loss {result.loss:.4f}  on {result.samples:,} images{others}"
    parts = verdict(result.scores, "" if is_rest else name, where), _class_table(result.scores)
    print(*parts, _confusions(result), sep="\n\n", flush=True)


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


def _by_class(scores: Scores) -> dict[str, dict[str, Any]]:
    kinds = ("precision", "recall", "f1", "iou")[: 3 + scores.of_masks]
    columns = [
        [None if math.isnan(x) else x for x in getattr(scores, kind).tolist()] for kind in kinds
    ]
    rows = zip(scores.classes, scores.support, *columns, strict=True)
    return {
        name: dict(zip(kinds, shares, strict=True)) | {"support": int(support)}
        for name, support, *shares in rows
    }


def _matrix(result: Evaluation) -> list[list[int]]:
    """A row for each true class."""
    every, pairs = range(len(result.scores.classes)), result.tally.pairs
    return [[pairs[true, guess] for guess in every] for true in every]


def _report(result: Evaluation) -> dict[str, Any]:
    scores, classes = result.scores, result.scores.classes
    background = None if scores.background is None else classes[scores.background]
    return {
        "accuracy": scores.accuracy,
        "balanced_accuracy": scores.balanced_accuracy,
        **({"mean_iou": scores.figure, "background": background} if scores.of_masks else {}),
        "loss": result.loss,
        "samples": result.samples,
        "classes": list(classes),
        "per_class": _by_class(scores),
        "confusion": _matrix(result) if len(classes) <= _MOST_CLASSES else None,
        "confusions": [
            {"true": classes[true], "predicted": classes[guess], "count": count}
            for (true, guess), count in sorted(result.tally.pairs.items())
        ],
    }


def _class_table(scores: Scores) -> str:
    """Of very many classes, the weakest."""
    entries = list(_by_class(scores).items())
    rows = [["class", *entries[0][1]]]
    if is_cut := len(entries) > _MOST_CLASSES:
        entries = [entries[n] for n in scores.recall.argsort(kind="stable")[:_WIDEST_MATRIX]]
    for name, own in entries:
        *shares, support = own.values()
        rows.append([name, *("-" if x is None else f"{x:.1%}" for x in shares), f"{support:,}"])
    note = f"\nThese are the weakest of {len(scores.classes):,} classes; --json has all."
    return table(rows, left=1) + note * is_cut


def _confusions(result: Evaluation) -> str:
    """The matrix or, if that would not fit a screen, its largest mistakes."""
    if len(classes := result.scores.classes) <= _WIDEST_MATRIX:
        letters = [f"({chr(ord('a') + n)})" for n in range(len(classes))]
        named = zip(letters, classes, _matrix(result), strict=True)
        rows = [[f"{letter} {name}", *map(str, row)] for letter, name, row in named]
        return table([["true \\ predicted", *letters], *rows], left=1)
    cells = [(-n, a, b) for (a, b), n in result.tally.pairs.items() if a != b]
    rows = [[classes[a], classes[b], str(-n)] for n, a, b in sorted(cells)[:_CONFUSIONS]]
    return table([["true", "taken for", "times"], *rows], left=2)
