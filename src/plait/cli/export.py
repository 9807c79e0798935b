"""`plait export`."""

from pathlib import Path
from typing import Annotated

import typer

from plait import onnx
from plait.cli.evaluate import RunArgument
from plait.core.errors import InvalidArgument
from plait.train.checkpoint import load_checkpoint


def export(
    run: RunArgument, file: Annotated[Path, typer.Argument(help="The .onnx file to write.")]
) -> None:
    """Write a run's best checkpoint as ONNX, with its class names and preprocessing."""
    if file.suffix.lower() != ".onnx":
        raise InvalidArgument(f"export: the file is {file}; its name must end in .onnx")
    checkpoint = load_checkpoint(run)
    model, about = checkpoint.model(), checkpoint.description
    assert about is not None
    shape = about.channels, *(checkpoint.preprocessing.size or about.size)
    onnx.save(
        model, file, shape, classes=checkpoint.classes, preprocessing=checkpoint.preprocessing
    )
    white = checkpoint.preprocessing.white
    pixels = f"pixels from 0 to {white:g}" if white else "pixels as the training data had them"
    print(
        f"wrote {file}: it takes float32 Nx{'x'.join(map(str, shape))} {pixels}, and gives logits"
    )
