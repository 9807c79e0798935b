"""`plait predict`."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from plait.cli import spreadsheet
from plait.cli.choices import PRECISIONS
from plait.cli.evaluate import RunArgument, ThresholdOption
from plait.cli.int8 import DataOption, in_int8
from plait.cli.reading import STANDARD_OUTPUT, OverwriteOption, shares_from
from plait.cli.train import DeviceOption
from plait.core import options, outputs
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path, write_result
from plait.core.notices import notify, printable
from plait.core.outputs import OutputFile
from plait.data.sheets import as_png
from plait.train.storage.checkpoint import load_checkpoint
from plait.train.use.predictor import network_for
from plait.train.use.sources import Given, images_in

_PRECISIONS = *PRECISIONS, "int8"


def predict(
    run: RunArgument,
    files: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object per file.")] = False,
    csv: Annotated[
        str | None, typer.Option(metavar="[FILE.csv]", help="Print a table, or write it there.")
    ] = None,
    threshold: ThresholdOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where a segmenter writes its masks.")
    ] = None,
    overwrite: OverwriteOption = False,
    precision: Annotated[str, typer.Option(help=f"One of {', '.join(_PRECISIONS)}.")] = "float32",
    data: DataOption = None,
    device: DeviceOption = "cpu",
) -> None:
    """Label images with a run's best checkpoint."""
    is_int8 = options.choice("predict", "--precision", precision, _PRECISIONS) == "int8"
    if data and not is_int8:
        raise InvalidArgument("predict: --data is only for --precision int8")
    if as_json and csv == STANDARD_OUTPUT:
        raise InvalidArgument("predict: it can print JSON or a table; give --csv a file")
    checkpoint = load_checkpoint(run)
    model = checkpoint.predictor(device, "float32" if is_int8 else precision)
    model = model.with_thresholds("predict", shares_from("predict", "--threshold", threshold))
    if out and not model.task.gives_maps:
        raise InvalidArgument(
            "predict: --out is for masks, and this model gives one answer per image"
        )
    table = (
        None if csv in (None, STANDARD_OUTPUT) else _table_file(as_path("predict", csv), overwrite)
    )
    inputs, skipped, rows = (
        list(images_in("predict", files, model.shape)),
        list[Given](),
        list[str](),
    )
    masks = out and _mask_files(out, inputs, overwrite)
    if is_int8:
        quantized, report = in_int8("predict", run, checkpoint, data, device)
        model = replace(model, net=network_for(quantized, model.task, device))
        print(report, file=sys.stderr)
    for source, answer in zip(inputs, model.predict(inputs, with_masks=bool(masks)), strict=True):
        if isinstance(answer, DataError):
            notify(f"skipped {answer}")
            skipped.append(source)
            continue
        record = answer.as_dict()
        if masks and (mask := answer.mask_image()):
            masks[source].write(as_png(mask), outputs.png)
            record["mask"] = str(masks[source].path)
        if csv:
            rows.append(spreadsheet.lines_of(record, with_header=not rows))
        if as_json:
            print(json.dumps(record))
        elif csv == STANDARD_OUTPUT:
            print(rows[-1], end="")
        elif not table:
            print(*map(printable, (answer.file, *answer.cells())), sep="\t")
    if table and rows:
        write_result(table, "".join(rows).encode("utf-8-sig"))  # Excel needs the mark.
        print(f"wrote {len(rows):,} rows to {printable(table)}", file=sys.stderr)
    if skipped:
        notify(f"skipped {len(skipped):,} of {len(inputs):,} files")
    if len(skipped) == len(inputs) or any(source.below is None for source in skipped):
        raise typer.Exit(1)


def _table_file(path: Path, overwrite: bool) -> Path:
    """A table has no room for a seal, and someone may have worked on it."""
    if os.path.lexists(path) and not overwrite:
        raise DataError(f"{path}: it exists already; write elsewhere, or pass --overwrite")
    return path


def _mask_files(folder: Path, inputs: Sequence[Given], overwrite: bool) -> dict[Given, OutputFile]:
    sources: dict[Path, Given] = {}
    for source in inputs:
        path = folder / (source.below or Path(source.image.name)).with_suffix(".png")
        if (other := sources.setdefault(path, source)) is not source:
            raise DataError(f"{path}: it would be the mask of {other.file} and of {source.file}")
    read = {os.path.realpath(source.image) for source in inputs}
    return {
        source: OutputFile(path, "predict", overwrite=overwrite, inputs=read)
        for path, source in sources.items()
    }
