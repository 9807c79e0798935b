"""`plait review`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import plait
from plait.cli.data import DataArgument
from plait.cli.evaluate import RunArgument
from plait.cli.reading import Flags, OverwriteOption, picture_file, with_flags
from plait.cli.train import DeviceOption
from plait.core import outputs


@with_flags
def review(
    run: RunArgument,
    data: DataArgument,
    top: Annotated[
        int, typer.Option(help="How many to list, of trained and of other images.")
    ] = 50,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object per file.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="SHEET.png", help="Also draw them.")] = None,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "cpu",
    *,
    flags: Flags,
) -> None:
    """List the images whose labels are likeliest to be wrong."""
    sheet = out and picture_file("review", out, overwrite)
    found = plait.review(run, data, top=top, device=device, **flags.keywords)
    for line in [json.dumps(own.as_dict()) for own in found] if as_json else [repr(found)]:
        print(line)
    if sheet and (content := found.png()):
        sheet.write(content, outputs.png)
