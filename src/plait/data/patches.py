"""Whether a set with masks is trained on in patches, rather than shrunk."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from plait.core.errors import InvalidArgument
from plait.data import lazy
from plait.data.framing import Wishes
from plait.data.pixels.frame import Frame
from plait.data.preprocessing import Preprocessing
from plait.data.readers.words import TRAIN
from plait.data.samples import Pools

_USUAL_SIDE = 128
# Shrinking spoils a class if a perfect model of the shrunken masks would score less than this.
_LEAST_IOU, _SAMPLED_MASKS = 0.8, 16


def chosen(path: Path, pools: Pools, wishes: Wishes) -> Preprocessing:
    how, patch, has_masks = pools.preprocessing, wishes.patch, pools.by_split[TRAIN].part.has_masks
    if isinstance(patch, str):
        is_open = has_masks and not (wishes.size or how.tiled or how.crop)
        patch = (_USUAL_SIDE, _USUAL_SIDE) if is_open and _is_spoiled(pools) else None
    if patch is None:
        return how
    if not has_masks:
        raise InvalidArgument(f"{path}: patches need masks, and it has none")
    return replace(how, size=patch, crop=None, tiled=True)


def _is_spoiled(pools: Pools) -> bool:
    """Whether the classes, other than the commonest, lose too much on average."""
    labels, count = pools.by_split[TRAIN].targets.labels, len(pools.classes)
    both, wanted, found = np.zeros((3, count))
    for n in lazy.spread(len(labels), _SAMPLED_MASKS):
        whole = lazy.whole(labels, n)
        again = Frame(whole.shape[:2]).fitted_exactly(labels[n])
        for total, own in (both, whole[whole == again]), (wanted, whole), (found, again):
            total += np.bincount(own.ravel(), minlength=count)[:count]
    others = (wanted > 0) & (np.arange(count) != wanted.argmax())
    return bool(
        others.any() and np.mean(both[others] / (wanted + found - both)[others]) < _LEAST_IOU
    )
