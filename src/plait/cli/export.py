"""`plait export`."""

from pathlib import Path
from typing import Annotated

import typer

from plait.cli.evaluate import RunArgument
from plait.cli.int8 import DataOption, in_int8
from plait.cli.reading import OverwriteOption
from plait.cli.summary import sample_shape
from plait.core import outputs
from plait.core.errors import InvalidArgument
from plait.core.extras import require
from plait.core.notices import printable
from plait.core.outputs import OutputFile
from plait.train.storage.checkpoint import load_checkpoint


def export(
    run: RunArgument,
    file: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    int8: Annotated[bool, typer.Option("--int8", help="Quantise it, in the QDQ form.")] = False,
    data: DataOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a run's best checkpoint as ONNX, with its class names and preprocessing."""
    if file.suffix.lower() != ".onnx":
        raise InvalidArgument(f"export: the file is {file}; its name must end in .onnx")
    if data and not int8:
        raise InvalidArgument("export: --data is only for --int8")
    require("onnx", "onnx")
    from plait.onnx.writing.model import serialized

    output = OutputFile(file, "export", overwrite=overwrite)
    checkpoint = load_checkpoint(run)
    model = checkpoint.model()
    channels, *size = sample_shape(model)
    shape = channels, *(checkpoint.preprocessing.size or size)
    if int8:
        model, report = in_int8("export", run, checkpoint, data)
        print(report)
    notes = {} if checkpoint.shift is None else {"shift": checkpoint.shift.tolist()}
    content = serialized(model, shape, checkpoint.classes, checkpoint.preprocessing, notes)
    output.write(content, outputs.onnx)
    white = checkpoint.preprocessing.white
    pixels = f"pixels from 0 to {white:g}" if white else "pixels as the training data had them"
    print(
        f"wrote {printable(file)}: it takes float32 Nx{'x'.join(map(str, shape))} {pixels}, "
        "and gives logits"
    )
