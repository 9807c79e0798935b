"""Deciding, for all the masks of a data set together, what their values mean."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.core.notices import listed
from plait.data.options import NONE, Choice, Options, refusal
from plait.data.pixels import masks
from plait.data.pixels.masks import COLOUR, MAX_CLASSES, NOISE, MaskNote, code_of, name_of

# The label of a pixel that is neither learned nor scored.
IGNORED = 255
_VOID = 255
# Values up to this are taken for the numbers of classes, even if many numbers are missing.
_SMALL = 40
_FEW_SHADES, _MANY_SHADES = 3, 16


@dataclass(frozen=True)
class Legend:
    """`codes` has each class's, in order. With `snaps`, other values go to the nearest of those.

    Palette files are read by their indices if `by_index`, and otherwise by their colours.
    """

    codes: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    snaps: bool = False
    by_index: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(name_of, self.codes))

    @property
    def leaves_some_out(self) -> bool:
        return bool(self.ignored) or (self.snaps and len(self.codes) > 2)

    def labels(self, stored: Array, note: MaskNote) -> Array:
        """For a mask as it was decoded."""
        present = np.arange(256) if stored.dtype == np.uint8 else masks.distinct(stored)
        codes = present
        if note.palette and not self.by_index:
            codes = np.zeros(256, np.int64)
            codes[[index for index, _ in note.palette]] = [code for _, code in note.palette]
        table = self._of_codes(codes)
        labels: Array = table[stored if stored.dtype == np.uint8 else present.searchsorted(stored)]
        return labels

    def present_in(self, note: MaskNote) -> Array:
        """The labels that a mask has."""
        codes = _values(note, self.by_index)
        return np.unique(
            self._of_codes(np.array([*note.solid, *note.ends] if self.snaps else codes))
        )

    def _of_codes(self, codes: Array) -> Array:
        known = np.array(self.codes)
        if not self.snaps:
            places = known.searchsorted(codes).clip(0, len(known) - 1)
            return np.where(known[places] == codes, places, IGNORED)
        distances = masks.distance(codes, np.array([*self.codes, *self.ignored]))
        nearest = distances.argmin(1)
        # Between two of several classes, a blurred pixel could be taken for a third.
        is_unclear = (distances.min(1) > NOISE // 2) & (len(known) > 2)
        return np.where(is_unclear | (nearest >= len(known)), IGNORED, nearest)


def _values(note: MaskNote, by_index: bool) -> list[int]:
    return [index for index, _ in note.palette] if note.palette and by_index else note.values or []


def decided(
    origin: object, notes: Sequence[MaskNote], options: Options, known: Collection[str] = ()
) -> Legend:
    """`known` has a trained model's classes, and then `options.ignore` what that ignored."""
    palette = {pair[0]: pair[1] for note in notes for pair in note.palette or ()}
    if any(palette[index] != code for note in notes for index, code in note.palette or ()):
        palette = {}  # Each file has its own order of colours.
    by_index = len(set(palette.values())) < len(palette)
    values = {code for note in notes for code in _values(note, by_index)}
    ignored = _asked(options.ignore, "ignore", {} if by_index else palette, values)
    if options.mask_values:
        codes = _asked(options.mask_values, "mask_values", palette, values)
        return Legend(tuple(sorted(codes - ignored)), tuple(sorted(ignored)), snaps=True)
    theirs = {code for name in known if (code := code_of(name)) is not None}
    is_exact = all(not note.is_lossy and note.values for note in notes)
    is_settled = by_index or (is_exact and values <= theirs | ignored)
    if not is_settled and (two := _blurred(origin, notes, values - ignored, is_exact, options)):
        if len(theirs) == 2:
            own = np.array(sorted(theirs))
            two = (
                tuple(own.tolist())
                if masks.distance(np.array(two), own).min(1).max() <= NOISE
                else two
            )
        return Legend(two, tuple(sorted(ignored)), snaps=True)
    if options.ignore is None:
        indices = {code: code if by_index else index for index, code in palette.items()}
        ignored = _inferred(origin, notes, values, {} if by_index else indices, by_index) - theirs
    codes = values - ignored
    if len(codes) > MAX_CLASSES:
        raise _too_many(origin, f"{len(codes)} different", notes)
    if not codes:
        raise refusal(
            origin, "every pixel of the masks is ignored", ("to use them", {"ignore": NONE})
        )
    return Legend(tuple(sorted(codes)), tuple(sorted(ignored & values)), by_index=by_index)


def _asked(
    names: Sequence[str] | None, option: str, palette: dict[int, int], values: Collection[int]
) -> set[int]:
    """A number may also be an index into the palette."""
    found = set()
    for name in (name for name in names or () if name != NONE):
        if (code := code_of(name)) is None:
            raise InvalidArgument(
                f"data.load: {option} has {name!r}; a mask's value is a whole number, or a colour "
                "such as '#ff8000'"
            )
        found.add(code if code in values else palette.get(code, code))
    return found


def _blurred(
    origin: object, notes: Sequence[MaskNote], values: set[int], is_exact: bool, options: Options
) -> tuple[int, ...] | None:
    """The two classes of masks that have soft edges or noise. None if the values are exact."""
    solid = {code for note in notes for code in note.solid}
    drawn = [note for note in notes if any(note.shades)]
    shades = np.sum([note.shades for note in notes], 0).tolist()
    darkest = min(notes, key=lambda note: masks.colours(np.array(note.ends[0])).max()).ends[0]
    thin = np.array(sorted(values - solid), np.int64)
    shaded = int((masks.distance(thin, np.array([darkest])) > NOISE).sum())
    if is_exact and (shaded < _FEW_SHADES or not drawn):
        return None
    ends = masks.levels(np.array([code for note in drawn or notes for code in note.ends]))
    plateaus = masks.levels(np.array([*ends * len(solid), *ends, *solid]))
    is_filled = shaded > _MANY_SHADES or not is_exact or bool(solid.intersection(ends) - {darkest})
    if len(plateaus) == 2 and is_filled and masks.has_two_levels(tuple(shades)):
        return tuple(sorted(map(_pure, plateaus)))
    if not is_exact and len(values) == 1 and all(note.values for note in notes):
        return (_pure(ends[0]),)
    # The numbers of classes lie close together, and blurred colours far apart.
    is_spread = (
        len(thin) > max(2 * len(solid), _MANY_SHADES) and 1 < len(plateaus) >= len(solid) / 2
    )
    is_mostly_solid = 2 * sum(bool(note.solid) for note in drawn) > len(drawn)
    if is_exact and (not (is_spread and is_mostly_solid) or options.task):
        return None
    if any(note.is_lossy for note in notes):
        cause = "JPEG changes a mask's values, and these have no two clear levels; save them as PNG"
        raise refusal(origin, cause, _snapping(plateaus))
    if not is_exact:
        raise _too_many(origin, f"over {MAX_CLASSES}", notes)
    cause = (
        f"the masks have {len(values)} values, most of them only at edges, as after smooth resizing"
    )
    raise refusal(
        origin, cause, _snapping(plateaus), ("for a class of each", {"task": "segmentation"})
    )


def _pure(code: int) -> int:
    """JPEG may shift black and white a little."""
    own = masks.colours(np.array(code))
    return 0 if own.max() < 8 else 255 if 247 < own.min() <= own.max() < 256 else code


def _snapping(codes: Sequence[int]) -> Choice:
    names = [name_of(code) for code in sorted({*map(_pure, codes[:16])})]
    names = names if len(names) > 1 else ["0", "255"]
    return "to give each pixel the nearest of these classes", {"mask_values": names}


def _too_many(origin: object, count: str, notes: Sequence[MaskNote]) -> Exception:
    cause = f"the masks have {count} values; there must be one per class, and at most {MAX_CLASSES}"
    usual = masks.levels(np.array([code for note in notes for code in (*note.solid, *note.ends)]))
    return refusal(origin, cause, _snapping(usual))


def _inferred(
    origin: object,
    notes: Sequence[MaskNote],
    values: set[int],
    indices: dict[int, int],
    by_index: bool,
) -> set[int]:
    """A negative value or 255, among the small numbers of two classes or more."""
    numbers = {code: indices.get(code, code) for code in values}
    odd = {code for code, n in numbers.items() if n == _VOID or n < 0}
    small = sorted(n for code, n in numbers.items() if code not in odd)
    if not odd or len(small) < 2 or small[-1] >= min(max(_SMALL, 2 * len(small)), COLOUR):
        return set()
    marks = {code for code, n in numbers.items() if n > 0 and code not in odd}
    together = (set(_values(note, by_index)) for note in notes)
    if any(own & odd and own & marks for own in together) or all(numbers[x] < 0 for x in odd):
        return odd
    choices: list[Choice] = [("if 255 marks pixels to leave out", {"ignore": _VOID})]
    choices += [("if it is a class of its own", {"ignore": NONE})]
    choices += [("if it means 1", {"mask_values": [0, 1]})] * (small == [0, 1])
    cause = f"some masks have the value 255 and others {listed(small[1:])}, but none has both"
    raise refusal(origin, cause, *choices)
