"""`plait export`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.cli.evaluate import RunArgument, ThresholdOption
from plait.cli.int8 import DataOption, in_int8
from plait.cli.reading import OverwriteOption, shares_from
from plait.cli.summary import sample_shape
from plait.core import outputs
from plait.core.errors import InvalidArgument
from plait.core.extras import require
from plait.core.notices import printable
from plait.core.outputs import OutputFile
from plait.train.storage.checkpoint import load_checkpoint, task_of
from plait.train.use.predictor import GivingLogits, with_thresholds


def export(
    run: RunArgument,
    file: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    int8: Annotated[bool, typer.Option("--int8", help="Quantise it, in the QDQ form.")] = False,
    data: DataOption = None,
    threshold: ThresholdOption = None,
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
    given = shares_from("export", "--threshold", threshold)
    task = with_thresholds("export", given, task_of(checkpoint))
    model = checkpoint.model()
    channels, *size = sample_shape(model)
    shape = channels, *(checkpoint.preprocessing.size or size)
    if int8:
        model, report = in_int8("export", run, checkpoint, data)
        print(report)
    if task.logits_for and not checkpoint.description:
        model = GivingLogits(model, task.logits_for)
    notes: dict[str, Any] = {"task": task.reads_as}
    notes |= {} if checkpoint.shift is None else {"shift": checkpoint.shift.tolist()}
    if task.thresholds is not None:
        pairs = zip(task.classes, task.thresholds.tolist(), strict=False)
        notes["thresholds"] = {name: x for name, x in pairs if not math.isnan(x)}
    how = None if checkpoint.takes_ready_inputs else checkpoint.preprocessing
    output.write(serialized(model, shape, checkpoint.classes, how, notes), outputs.onnx)
    pixels = "inputs as your pipeline made them"
    if how:
        pixels = (
            f"pixels from 0 to {how.white:g}"
            if how.white
            else "pixels as the training data had them"
        )
    gives = "logits" if task.logits_for else "values in the data's units"
    print(
        f"wrote {printable(file)}: it takes float32 Nx{'x'.join(map(str, shape))} {pixels}"
        + ", tile by tile" * checkpoint.preprocessing.tiled
        + f", and gives {gives}"
    )
