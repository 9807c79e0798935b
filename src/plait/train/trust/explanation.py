"""Drawing which parts of an image an answer rests on.

Parts are hidden in turn, and each is marked by how much the answer weakens. Unlike a method that
reads gradients, this needs to know nothing of the model's layers.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from plait import ops
from plait.core import showing
from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.notices import printable
from plait.data import sheets
from plait.data.changes import Changes
from plait.data.feeding.splits import scoring_batch
from plait.train.tasks.prediction import Prediction
from plait.train.tasks.rows import RowTask, as_rows
from plait.train.trust.subject import opened
from plait.train.use.predictor import Predictor, column_of
from plait.train.use.sources import images_in

# The image is a grid of this many cells a side. A window has a side and a step, in cells. Small
# windows find small things, and large ones those that the model knows by any of several parts.
_CELLS, _WINDOWS = 16, ((2, 1), (6, 2))
_SHOWN_SIDE, _GAP, _MARK = 384, 8, (255, 40, 0)


@dataclass(frozen=True, repr=False)
class Explanation:
    """`heat` runs from 0 to 1 over the model's input, and is `about` one class, tag or value.

    `image` has the input, and beside it the same with the heat in red.
    """

    prediction: Prediction
    about: str
    heat: Array
    image: Image.Image

    def __repr__(self) -> str:
        return f"{self.prediction!r}\n{printable(f'red marks {self.about}')}"

    def _repr_html_(self) -> str:
        return showing.html(repr(self), self.png())

    def png(self) -> bytes:
        return sheets.as_png(self.image)


def explain(run: Any, image: Any, *, label: str | None = None, device: str = "cpu") -> Explanation:
    """Where a run's model looks in an image: a path, a Pillow image or an array.

    `label` is the class, tag or value to explain. By default it is the model's answer, its
    likeliest tag, or its first value. For a segmenter, it shows where that class is predicted.
    """
    model = opened("explain", run)[0].predictor(device)
    task, given = model.task, list(itertools.islice(images_in("explain", image, model.shape), 2))
    if len(given) != 1 or len(model.shape) != 3 or task.reads_as is None:
        raise InvalidArgument(
            "explain: it takes one image, and a model of classes, tags, values or masks"
        )
    column = None if label is None else column_of("explain", label, task)
    if isinstance(answer := next(model.predict(given, with_masks=True)), DataError):
        raise answer
    stored, size = given[0].read(model.preprocessing)
    if isinstance(task, RowTask):
        column = _usual_column(answer) if column is None else column
        heat = _by_hiding(
            model, task, model.preprocessing.prepared(stored[None], Changes()), column
        )
        about = (
            f"what makes the model say {task.name_of(column)}"
            if answer.values is None
            else f"what {task.name_of(column)} depends on"
        )
    else:
        assert answer.mask is not None
        rest = task.measured.get("background")
        rest = _usual_column(answer) if rest is None else rest
        heat = answer.mask != rest if column is None else answer.mask == column
        about = f"all but {task.name_of(rest)}" if column is None else task.name_of(column)
    size = size if model.preprocessing.crop is None else stored.shape[1:]
    step = max(max(stored.shape[1:]) // (4 * _SHOWN_SIDE), 1)
    shown = sheets.visible(stored[None, :, ::step, ::step], model.preprocessing)[0]
    return Explanation(answer, about, heat, _drawn(shown, heat, size))


def _usual_column(answer: Prediction) -> int:
    chances = answer.probabilities or {}
    if answer.label is not None:
        return list(chances).index(answer.label)
    return int(np.argmax(list(chances.values()) or [0]))


def _by_hiding(model: Predictor, task: RowTask, x: Array, column: int) -> Array:
    """A hidden part gets the image's median colour, which is less of a mark than grey would be."""
    sides, fill = x.shape[2:], np.median(x, (2, 3), keepdims=True)
    cells = [np.arange(side) * _CELLS // side for side in sides]
    heat, size = np.zeros(sides), scoring_batch(sides)
    for width, step in _WINDOWS:
        starts = np.arange(step - width, _CELLS, step)[:, None]
        rows, columns = ((own >= starts) & (own < starts + width) for own in cells)
        windows = np.array(list(itertools.product(range(len(starts)), repeat=2)))
        made = [model.outputs(x)]
        for some in np.array_split(windows, range(size, len(windows), size)):
            is_hidden = rows[some[:, 0], None, :, None] & columns[some[:, 1], None, None, :]
            made.append(model.outputs(ops.where(is_hidden, fill, x)))
        support = task.support(as_rows(np.concatenate(made)).astype(np.float64), column)
        drops = (support[0] - support[1:]).reshape(len(starts), -1)
        heat += rows.T @ drops @ columns / (width / step) ** 2
    found: Array = (heat.clip(0) / max(heat.max(), 1e-30)).astype(np.float32)
    return found


def _drawn(pixels: Array, heat: Array, size: tuple[int, ...]) -> Image.Image:
    side = min(max(*size, _SHOWN_SIDE), 2 * _SHOWN_SIDE)
    height, width = (max(round(own * side / max(size)), 1) for own in size)
    plain = (
        sheets.as_picture(pixels).convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    )
    weights = Image.fromarray((heat * np.uint8(190)).astype(np.uint8))
    if heat.dtype != bool:  # The cells' corners mean nothing.
        weights = weights.resize(
            (min(_CELLS, weights.width), min(_CELLS, weights.height)), Image.Resampling.BOX
        )
    marked = plain.convert("L").convert("RGB")
    marked.paste(_MARK, mask=weights.resize(plain.size, Image.Resampling.BICUBIC))
    both = Image.new("RGB", (2 * width + _GAP, height), "white")
    both.paste(plain)
    both.paste(marked, (width + _GAP, 0))
    return both
