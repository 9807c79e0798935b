"""An ONNX file as the start of a run."""

import json
from pathlib import Path

from plait import onnx
from plait.core.dtypes import FLOAT32
from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data import Preprocessing
from plait.graph.nodes import Type
from plait.graph.trace import tracing
from plait.nn import Module
from plait.onnx.ties import Undecided
from plait.stored.heads import with_new_heads
from plait.stored.recording import recorded


class OnnxStart:
    """`channels` and `size` are None where the file leaves them open.

    A file of Plait's standardises its input itself, and has its `preprocessing` and `classes`.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._model = path, onnx.load(path)
        parameters = self._model.parameters().values()
        if shared := {p.initializer: None for p in parameters if isinstance(p, Undecided)}:
            raise DataError(
                f"{path}: several layers share {listed(map(repr, shared))}, on purpose or by "
                "chance; say which with plait.onnx.load(path, tied=), and train in Python"
            )
        shapes, notes = self._model.declared()  # type: ignore[attr-defined]
        if [len(shape) for shape in shapes] != [4]:
            raise DataError(f"{path}: it must take one batch of images, (N, C, H, W)")
        _, self.channels, height, width = shapes[0]
        self.size = (height, width) if height and width else None
        try:
            self.classes = tuple(json.loads(notes.get("classes", "[]")))
            self.preprocessing = None
            if own := json.loads(notes.get("preprocessing", "null")):
                mean, std = (0,) * self.channels, (1,) * self.channels
                self.preprocessing = Preprocessing(mean, std, **own, may_change="crop")
        except (TypeError, ValueError, RecursionError) as error:
            raise DataError(f"{path}: its metadata is damaged ({error})") from error

    def model(self, classes: tuple[str, ...], shape: tuple[int, ...]) -> Module:
        """The last layer is new, if the file has other names or another number of classes."""
        given = Type((2, *shape), FLOAT32)
        with tracing() as trace:
            count = getattr(self._model(trace.input(given)), "shape", ())[1:2]
        if self.classes in ((), classes) and count in ((), (len(classes),)):
            return self._model
        made = with_new_heads(
            recorded(self._model, [given]), self._model.state_dict(), len(classes)
        )
        if made is None:
            raise DataError(
                f"{self._path}: it does not end in a layer that could get the data's "
                f"{len(classes)} classes"
            )
        return made
