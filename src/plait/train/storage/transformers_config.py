"""The preprocessing of a model of transformers, from its publisher's image processor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data import Preprocessing

PROCESSOR = "preprocessor_config.json"
_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
# From this side on, ConvNeXt's processor stretches the whole image, whatever its `crop_pct`.
_WHOLE_FROM = 384
_DIGITS = 6  # Those that survive the processor's float32.


def preprocessing_of(
    source: object, settings: Mapping[str, Any], colours: Array
) -> tuple[Preprocessing, bool]:
    """Also whether the model takes blue, green and red. `colours` is from `image_processor`.

    Processors scale pixels by many options, so the scale is read off their results.
    """
    if colours.ndim != 4 or colours.shape[1] != 3 or np.ptp(colours, (2, 3)).max() > 1e-4:
        raise DataError(
            f"{source}: Plait cannot follow its {PROCESSOR}, which does more than resize"
        )
    levels = colours[:, :, 0, 0].astype(np.float64)
    is_flipped = bool(levels[1, 0] == levels[0, 0])
    black, *lit = levels[:, ::-1] if is_flipped else levels
    std = 1 / (np.diagonal(lit) - black)
    if (resample := int(settings.get("resample", 2))) not in _INTERPOLATIONS:
        raise DataError(f"{source}: Plait cannot follow its {PROCESSOR}: resample is {resample}")
    preprocessing = Preprocessing(
        tuple(np.round(-black * std, _DIGITS) + 0.0),
        tuple(np.round(std, _DIGITS)),
        size=colours.shape[2:],
        crop=_crop(settings, min(colours.shape[2:])),
        interpolation=_INTERPOLATIONS[resample],
        white=1,
        may_change="crop",
    )
    return preprocessing, is_flipped


def _crop(settings: Mapping[str, Any], side: int) -> float | None:
    if settings.get("crop_pct"):
        return None if side >= _WHOLE_FROM else float(settings["crop_pct"])
    size = settings.get("size") or {}
    resized = size.get("shortest_edge") or size.get("height") or side
    is_cropped = settings.get("do_center_crop") and (side < resized or size.get("shortest_edge"))
    return min(side / resized, 1.0) if is_cropped else None


def classes_of(config: Mapping[str, Any]) -> tuple[str, ...] | None:
    names = config.get("id2label")
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        return None
    return tuple(str(names[str(n)]) for n in range(len(names))) or None
