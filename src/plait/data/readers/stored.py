"""Making images and labels of the arrays that a file stores."""

from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.data import lazy
from plait.data.options import MAX_LABEL, MULTILABEL, REGRESSION, refusal
from plait.data.readers.values import other_task

_SAMPLED_ROWS = 64
# In the right order, pictures are at most this share as rough as in the other.
_CLEARLY = 0.8


def as_images(who: Any, images: Array) -> Array:
    """As (N, C, H, W)."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4:
        _, first, middle, last = images.shape
        if last <= 4 or (first > 4 and last < first == middle):
            return images.transpose(0, 3, 1, 2)
        if first <= 4 or first < middle == last:
            return images
    raise DataError(
        f"{who}: its shape is {images.shape}; images must be (N, H, W), (N, H, W, C) or "
        "(N, C, H, W), and square if they have over 4 channels"
    )


def unflattened(who: Any, rows: Array, order: str | None) -> Array:
    """Rows of pixels as square images, grey or in colour."""
    count, length = rows.shape
    if (side := round(length**0.5)) > 1 and side * side == length:
        return rows.reshape(count, 1, side, side)
    if (side := round((length / 3) ** 0.5)) < 2 or 3 * side * side != length:
        raise DataError(
            f"{who}: a row has {length} pixel values, which make no square image, grey or colour"
        )
    planes = rows.reshape(count, 3, side, side)
    interleaved = rows.reshape(count, side, side, 3).transpose(0, 3, 1, 2)
    if order in ("planes", "interleaved"):
        return planes if order == "planes" else interleaved
    as_planes, as_interleaved = _roughness(planes), _roughness(interleaved)
    if as_interleaved <= _CLEARLY * as_planes:
        return interleaved
    if as_planes <= _CLEARLY * as_interleaved:
        return planes
    raise refusal(
        who,
        "the order of the colours in a row is unclear",
        ("for red, green and blue of each pixel in turn", {"pixel_order": "interleaved"}),
        ("for all red, then all green, then all blue", {"pixel_order": "planes"}),
    )


def _roughness(images: Array) -> float:
    """Neighbours in a picture are alike, across and down. In the wrong order, they are not."""
    some = np.nan_to_num(images[lazy.spread(len(images), _SAMPLED_ROWS)].astype(np.float32))
    with np.errstate(all="ignore"):
        return max(float(np.abs(np.diff(some, axis=axis)).mean()) for axis in (2, 3))


def as_labels(who: Any, labels: Array, images: Array) -> Array:
    """Class indices, one for each image or for each of its pixels."""
    count, maps = len(images), (len(images), *images.shape[2:])
    if labels.shape in ((count,), (count, 1)):
        labels = labels.reshape(count)
    elif labels.shape in (maps, (*maps, 1), (count, 1, *maps[1:])):
        labels = labels.reshape(maps)
    elif labels.ndim == 2 and len(labels) == count:
        task = MULTILABEL if np.isin(labels, (0, 1)).all() else REGRESSION
        raise other_task(who, task, f"each image has {labels.shape[1]} values", is_sure=True)
    else:
        raise DataError(
            f"{who}: its shape is {labels.shape}; there must be one label for each of the "
            f"{count} images"
        )
    least = 0 if labels.ndim == 1 else -MAX_LABEL  # In a mask, -1 may be the value to ignore.
    is_in_range = (labels >= np.int64(least)) & (labels <= np.int64(MAX_LABEL))
    valid = is_in_range & (labels == labels.round())
    if not valid.all():
        place = np.unravel_index(valid.argmin(), labels.shape)
        what = f"sample {place[0]} has label {labels[place]}"
        if np.isfinite(labels).all() and (labels != labels.round()).any():
            raise other_task(who, REGRESSION, what, is_sure=labels.ndim == 1)
        raise DataError(f"{who}: {what}; labels must be whole numbers from 0 to {MAX_LABEL}")
    return labels.astype(np.int64)


def as_rows(who: Any, labels: Array, task: str) -> Array:
    """Tags as booleans, or measurements as floats, with a row for each image."""
    rows = labels.reshape(len(labels), -1)
    is_fit = np.isin(rows, (0, 1)) if task == MULTILABEL else np.isfinite(rows)
    if not is_fit.all():
        place = np.unravel_index(is_fit.argmin(), rows.shape)
        rule = "tags must be 0 or 1" if task == MULTILABEL else "values must be finite"
        raise DataError(f"{who}: sample {place[0]} has the label {rows[place]}; {rule}")
    return rows.astype(bool if task == MULTILABEL else np.float64)
