"""From stored pixels to a network's input."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import numpy as np

from plait import ops
from plait.core import options
from plait.core.arrays import AnyArray, Array, as_array
from plait.core.dtypes import FLOAT32, UINT8, UINT16
from plait.core.errors import DataError, InvalidArgument
from plait.data.changes import Changes, erased_and_mixed, moved, planes_of
from plait.data.lazy import LazyArray, Samples, spread
from plait.data.pixels import bands
from plait.data.pixels.frame import BYTES, FLOATS, INTEGERS, Frame
from plait.data.pixels.pictures import File
from plait.data.pixels.scale import Scale, white_of_range
from plait.graph import views
from plait.graph.formula import Term
from plait.graph.kinds import added, cast, mapped
from plait.graph.nodes import Value
from plait.graph.trace import record
from plait.runtime.inputs import to_any_array
from plait.runtime.plan_cache import PlanCache

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
MAX_SIDE = 8192
# Floats this many times as large as white are on another scale.
_FAR_BEYOND = 8
# Pixels from 0 to 1 have a smaller deviation than this, and pixels up to 255 a larger one.
_SMALL_DEVIATION = 2
_MEASURED_AT_ONCE, _MEASURED_LAZILY = 1 << 22, 1 << 25


@dataclass(frozen=True)
class Preprocessing:
    """Calling it turns stored images into a network's input: float32 (x - mean) / std, per channel.

    Images of another size are first resized, as files are.

    The other fields say how a file becomes a stored image. It is resized to `size`: whole if `crop`
    is None, and otherwise only the middle share `crop` of the largest box of those proportions.
    `white` is the value of a stored white pixel, or None if the values have no set range. In files,
    white is 255 with 8 bits, `integer_white` with more, and `float_white` with floats. `alpha` is
    the option of `load`. If it is `tiled`, images keep their own size: the model learns from
    patches of `size`, and predicts tile by tile.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    _: KW_ONLY
    size: tuple[int, int] | None = None
    crop: float | None = 1.0
    interpolation: str = "bilinear"
    white: float | None = 255.0
    integer_white: float = 65535.0
    float_white: float = 1.0
    alpha: str | None = None
    tiled: bool = False
    # What fine-tuning may change: "size" if the weights take any size, and otherwise only "crop".
    may_change: str | None = field(default=None, repr=False, compare=False)
    _plans: PlanCache = field(default_factory=PlanCache, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        who = "Preprocessing"
        if not all(
            isinstance(x, tuple | list) or (isinstance(x, np.ndarray) and x.ndim == 1)
            for x in (self.mean, self.std)
        ):
            raise InvalidArgument(f"{who}: mean and std must each have one number per channel")
        checked: dict[str, Any] = {
            "mean": tuple(options.number(who, "a mean", value) for value in self.mean),
            "std": tuple(options.number(who, "a std", value, least=1e-30) for value in self.std),
            "interpolation": options.choice(
                who, "interpolation", self.interpolation, INTERPOLATIONS
            ),
        }
        if len(self.mean) != len(self.std):
            raise InvalidArgument(
                f"{who}: there are {len(self.mean)} means and {len(self.std)} stds"
            )
        if self.size is not None:
            checked["size"] = options.integers(who, "size", self.size, 2)
        if self.crop is not None:
            checked["crop"] = options.number(who, "crop", self.crop, 0.01, 1)
        if self.white is not None:
            checked["white"] = options.number(who, "white", self.white, 1e-30)
        for name in "integer_white", "float_white":
            checked[name] = options.number(who, name, getattr(self, name), 1e-30)
        if self.alpha is not None:
            options.choice(who, "alpha", self.alpha, bands.ALPHAS)
        checked["tiled"] = options.flag(who, "tiled", self.tiled)
        if self.tiled and self.size is None:
            raise InvalidArgument(f"{who}: tiled needs the size of a patch")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @staticmethod
    def measure(images: Samples) -> Preprocessing:
        """A preprocessing that gives these images mean 0 and, unless flat, deviation 1."""
        each, white = math.prod(images.shape[1:]), white_of(images)
        if isinstance(images, LazyArray):
            images = images[spread(len(images), min(max(_MEASURED_LAZILY // each, 8), 2000))]
        axes, step = (0, *range(2, images.ndim)), max(_MEASURED_AT_ONCE // each, 1)
        mean = images.mean(axes, np.float64, keepdims=True)
        pieces = (images[start : start + step] - mean for start in range(0, len(images), step))
        squares = np.sum([np.square(piece).sum(axes) for piece in pieces], 0)
        std = np.sqrt(squares / (images.size // images.shape[1]))
        return Preprocessing(
            tuple(mean.ravel()),
            tuple(np.where(std > 1e-30, std, 1.0)),
            size=images.shape[2:] if images.ndim == 4 else None,
            crop=None,
            white=white,
        )

    @property
    def scale(self) -> Scale:
        return Scale(self.white, self.integer_white, self.float_white)

    def frame(self, who: object) -> Frame:
        if self.size is None:
            raise DataError(f"{who}: the model's input is not a 2-D image of a known size")
        keeps_bands = len(self.mean) not in (1, 3)
        return Frame(self.size, self.crop, self.interpolation, self.alpha, keeps_bands)

    def read(self, path: File) -> tuple[Array, tuple[int, int]]:
        """A file as a stored image of (C, H, W), and its own size. Unless tiled, it is float32."""
        frame = self.frame(path)
        pixels, note = frame.unfitted(path) if self.tiled else frame.decode(path)
        if not bands.fits(pixels.shape[2], channels := len(self.mean)):
            raise DataError(
                f"{path}: it has {pixels.shape[2]} bands, and the model takes {channels}"
            )
        if note.kind == BYTES and self.white is None:
            rescaled(self, 255.0, path)  # Always raises, since the model has no white.
        is_new_kind = note.kind == FLOATS and self.white not in (None, self.float_white)
        if is_new_kind and max(-note.low, note.high) > _FAR_BEYOND * self.float_white:
            raise DataError(
                f"{path}: its values run from {note.low:g} to {note.high:g}; the model learned "
                f"from no floats, and takes them from 0 to {self.float_white:g}"
            )
        stored = self.scale.applied(bands.with_channels(pixels, channels), note.kind)
        return (stored if self.tiled else stored.astype(FLOAT32)).transpose(2, 0, 1), note.size

    def __call__(self, images: Samples | list[Array]) -> Array:
        """For (N, C, H, W), or a list of (C, H, W). Images of the right size are not cropped."""
        if isinstance(images, list) and images:
            return np.concatenate([self(as_array(x, "preprocessing")[None]) for x in images])
        return self.prepared(self.stored(images), Changes())

    def stored(self, images: Any) -> AnyArray:
        """Images of (N, C, ...) at the model's size and scale, but not yet standardised."""
        loaded = images[:] if isinstance(images, LazyArray) else images
        given = to_any_array(loaded, "preprocessing")
        size = given.shape[2:] if self.tiled else self.size
        if size and given.ndim == 4 and given.shape[1:] != (len(self.mean), *size):
            given = self._framed(as_array(given, "preprocessing"))
        if self._is_for_larger_values(given):
            raise InvalidArgument(
                f"preprocessing: these pixels run from 0 to 1, and the model's white is "
                f"{self.white:g}; multiply them by that"
            )
        if kind := self._kind_to_convert(given):
            given = self.scale.applied(as_array(given, "preprocessing"), kind)
        return given

    def _framed(self, images: Array) -> Array:
        own, channels = images.shape[1], len(self.mean)
        if not math.prod(images.shape[1:]) or not (own == channels or {own, channels} == {1, 3}):
            raise InvalidArgument(
                f"preprocessing: the images have shape {images.shape}; it must be "
                f"(N, {channels}, H, W)"
            )
        frame = Frame(images.shape[2:]) if self.tiled else self.frame("preprocessing")
        return frame.refitted(images, channels)

    def _kind_to_convert(self, images: Any) -> str | None:
        """BYTES or INTEGERS, if the images are uint8 or uint16 and need the model's scale."""
        kind = {UINT8: BYTES, UINT16: INTEGERS}.get(images.dtype)
        if self.white is None or kind is None or self.scale.factor(kind) == 1:
            return None
        # Small numbers may be on the model's scale, whatever their type.
        return kind if self.scale.factor(kind) > 1 or _largest(images) > self.white else None

    def _is_for_larger_values(self, images: Any) -> bool:
        is_large = self.white == 255 and min(self.std) > _SMALL_DEVIATION
        return is_large and images.dtype.kind in "fb" and 0 < _largest(images) <= 1

    def suited_to(self, images: Samples) -> Preprocessing:
        """A preprocessing that reads files at the scale and size of these training images."""
        found, is_small = self, self.white == 255 and max(self.std) <= _SMALL_DEVIATION
        if self._kind_to_convert(images) == BYTES:
            found = rescaled(self, 255.0, "Dataset")
        elif is_small and images.dtype.kind == "f" and _largest(images) < 1.5:
            found = replace(self, white=1.0)  # 255 is only the default.
        if self.size and images.ndim == 4 and images.shape[2:] != self.size and not self.tiled:
            return replace(found, size=(images.shape[2], images.shape[3]), crop=None)
        return found

    def prepared(self, images: AnyArray, changes: Changes) -> Array:
        """Augments and standardises images that have the right size and scale."""

        def record(images: Value, tables: Any) -> Value:
            own = changes.traced(tables)
            is_changed = any(table is not None for table in tables)
            planes = moved(planes_of(images) if is_changed else [images], own)
            planes = [erased_and_mixed(x, own) for x in self._standardized(planes, own.tints)]
            if len(planes) == 1:
                return planes[0]
            made: Value = ops.to_layout(ops.concat(planes), "channels_first")
            return made

        if images.shape[1:2] != (len(self.mean),):
            raise InvalidArgument(
                f"preprocessing: the images have shape {images.shape}; it must be "
                f"(N, {len(self.mean)}, ...)"
            )
        inputs = images, changes.tables
        made: Array = self._plans.run("preprocessing", record, inputs, changes.samples)
        return made

    def restored(self, prepared: Array) -> Array:
        """Prepared images as people should see them."""
        mean, std = (np.reshape(own, (-1, 1, 1)) for own in (self.mean, self.std))
        restored: Array = (prepared * std + mean) / (self.white or 1)
        return restored

    def _standardized(self, planes: list[Value], tints: Value | None) -> list[Value]:
        """The planes have one channel each, or there is one with all."""
        shape = planes[0].shape
        by_channel, by_image = (views.BroadcastTo(shape, (axis,)) for axis in (1, 0))
        means, scales = (
            [record(by_channel, own) for own in np.array(figures, FLOAT32).reshape(len(planes), -1)]
            for figures in (self.mean, 1 / np.array(self.std))
        )
        every = zip(planes, means, scales, strict=True)
        if tints is None:
            return [mapped(_standardize, *own) for own in every]
        grey = added([cast(own, FLOAT32) for own in planes]) / len(planes)
        grey = ops.reduce(grey, "mean", axes=1, keepdims=True) if shape[1] > 1 else grey
        factors = [record(by_image, tints[:, n]) for n in range(3)]
        return [mapped(_tinted, *own, grey, *factors) for own in every]


def _largest(images: Any) -> float:
    some = images[spread(len(images), 16)] if isinstance(images, LazyArray) else images
    return float(as_array(some, "preprocessing").max(initial=0))


def _standardize(x: Term, mean: Term, scale: Term) -> Term:
    return (x.cast(FLOAT32) - mean) * scale


def _tinted(x: Term, mean: Term, scale: Term, grey: Term, *factors: Term) -> Term:
    brightness, saturation, contrast = factors
    x = (x.cast(FLOAT32) - grey).fma(saturation, grey) * brightness
    return _standardize(x, mean, scale * contrast)


def white_of(images: Samples) -> float | None:
    """The value of a white pixel, as far as the range of the images tells."""
    if isinstance(images, LazyArray):
        return 255.0 if images.dtype == np.uint8 else None
    if images.dtype == UINT16 and images.max() > 255:
        return 65535.0
    return white_of_range(float(images.min()), float(images.max()))


def rescaled(preprocessing: Preprocessing, white: float | None, who: object) -> Preprocessing:
    """The same preprocessing, for images whose white has another value."""
    if white == preprocessing.white:
        return preprocessing
    if white is None or preprocessing.white is None:
        ranges = [f"0 to {w:g}" if w else "no known range" for w in (white, preprocessing.white)]
        raise InvalidArgument(
            f"{who}: these pixels have {ranges[0]} and the model's {ranges[1]}, so one cannot be "
            "converted to the other"
        )
    mean, std = (
        tuple(x * white / preprocessing.white for x in figures)
        for figures in (preprocessing.mean, preprocessing.std)
    )
    return replace(preprocessing, mean=mean, std=std, white=white)


def as_record(preprocessing: Preprocessing) -> dict[str, Any]:
    return {f.name: getattr(preprocessing, f.name) for f in fields(preprocessing) if f.compare}
