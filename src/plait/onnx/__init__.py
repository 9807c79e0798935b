"""Models to and from ONNX files. Both directions need the extra `onnx`."""

from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from typing import Any

from numpy.typing import DTypeLike

from plait.core.errors import InvalidArgument
from plait.core.extras import require
from plait.core.files import as_path, write_result
from plait.data import Preprocessing
from plait.nn import Module

__all__ = ["load", "save"]


def load(path: str | PathLike[str], *, tied: bool | Collection[str] | None = None) -> Module:
    """The model as a module: `model(*arrays)` runs inference, and a `plait.Network` trains it.

    An initializer that several layers use may be one tied weight, or separate weights that the
    exporter stored once because they were equal. To train such initializers, `tied` must say which:
    True ties them all, False gives each layer a copy, and a list ties only the named ones.
    """
    is_names = isinstance(tied, Collection) and not isinstance(tied, str | Mapping)
    if not isinstance(tied, bool | None) and not (
        is_names and all(isinstance(n, str) for n in tied)
    ):
        raise InvalidArgument(
            f"onnx.load: tied is {tied!r}; it must be True, False or a list of initializers' names"
        )
    require("onnx", "onnx")
    from plait.onnx.reading.model import read

    return read(as_path("onnx.load", path), tied)


def save(
    model: Module,
    path: str | PathLike[str],
    shape: Sequence[Any],
    *,
    dtype: DTypeLike | Sequence[DTypeLike] = "float32",
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
) -> None:
    """Writes a float32 model's inference, for any batch size.

    `shape` is the shape of one sample, or a tuple of shapes for several inputs. `dtype` is the
    type of all inputs, or of each. With `preprocessing`, the file takes plain pixels and
    standardises them itself.
    """
    require("onnx", "onnx")
    from plait.onnx.writing.model import serialized

    target = as_path("onnx.save", path)
    write_result(target, serialized(model, shape, classes, preprocessing, {}, dtype))
