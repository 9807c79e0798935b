"""`plait explain`."""

import os
from pathlib import Path
from typing import Annotated

import typer

import plait
from plait.cli.evaluate import RunArgument
from plait.cli.reading import OverwriteOption, picture_file
from plait.cli.train import DeviceOption
from plait.core import outputs
from plait.core.notices import printable


def explain(
    run: RunArgument,
    file: Annotated[Path, typer.Argument(help="An image.")],
    label: Annotated[
        str | None, typer.Option(help="The class, tag or value. By default the model's answer.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="By default NAME-explained.png, here.")
    ] = None,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "cpu",
) -> None:
    """Draw which parts of an image the model's answer rests on."""
    path = out or Path(f"{file.stem}-explained.png")
    picture = picture_file("explain", path, overwrite, {os.path.realpath(file)})
    found = plait.explain(run, file, label=label, device=device)
    picture.write(found.png(), outputs.png)
    print(f"{found}, in {printable(picture.path)}")
