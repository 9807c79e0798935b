"""`plait predict`."""

import io
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from PIL import Image

from plait import ops
from plait.backends.cpu import settings
from plait.cli.evaluate import RunArgument
from plait.cli.train import DeviceOption
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument, NonFiniteError
from plait.core.files import write_result
from plait.core.notices import notify
from plait.data import Preprocessing
from plait.data.pixels import masks as mask_codes
from plait.data.readers.inventory import Inventory
from plait.data.workers import ahead
from plait.models.registry import classifiers
from plait.train.checkpoint import load_checkpoint
from plait.train.network import Network
from plait.train.scoring import scoring_batch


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
    device: DeviceOption = "cpu",
) -> None:
    """Label images with a run's best checkpoint."""
    checkpoint = load_checkpoint(run)
    net, classes = Network(checkpoint.model(), device=device), checkpoint.classes
    assert checkpoint.description is not None
    if out and checkpoint.description.name in classifiers():
        raise InvalidArgument(
            "predict: --out is for masks, and this model gives one label per image"
        )
    prepare = checkpoint.preprocessing
    inputs, skipped = list(_inputs(files)), list[_Input]()
    masks = out and _mask_paths(out, inputs)
    for batch in _batches(inputs, prepare, skipped):
        x = prepare(np.stack([each.pixels for each in batch]))
        for (source, _, size), chances in zip(batch, ops.softmax(net.predict(x)), strict=True):
            if not np.isfinite(chances).all():
                raise NonFiniteError(f"{source.path}: the model gives NaN or inf for it")
            extra = {}
            if masks:
                _write_mask(masks[source], chances, size, classes)
                extra["mask"] = str(masks[source])
            shares = chances.reshape(len(classes), -1).mean(1).tolist()
            label, by_class = classes[np.argmax(shares)], dict(zip(classes, shares, strict=True))
            record = {"file": str(source.path), "label": label, "probabilities": by_class} | extra
            print(json.dumps(record) if as_json else f"{source.path}\t{label}\t{max(shares):.1%}")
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
            return _Decoded(source, *prepare._read(source.path))
        except DataError as error:
            return error

    warnings.filterwarnings("ignore", module="PIL")
    size, batch = scoring_batch((len(prepare.mean), *prepare._frame("predict").size)), []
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


def _mask_paths(folder: Path, inputs: Sequence[_Input]) -> dict[_Input, Path]:
    sources: dict[Path, _Input] = {}
    for source in inputs:
        path = folder / source.name.with_suffix(".png")
        if os.path.lexists(path):
            raise DataError(f"{path}: it exists already; choose another folder for the masks")
        if (other := sources.setdefault(path, source)) is not source:
            raise DataError(f"{path}: it would be the mask of {other.path} and of {source.path}")
    return {source: path for path, source in sources.items()}


def _write_mask(path: Path, chances: Array, size: tuple[int, int], classes: Sequence[str]) -> None:
    """At the image's own size, with the values or colours that the training masks had."""
    codes = [n if (code := mask_codes.code_of(x)) is None else code for n, x in enumerate(classes)]
    best, top = np.zeros(size, np.intp), np.zeros(size, np.float32)
    for n, plane in enumerate(chances):
        image = Image.fromarray(np.ascontiguousarray(plane))
        enlarged = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))
        best[enlarged > top] = n
        np.maximum(top, enlarged, out=top)
    table, content = np.array(codes), io.BytesIO()
    if table.max() >= mask_codes.COLOUR:
        table = mask_codes.colours(table).astype(np.uint8)
    else:
        table = table.astype(np.uint8 if table.min() >= 0 and table.max() < 256 else np.uint16)
    Image.fromarray(table[best]).save(content, "PNG")
    write_result(path, content.getvalue())
