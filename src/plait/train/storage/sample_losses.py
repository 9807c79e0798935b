"""The loss that each training image has had, by which bad labels are found.

A network learns a wrong label by heart in the end, but later than the right ones.
"""

from collections.abc import Mapping

import numpy as np

from plait import dist
from plait.core.arrays import Array
from plait.data import Split, identity
from plait.ops.ranks.transfer import Group

_KEYS, _SUMS = "sample keys", "sample losses"


def keys_of(split: Split) -> Array:
    """A hash of each image with its label, so that a corrected label is not blamed for the old."""
    marks = identity.marks_of(np.asarray(split.labels))
    keys: Array = split.hashes[:, 0] ^ (marks << np.uint64(16))
    return keys


class SampleLosses:
    """`_sums` has each image's summed loss, and how often it was used."""

    def __init__(self, split: Split, saved: Mapping[str, Array]) -> None:
        self._keys, self._waiting = keys_of(split), np.zeros((2, len(split)), np.float32)
        is_same = _SUMS in saved and saved[_SUMS].shape == self._waiting.shape
        self._sums = saved[_SUMS] if is_same else self._waiting.copy()

    def add(self, samples: Array, losses: Array) -> None:
        self._waiting[0, samples], self._waiting[1, samples] = losses[: len(samples)], 1

    def means(self) -> Array:
        """As of the last checkpoint. NaN for an image that has not been used."""
        with np.errstate(invalid="ignore"):
            found: Array = self._sums[0] / self._sums[1]
        return found

    def arrays(self, ranks: Group) -> dict[str, Array]:
        """All ranks call it, at least once an epoch. Each image has been on only one of them."""
        new = dist.all_reduce(self._waiting, group=ranks) if ranks.size > 1 else self._waiting
        self._sums, self._waiting = self._sums + np.nan_to_num(new), np.zeros_like(new)
        return {_KEYS: self._keys, _SUMS: self._sums} if self._sums[1].any() else {}


def mean_losses(training: Mapping[str, Array], split: Split) -> Array | None:
    """NaN for an image that the run has not had with this label. None if it has kept no losses."""
    if _KEYS not in training or _SUMS not in training:
        return None
    sums, counts = training[_SUMS][:, training[_SUMS][1] > 0]
    known = dict(
        zip(training[_KEYS][training[_SUMS][1] > 0].tolist(), (sums / counts).tolist(), strict=True)
    )
    return np.array([known.get(key, np.nan) for key in keys_of(split).tolist()])
