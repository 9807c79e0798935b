"""`plait evaluate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import plait
from plait.cli.reading import Flags, OverwriteOption, picture_file, shares_from, with_flags
from plait.cli.train import DeviceOption
from plait.core import outputs
from plait.core.errors import InvalidArgument

RunArgument = Annotated[Path, typer.Argument(help="A run folder, or one checkpoint file.")]
ThresholdOption = Annotated[
    list[str] | None,
    typer.Option(metavar="CLASS=P", help="Name this class or tag whenever it is that likely."),
]


@with_flags
def evaluate(
    run: RunArgument,
    data: Annotated[Path, typer.Argument(help="A data set. Its test split is used if it has one.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    recall: Annotated[
        list[str] | None,
        typer.Option(metavar="[CLASS=]SHARE", help="Find the threshold that catches this share."),
    ] = None,
    threshold: ThresholdOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="CURVES.png", help="Draw the ROC and precision-recall curves."),
    ] = None,
    overwrite: OverwriteOption = False,
    include_trained: Annotated[
        bool, typer.Option("--include-trained", help="Also score images that the run trained on.")
    ] = False,
    device: DeviceOption = "cpu",
    *,
    flags: Flags,
) -> None:
    """Score a run's best checkpoint, class by class."""
    picture = out and picture_file("evaluate", out, overwrite)
    report = plait.evaluate(
        run,
        data,
        recall=shares_from("evaluate", "--recall", recall),
        thresholds=shares_from("evaluate", "--threshold", threshold),
        include_trained=include_trained,
        device=device,
        **flags.keywords,
    )
    print(json.dumps(report.as_dict()) if as_json else report, flush=True)
    if picture:
        if (content := report.png()) is None:
            raise InvalidArgument("evaluate: --out draws curves, which only classes and tags have")
        picture.write(content, outputs.png)
