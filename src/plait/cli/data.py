"""`plait data`."""

import json
import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from plait.cli.picture import is_sheet, write_samples
from plait.cli.reading import Flags, SizeOption, size_from, with_flags
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path
from plait.data import loading, report
from plait.data.framing import Wishes
from plait.train.pretrained import load_pretrained

DataArgument = Annotated[
    Path, typer.Argument(help="A folder of images with their labels or masks; or a table, or .npz.")
]


@with_flags
def data(
    data: DataArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="SHEET.png", help="Draw samples as a model gets them.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    size: SizeOption = None,
    weights: Annotated[
        str | None, typer.Option(metavar="FILE_OR_HUB_ID", help="Read it as for fine-tuning these.")
    ] = None,
    *,
    flags: Flags,
) -> None:
    """Show how a data set is read, without training."""
    if out and out.suffix.lower() != ".png":
        raise InvalidArgument(f"data: --out is {out}; its name must end in .png")
    if out and os.path.lexists(out) and not overwrite and not is_sheet(out):
        raise DataError(f"{out}: it exists already; choose another name, or pass --overwrite")
    model = load_pretrained(weights).preprocessing if weights else None
    wishes = Wishes.checked(
        "data", size_from("data", size), flags.channels, model, flags.crop, flags.alpha
    )
    logging.getLogger("plait").disabled = True  # The report has all that loading would tell.
    found = loading.loaded(as_path("data", data), flags.options, wishes)
    print(json.dumps(report.facts(found)) if as_json else found)
    if out:
        write_samples(out, found)
