"""The images that a caller gives a trained model: files, folders, Pillow's images and arrays."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from plait.core.arrays import Array
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import as_path
from plait.data import Preprocessing
from plait.data.lazy import LazyArray
from plait.data.pixels import pictures
from plait.data.readers.inventory import Inventory
from plait.runtime.inputs import to_array


class Given(NamedTuple):
    """A path, an open file, a Pillow image, or an array of (C, ...).

    For a file that was found in a folder, `below` is its path from there.
    """

    image: Any
    below: Path | None = None

    @property
    def file(self) -> str | None:
        return str(self.image) if isinstance(self.image, Path) else None

    def read(self, how: Preprocessing) -> tuple[Array, tuple[int, ...]]:
        """The stored image of (C, ...), and its own size."""
        image = self.image
        if not isinstance(image, np.ndarray):
            return how.read(
                image if isinstance(image, Path) else pictures.in_memory(image, "predict")
            )
        if image.dtype.kind == "f" and not np.isfinite(image).all():
            raise InvalidArgument("predict: an image has a NaN or infinite pixel")
        stored = to_array(how.stored(image[None]), "predict")[0]
        return stored if how.tiled else stored.astype(np.float32), image.shape[1:]


def images_in(who: str, given: Any, shape: tuple[int, ...]) -> Iterator[Given]:
    """`shape` is that of one of the model's inputs, which tells one array from a batch."""
    if isinstance(given, str | os.PathLike):
        yield from _files(as_path(who, given))
    elif isinstance(given, Image.Image) or (
        hasattr(given, "read") and not isinstance(given, LazyArray)
    ):
        yield Given(given)
    elif isinstance(given, LazyArray):
        yield from (Given(given[n]) for n in range(len(given)))
    elif (
        hasattr(given, "shape") and getattr(getattr(given, "dtype", None), "kind", "f") not in "OU"
    ):
        yield from map(Given, _as_batch(who, to_array(given, who), shape))
    elif isinstance(given, Iterable) and not isinstance(given, bytes | dict):
        for own in given:
            if isinstance(own, list | tuple):
                raise InvalidArgument(
                    f"{who}: an image is a {type(own).__name__}; expected an array"
                )
            yield from images_in(who, own, shape)
    else:
        raise InvalidArgument(
            f"{who}: got {type(given).__name__}; expected paths, images or arrays"
        )


def _files(path: Path) -> Iterator[Given]:
    if not os.path.isdir(path):
        yield Given(path)
    elif found := [file.path for file in Inventory(path).images]:
        yield from (Given(file, file.relative_to(path)) for file in found)
    else:
        raise DataError(f"{path}: there are no images in this folder")


def _as_batch(who: str, array: Array, shape: tuple[int, ...]) -> Iterable[Any]:
    if len(shape) != 3:
        return array[None] if array.ndim == len(shape) else array
    channels = {shape[0], *((1, 3) if shape[0] in (1, 3) else ())}
    if array.ndim == 2:
        return array[None, None]
    if array.ndim in (3, 4):
        batch = array if array.ndim == 4 else array[None]
        if batch.shape[1] == shape[0]:
            return batch
        if batch.shape[3] in channels:
            return np.moveaxis(batch, 3, 1)
        if batch.shape[3] == 4 and array.dtype == np.uint8:
            return list(map(Image.fromarray, batch))
        # Three grey images would look like one in colour.
        if array.ndim == 3 and shape[0] == 1 and len(array) != 3:
            return array[:, None]
        if batch.shape[1] in channels and (array.ndim == 4 or shape[0] == 3):
            return batch
    raise InvalidArgument(
        f"{who}: an array is {array.shape}; an image must be (H, W), (H, W, {shape[0]}) or "
        f"({shape[0]}, H, W), and a batch has one more axis in front"
    )
