"""`plait predict`."""

import io
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from PIL import Image

from plait import ops
from plait.backends.cpu import settings
from plait.cli.evaluate import RunArgument
from plait.cli.reading import OverwriteOption
from plait.cli.train import DeviceOption
from plait.core import outputs
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument, NonFiniteError
from plait.core.notices import notify, printable
from plait.core.outputs import OutputFile
from plait.data import Preprocessing
from plait.data.pixels import masks as mask_codes
from plait.data.readers.inventory import Inventory
from plait.data.workers import ahead
from plait.models.registry import classifiers
from plait.train.checkpoint import load_checkpoint
from plait.train.decision import mask_of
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
    overwrite: OverwriteOption = False,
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
    masks, shift = out and _mask_files(out, inputs, overwrite), checkpoint.shift
    for batch in _batches(inputs, prepare, skipped):
        logits = net.predict(prepare(np.stack([each.pixels for each in batch])))
        every = ops.softmax(logits if shift is None else ops.subtract(logits, shift))
        for (source, _, size), own, chances in zip(batch, logits, every, strict=True):
            if not np.isfinite(chances).all():
                raise NonFiniteError(f"{source.path}: the model gives NaN or inf for it")
            shares = chances.reshape(len(classes), -1).mean(1).tolist()
            best = int(np.argmax(own if own.ndim == 1 else shares))
            record: dict[str, Any] = {"file": str(source.path), "label": classes[best]}
            record |= {"probabilities": dict(zip(classes, shares, strict=True))} if as_json else {}
            if masks:
                masks[source].write(_as_png(mask_of(chances, size), classes), outputs.png)
                record["mask"] = str(masks[source].path)
            cells = *map(printable, (source.path, classes[best])), f"{shares[best]:.1%}"
            print(json.dumps(record) if as_json else "\t".join(cells))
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


def _as_png(labels: Array, classes: Sequence[str]) -> bytes:
    """With the values or colours that the training masks had."""
    codes = [n if (code := mask_codes.code_of(x)) is None else code for n, x in enumerate(classes)]
    table, content = np.array(codes), io.BytesIO()
    if table.max() >= mask_codes.COLOUR:
        table = mask_codes.colours(table).astype(np.uint8)
    else:
        table = table.astype(np.uint8 if table.min() >= 0 and table.max() < 256 else np.uint16)
    Image.fromarray(table[labels]).save(content, "PNG")
    return content.getvalue()
