"""Samples that are read when they are asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from plait.core.arrays import Array
from plait.core.dtypes import DType
from plait.core.layout import Shape
from plait.data.originals import Original


@dataclass(frozen=True, eq=False, repr=False)
class LazyArray:
    """Indexing it along its first axis reads those samples, and gives an array.

    `hashes` has a row for each sample that `read` knows: an image's two hashes, or a mask's
    checksum. So has `sizes`, with their own sizes. `unframed` gives one sample at its own size,
    with any channels last; or None if `read` keeps that size anyway. `originals` gives a function
    that reads parts of such samples quickly. They are shrunk if their shorter side is beyond a
    limit.
    """

    read: Callable[[Array], Array]
    rows: Array
    sample_shape: Shape
    dtype: DType
    hashes: Array | None = None
    unframed: Callable[[int], Array | None] | None = None
    sizes: Array | None = None
    originals: Callable[[int | None], Callable[[int], Original]] | None = None

    @property
    def shape(self) -> Shape:
        return len(self), *self.sample_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Array:
        first, *rest = index if isinstance(index, tuple) else (index,)
        rows = self.rows[first]
        samples = self.read(np.atleast_1d(rows))
        found: Array = samples[(slice(None) if rows.ndim else 0, *rest)]
        return found

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"LazyArray({self.dtype}, {self.shape})"


Samples: TypeAlias = "Array | LazyArray"


def taken(samples: Samples, indices: Any) -> Samples:
    """Some of the samples. A lazy array stays lazy."""
    if isinstance(samples, LazyArray):
        return replace(samples, rows=samples.rows[indices])
    some: Array = samples[indices]
    return some


def transformed(samples: Samples, function: Callable[[Array], Array]) -> LazyArray:
    """The samples as `function` makes them, one batch at a time."""
    example = function(samples[:1])
    rows = np.arange(len(samples))
    return LazyArray(lambda some: function(samples[some]), rows, example.shape[1:], example.dtype)


def sizes_of(images: Samples) -> Array:
    """Each image's own height and width."""
    if isinstance(images, LazyArray) and images.sizes is not None:
        known: Array = images.sizes[images.rows]
        return known
    return np.tile(images.shape[2:], (len(images), 1))


def whole(samples: Samples, n: int) -> Array:
    """One image or mask at its own size, with any channels last."""
    found = None
    if isinstance(samples, LazyArray) and samples.unframed:
        found = samples.unframed(int(samples.rows[n]))
    return Original.of(samples[n]).whole() if found is None else found


def originals_of(samples: Samples, side: int | None) -> Callable[[int], Original]:
    """For files, the first call with a `side` decodes them all, and keeps them on disk."""
    if isinstance(samples, LazyArray) and samples.originals:
        read, rows = samples.originals(side), samples.rows
        return lambda n: read(int(rows[n]))

    def original(n: int) -> Original:
        values = whole(samples, n)
        return Original((values.shape[0], values.shape[1]), lambda top, bottom: values[top:bottom])

    return original


def spread(count: int, most: int) -> Array:
    """At most `most` indices, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)
