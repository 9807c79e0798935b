"""Deciding, for all the masks of a data set together, what their values mean."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.core.notices import listed
from plait.data.options import NONE, Choice, Options, refusal
from plait.data.pixels import blurring, masks
from plait.data.pixels.masks import COLOUR, MAX_CLASSES, NEAR, MaskNote, code_of, name_of

# The label of a pixel that is neither learned nor scored.
IGNORED = 255
_VOID = 255
# Values below _SMALL are taken for class numbers, even if many numbers are missing. With only two
# such values the limit is _SMALL_ALONE, since a lone grey above it may be a dark colour.
_SMALL, _SMALL_ALONE = 40, 16


@dataclass(frozen=True)
class Legend:
    """`codes` has each class's code, in order. With `snaps`, other values go to the nearest class.

    Palette files are read by their indices if `by_index`, and otherwise by their colours.
    """

    codes: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    snaps: bool = False
    by_index: bool = False
    _present: dict[object, Array] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(name_of, self.codes))

    @property
    def leaves_some_out(self) -> bool:
        return bool(self.ignored) or (self.snaps and len(self.codes) > 2)

    def labels(self, stored: Array, note: MaskNote) -> Array:
        """The label of each pixel of a decoded mask."""
        present = np.arange(256) if stored.dtype == np.uint8 else masks.distinct(stored)
        codes = present
        if note.palette and not self.by_index:
            codes = np.zeros(256, np.int64)
            codes[[index for index, _ in note.palette]] = [code for _, code in note.palette]
        table = self._of_codes(codes, note)
        labels: Array = table[stored if stored.dtype == np.uint8 else present.searchsorted(stored)]
        return labels

    def present_in(self, note: MaskNote) -> Array:
        """The labels that a mask has."""
        codes = (*note.solid, *note.ends) if self.snaps else tuple(_values(note, self.by_index))
        if (key := (codes, note.values == [0, 1], note.is_lossy)) not in self._present:
            self._present[key] = np.unique(self._of_codes(np.array(codes), note))
        return self._present[key]

    def _of_codes(self, codes: Array, note: MaskNote) -> Array:
        known = np.array(self.codes)
        if self.snaps and self.codes == (0, 255) and note.values == [0, 1] and not note.is_lossy:
            return codes.clip(0, 1)  # The other way to save two classes.
        if not self.snaps:
            places = known.searchsorted(codes).clip(0, len(known) - 1)
            return np.where(known[places] == codes, places, IGNORED)
        distances = masks.distance(codes, np.array([*self.codes, *self.ignored]))
        nearest = distances.argmin(1)
        # Between two of several classes, a blurred pixel could be taken for a third.
        is_unclear = (distances.min(1) > NEAR) & (len(known) > 2)
        return np.where(is_unclear | (nearest >= len(known)), IGNORED, nearest)


def _values(note: MaskNote, by_index: bool) -> list[int]:
    return [index for index, _ in note.palette] if note.palette and by_index else note.values or []


def decided(
    origin: object, notes: Sequence[MaskNote], options: Options, known: Collection[str] = ()
) -> Legend:
    """`known` has a trained model's classes. `options.ignore` then has the values it ignored."""
    palette = {pair[0]: pair[1] for note in notes for pair in note.palette or ()}
    if any(palette[index] != code for note in notes for index, code in note.palette or ()):
        palette = {}  # Each file has its own order of colours.
    plain = {code for note in notes if not note.palette for code in note.values or ()}
    # A palette may be a dummy, or only colour the numbers that other files have as they are.
    is_coloured = bool(plain - set(palette.values())) and plain <= palette.keys()
    by_index = len(set(palette.values())) < len(palette) or is_coloured
    values = {code for note in notes for code in _values(note, by_index)}
    ignored = _asked(options.ignore, "ignore", {} if by_index else palette, values)
    if options.mask_values:
        codes = _asked(options.mask_values, "mask_values", palette, values)
        return Legend(tuple(sorted(codes - ignored)), tuple(sorted(ignored)), snaps=True)
    theirs = {code for name in known if (code := code_of(name)) is not None}
    is_exact = all(not note.is_lossy and note.values for note in notes)
    is_settled = by_index or (is_exact and values <= theirs | ignored)
    unclear = values - ignored
    two = None if is_settled else blurring.two_levels(origin, notes, unclear, is_exact, options)
    if two:
        if len(theirs) == 2:
            own = tuple(sorted(theirs))
            if masks.distance(np.array(two), np.array(own)).min(1).max() <= 2 * NEAR:
                two = own
        return Legend(two, tuple(sorted(ignored)), snaps=True)
    if options.ignore is None:
        is_grey = all(code < COLOUR for code in palette.values())
        indices = {} if by_index or is_grey else {code: n for n, code in palette.items()}
        ignored = _inferred(origin, notes, values, indices, by_index) - theirs
    codes = values - ignored
    if len(codes) > MAX_CLASSES:
        raise blurring.too_many(origin, str(len(codes)), notes)
    if not codes:
        cause = "every pixel of the masks is ignored"
        raise refusal(origin, cause, ("to use them", {"ignore": NONE}))
    return Legend(tuple(sorted(codes)), tuple(sorted(ignored & values)), by_index=by_index)


def _asked(
    names: Sequence[str] | None, option: str, palette: dict[int, int], values: Collection[int]
) -> set[int]:
    """The codes of the values that an option names. A number may be an index into the palette."""
    found = set()
    for name in (name for name in names or () if name != NONE):
        if (code := code_of(name)) is None:
            raise InvalidArgument(
                f"data.load: {option} has {name!r}; a mask's value is a whole number, or a colour "
                "such as '#ff8000'"
            )
        found.add(code if code in values else palette.get(code, code))
    return found


def _inferred(
    origin: object,
    notes: Sequence[MaskNote],
    values: set[int],
    indices: dict[int, int],
    by_index: bool,
) -> set[int]:
    """The values to ignore: 255 or negative ones, if two or more small class numbers occur too."""
    numbers = {code: indices.get(code, code) for code in values}
    odd = {code for code, n in numbers.items() if n == _VOID or n < 0}
    small = sorted(n for code, n in numbers.items() if code not in odd)
    limit = max(_SMALL if len(small) > 2 else _SMALL_ALONE, 2 * len(small))
    if not odd or len(small) < 2 or small[-1] >= limit:
        return set()
    marks = {code for code, n in numbers.items() if n > 0 and code not in odd}
    together = (set(_values(note, by_index)) for note in notes)
    if any(own & odd and own & marks for own in together) or all(numbers[x] < 0 for x in odd):
        return odd
    choices: list[Choice] = [("if 255 marks pixels to leave out", {"ignore": _VOID})]
    choices += [("if it is a class of its own", {"ignore": NONE})]
    choices += [("if it means 1", {"mask_values": [0, 255]})] * (small == [0, 1])
    cause = f"some masks have the value 255 and others {listed(small[1:])}, but none has both"
    raise refusal(origin, cause, *choices)
