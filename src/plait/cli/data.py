"""`plait data`."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.cli.reading import (
    Flags,
    OverwriteOption,
    PatchOption,
    SizeOption,
    patch_from,
    size_from,
    with_flags,
)
from plait.core.errors import InvalidArgument
from plait.core.files import as_path
from plait.core.notices import muted
from plait.core.outputs import OutputFile, png
from plait.data import Dataset, loading
from plait.data.dataset import facts, samples_drawn
from plait.data.framing import AUTO, Wishes
from plait.data.options import NONE, UnmatchedError
from plait.train.storage.history import avoiding, history_of
from plait.train.storage.onnx_start import OnnxStart
from plait.train.storage.pretrained import Pretrained, load_pretrained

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
    overwrite: OverwriteOption = False,
    size: SizeOption = None,
    patch: PatchOption = None,
    weights: Annotated[
        str | None, typer.Option(metavar="FILE_OR_HUB_ID", help="Read it as for fine-tuning these.")
    ] = None,
    *,
    flags: Flags,
) -> None:
    """Show how a data set is read, without training."""
    if out and out.suffix.lower() != ".png":
        raise InvalidArgument(f"data: --out is {out}; its name must end in .png")
    flags.patch = patch_from("data", patch)
    trained = load_pretrained(weights) if weights else None
    with muted():  # The report has all that loading would tell.
        found = loaded_for("data", as_path("data", data), size_from("data", size), flags, trained)
        if trained and (history := history_of(trained.state)):
            found = avoiding(found, [history])[0]
    sheet = out and OutputFile(out, "data", overwrite=overwrite, inputs=_named(found, out.name))
    print(json.dumps(facts(found)) if as_json else found)
    if sheet:
        sheet.write(samples_drawn(found), png)


def _named(data: Dataset, name: str) -> set[str]:
    """The real paths of the samples' files that have this name."""
    parts = data.loaded_from.reading.parts.values() if data.loaded_from else ()
    files = (x for part in parts if isinstance(part.images, list) for x in part.images)
    return {os.path.realpath(file) for file in files if file.name == name}


def loaded_for(
    who: str, path: Path, size: Any, flags: Flags, trained: Pretrained | OnnxStart | None
) -> Dataset:
    """Loads the data. To fine-tune a run, it uses that run's group column if the data has it."""
    model, options = trained.preprocessing if trained else None, flags.options
    patch = None if flags.patch == NONE else flags.patch or AUTO
    model = replace(model, tiled=False) if model and model.tiled and not patch else model
    wishes = Wishes.checked(who, size, flags.channels, model, flags.crop, flags.alpha, patch)
    history = history_of(trained.state) if isinstance(trained, Pretrained) else None
    column = history.options.get("group_column") if history else None
    if column and column != NONE and not options.group_column:
        with suppress(UnmatchedError):
            return loading.loaded(path, replace(options, group_column=str(column)), wishes)
    return loading.loaded(path, options, wishes)
