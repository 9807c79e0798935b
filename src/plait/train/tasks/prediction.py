"""What a model says of one image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from plait.core import showing
from plait.core.arrays import Array
from plait.core.notices import printable
from plait.core.tables import amount
from plait.data import sheets
from plait.data.pixels import masks

_SHOWN_SIDE = 384


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The fields that the task lacks are None. `file` is None unless the image came from one.

    A classifier gives a `label`, and a multi-label model `tags`. Both have the `probabilities` by
    name. Regression gives `values` by name. A segmenter adds a `mask` of class indices, at the
    image's own size. A model with targets of your own gives its `outputs`.
    """

    file: str | None = None
    label: str | None = None
    tags: Sequence[str] | None = None
    probabilities: Mapping[str, float] | None = None
    values: Mapping[str, float] | None = None
    mask: Array | None = None
    outputs: Any = None

    def as_dict(self) -> dict[str, Any]:
        """What `plait predict --json` prints."""
        found = {name: x for name, x in vars(self).items() if x is not None and name != "mask"}
        if self.outputs is not None:
            parts = self.outputs if isinstance(self.outputs, tuple) else None
            found["outputs"] = [own.tolist() for own in parts] if parts else self.outputs.tolist()
        return found

    def cells(self) -> list[str]:
        """What `plait predict` prints after the file."""
        chances = self.probabilities or {}
        if self.label is not None:
            return [self.label, f"{chances[self.label]:.1%}"]
        if self.tags is not None:
            return [", ".join(f"{tag} {chances[tag]:.1%}" for tag in self.tags) or "(no tag)"]
        if self.values is not None:
            return [f"{name} {amount(value)}" for name, value in self.values.items()]
        return [
            " ".join(np.array2string(np.asarray(x), threshold=12).split())
            for x in _parts(self.outputs)
        ]

    def __repr__(self) -> str:
        return "  ".join(map(printable, [self.file] * (self.file is not None) + self.cells()))

    def _repr_html_(self) -> str:
        if self.mask is None:
            return showing.html(repr(self))
        step = max(self.mask.shape) // _SHOWN_SIDE + 1
        picture = sheets.as_picture(sheets.coloured(self.mask[::step, ::step]))
        return showing.html(repr(self), sheets.as_png(picture))

    def mask_image(self) -> Image.Image | None:
        """The mask in the values or colours that the training masks had."""
        if self.mask is None:
            return None
        codes = (masks.code_of(name) for name in self.probabilities or ())
        table = np.array([n if code is None else code for n, code in enumerate(codes)])
        if table.max() >= masks.COLOUR:
            table = masks.colours(table).astype(np.uint8)
        else:
            table = table.astype(np.uint8 if table.min() >= 0 and table.max() < 256 else np.uint16)
        return Image.fromarray(table[self.mask])


def _parts(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
