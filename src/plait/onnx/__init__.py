"""Models to and from ONNX files. It needs the extra `onnx`."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from typing import Any

from plait.core.extras import require
from plait.core.files import as_path, write_result
from plait.data import Preprocessing
from plait.nn import Module

__all__ = ["load", "save"]


def load(path: str | PathLike[str]) -> Module:
    """The model as a module: `model(*arrays)` runs inference, and a `plait.Network` trains it."""
    require("onnx", "onnx")
    from plait.onnx.reading.model import read

    return read(as_path("onnx.load", path))


def save(
    model: Module,
    path: str | PathLike[str],
    shape: Sequence[Any],
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
) -> None:
    """Writes a float32 model's inference, for any batch size.

    `shape` is that of one sample, or a tuple of such for several inputs. With `preprocessing`, the
    file takes stored pixels and standardises them itself.
    """
    require("onnx", "onnx")
    from plait.onnx.writing.model import serialized

    write_result(as_path("onnx.save", path), serialized(model, shape, classes, preprocessing, {}))
