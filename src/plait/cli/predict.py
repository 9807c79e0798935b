"""`plait predict`."""

import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from plait.backends.cpu import settings
from plait.cli.choices import PRECISIONS
from plait.cli.evaluate import RunArgument
from plait.cli.int8 import DataOption, in_int8
from plait.cli.reading import OverwriteOption
from plait.cli.train import DeviceOption
from plait.core import options, outputs
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument, NonFiniteError
from plait.core.notices import notify, printable
from plait.core.outputs import OutputFile
from plait.data import Preprocessing
from plait.data.readers.inventory import Inventory
from plait.data.workers import ahead
from plait.train.loop.scoring import scoring_batch
from plait.train.step.network import Network
from plait.train.storage.checkpoint import load_checkpoint, task_of

_PRECISIONS = *PRECISIONS, "int8"


class _Input(NamedTuple):
    """`name` is the path below the folder that was given. `is_named` if the file itself was."""

    path: Path
    name: Path
    is_named: bool


class _Decoded(NamedTuple):
    source: _Input
    pixels: Array
    size: tuple[int, int]


def predict(
    run: RunArgument,
    files: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object per file.")] = False,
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
    checkpoint = load_checkpoint(run)
    net = Network(checkpoint.model(), precision=None if is_int8 else precision, device=device)
    task = task_of(checkpoint)
    if out and not task.gives_maps:
        raise InvalidArgument(
            "predict: --out is for masks, and this model gives one label per image"
        )
    prepare = checkpoint.preprocessing
    inputs, skipped = list(_inputs(files)), list[_Input]()
    masks = out and _mask_files(out, inputs, overwrite)
    if is_int8:
        model, report = in_int8("predict", run, checkpoint, data, device)
        net = Network(model, device=device)
        print(report, file=sys.stderr)
    for batch in _batches(inputs, prepare, skipped):
        made = net.predict(prepare(np.stack([each.pixels for each in batch])))
        for (source, _, size), own, answer in zip(batch, made, task.answers(made), strict=True):
            if not np.isfinite(own).all():
                raise NonFiniteError(f"{source.path}: the model gives NaN or inf for it")
            written = {}
            if masks and answer.png:
                masks[source].write(answer.png(size), outputs.png)
                written["mask"] = str(masks[source].path)
            if as_json:
                print(json.dumps({"file": str(source.path), **answer.record(), **written}))
            else:
                print(*map(printable, (source.path, *answer.cells)), sep="\t")
    if skipped:
        notify(f"skipped {len(skipped):,} of {len(inputs):,} files")
    if len(skipped) == len(inputs) or any(source.is_named for source in skipped):
        raise typer.Exit(1)


def _inputs(given: Sequence[Path]) -> Iterator[_Input]:
    for path in given:
        if not os.path.isdir(path):
            yield _Input(path, Path(path.name), True)
        elif found := [file.path for file in Inventory(path).images]:
            yield from (_Input(file, file.relative_to(path), False) for file in found)
        else:
            raise DataError(f"{path}: there are no images in this folder")


def _batches(
    inputs: Sequence[_Input], prepare: Preprocessing, skipped: list[_Input]
) -> Iterator[list[_Decoded]]:
    def attempt(source: _Input) -> _Decoded | DataError:
        try:
            return _Decoded(source, *prepare.read(source.path))
        except DataError as error:
            return error

    warnings.filterwarnings("ignore", module="PIL")
    size, batch = scoring_batch((len(prepare.mean), *prepare.frame("predict").size)), []
    results = ahead(attempt, inputs, threads=settings.current().threads, depth=size)
    for source, result in zip(inputs, results, strict=True):
        if isinstance(result, DataError):
            notify(f"skipped {result}")
            skipped.append(source)
        else:
            batch.append(result)
        if batch and (len(batch) == size or source is inputs[-1]):
            yield batch
            batch = []


def _mask_files(
    folder: Path, inputs: Sequence[_Input], overwrite: bool
) -> dict[_Input, OutputFile]:
    sources: dict[Path, _Input] = {}
    for source in inputs:
        path = folder / source.name.with_suffix(".png")
        if (other := sources.setdefault(path, source)) is not source:
            raise DataError(f"{path}: it would be the mask of {other.path} and of {source.path}")
    read = {os.path.realpath(source.path) for source in inputs}
    return {
        source: OutputFile(path, "predict", overwrite=overwrite, inputs=read)
        for path, source in sources.items()
    }
