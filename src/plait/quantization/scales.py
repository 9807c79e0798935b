"""Choosing the scales of activations and weights."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.dtypes import FLOAT32, FLOAT64, INT8, UINT8, DType, limits

# A bin holds the floats that share their upper 16 bits, so no range must be known beforehand.
_BINS, _FINITE_BINS = 1 << 16, 0x7F80
_CLIPS = np.linspace(1, 0.1, 91)
# Products of two scales, and their inverses, must stay normal numbers.
_LEAST_SCALE = 2.0**-60


class Range(NamedTuple):
    scale: Array
    dtype: DType


class Observed:
    """What the samples have shown of one tensor, whose channels lie along `axis`."""

    def __init__(self, axis: int) -> None:
        self._axis, self._counts = axis, np.zeros(_BINS, np.int64)
        self._means: list[Array] = []

    def add(self, x: Array) -> None:
        self._counts += np.bincount(x.ravel("K").view(np.uint32) >> 16, minlength=_BINS)
        others = tuple(n for n in range(x.ndim) if n != self._axis % x.ndim)
        self._means.append(x.mean(others, FLOAT64) if self.is_finite else np.zeros(0))

    @property
    def is_finite(self) -> bool:
        return not self._counts.reshape(2, -1)[:, _FINITE_BINS:].any()

    @property
    def means(self) -> Array:
        return np.asarray(np.mean(self._means, 0))

    def range(self) -> Range:
        """Unsigned if nothing was negative. Large values are clipped where that errs least."""
        by_sign = self._counts.reshape(2, -1)
        dtype, counts = INT8 if by_sign[1, 1:].any() else UINT8, by_sign.sum(0)
        bins = np.flatnonzero(counts)
        sizes = ((bins << 16) | 0x8000).astype(np.uint32).view(FLOAT32).astype(FLOAT64)
        clips = sizes[-1] * _CLIPS[:, None]
        steps = clips / limits(dtype)[1]
        errors = np.where(sizes > clips, (sizes - clips) ** 2, np.minimum(sizes**2, steps**2 / 12))
        best = steps[np.argmin(errors @ counts[bins]), 0]
        return Range(np.array(max(best, _LEAST_SCALE), FLOAT32), dtype)


class RoundedWeights(NamedTuple):
    """A layer's weights with its batch norm folded in. The first axis has the output channels."""

    exact: Array
    exact_bias: Array
    integers: Array
    scale: Array
    bias: Array  # It also makes up for the mean effect of rounding the weights.


def rounded_weights(
    constants: Mapping[str, Array], eps: float, input_means: Array
) -> RoundedWeights:
    given = {name: array.astype(FLOAT64) for name, array in constants.items()}
    shape = given["weight"].shape
    rows, bias = given["weight"].reshape(shape[0], -1), given.get("bias", np.zeros(shape[0]))
    if "gain" in given:
        factor = given["gain"] / np.sqrt(given["variance"] + eps)
        rows, bias = rows * factor[:, None], (bias - given["mean"]) * factor + given["shift"]
    scale = np.maximum(np.abs(rows).max(1) / limits(INT8)[1], _LEAST_SCALE).astype(FLOAT32)
    integers = np.rint(rows / scale[:, None])
    means = input_means.reshape(-1, shape[1])  # By group.
    lost = (rows - integers * scale[:, None]).reshape(
        len(means), -1, shape[1], math.prod(shape[2:])
    )
    corrected = bias + np.einsum("goit,gi->go", lost, means).ravel()
    exact = rows.reshape(shape).astype(FLOAT32), bias.astype(FLOAT32)
    return RoundedWeights(
        *exact, integers.reshape(shape).astype(INT8), scale, corrected.astype(FLOAT32)
    )
