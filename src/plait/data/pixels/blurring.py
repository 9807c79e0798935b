"""Masks whose values were blurred, by smooth resizing or by JPEG."""

from collections.abc import Collection, Sequence

import numpy as np

from plait.core.errors import DataError
from plait.data.options import SEGMENTATION, Choice, Options, refusal
from plait.data.pixels import masks
from plait.data.pixels.masks import MAX_CLASSES, MaskNote

# JPEG's ringing goes this far from black and white.
_RINGING = 48
# Masks with no value above this hold class numbers, and never count as having soft edges.
_NUMBERS = 16
_FEW_SHADES, _MANY_SHADES = 3, 8
_EDGES = 4


def two_levels(
    origin: object, notes: Sequence[MaskNote], values: set[int], is_exact: bool, options: Options
) -> tuple[int, ...] | None:
    """The classes of masks that have soft edges or noise. None if the values are as meant.

    More than two blurred classes are refused, since some of them may have gone unnoticed.
    """
    solid, is_lossy = {code for x in notes for code in x.solid}, any(x.is_lossy for x in notes)
    is_noisy = is_lossy or _has_ringing(values, solid)
    if not is_noisy and is_exact and not _has_soft_edges(notes, values, solid):
        return None
    if len(values) == 1 and all(note.values for note in notes):
        return (_pure(min(values)),)
    # A file with just 0 and 1 has the same two classes, saved in another way.
    drawn = [note for note in notes if any(note.shades) and note.values != [0, 1]]
    solid = {code for note in notes if note.values != [0, 1] for code in note.solid}
    ends = [code for note in drawn or notes for code in note.ends]
    near = masks.NEAR if is_lossy else _RINGING if is_noisy else 0
    weighted = [*solid, *[x for x in ends if x in solid] * len(solid)]
    levels = masks.levels(np.array(weighted), near=near)
    if len(levels) == 1 and ends:  # Thin lines are solid nowhere.
        levels.append(ends[masks.distance(np.array(ends), np.array(levels)).argmax()])
    levels = levels or masks.levels(np.array(ends), near=2 * _RINGING)
    levels = sorted({*map(_pure, levels)} if is_noisy or len(solid) < 2 else levels)
    shades = np.sum([note.shades for note in drawn] or [(0, 0, 0)], 0).tolist()
    if len(levels) == 2 and masks.has_two_levels(shades, _EDGES):
        return tuple(levels)
    if is_lossy:
        cause = "JPEG changes a mask's values, and these have no two clear levels; save them as PNG"
        raise refusal(origin, cause, *_snapping(levels))
    if not is_exact:
        raise too_many(origin, f"over {MAX_CLASSES}", notes)
    if options.task:
        return None
    cause = f"the masks have {len(values)} values, most only at edges, as after smooth resizing"
    each: Choice = "for a class of each", {"task": SEGMENTATION}
    raise refusal(origin, cause, *_snapping(levels), each)


def _has_ringing(values: Collection[int], solid: set[int]) -> bool:
    """Whether values scatter near both black and white. Class numbers lie near black alone."""
    dark = {x for x in values if 0 <= x <= _RINGING}
    bright = {x for x in values if 255 - _RINGING <= x <= 255}
    are_at_ends = len(dark) + len(bright) == len(values)
    is_faint = are_at_ends and len(dark & solid) == len(bright & solid) == 1
    has_tails = len(bright) > _MANY_SHADES and len(bright & solid) > 1 and solid <= dark | bright
    return (is_faint and len(bright) > 1 and len(dark) > 1) or (has_tails and 254 in solid)


def _has_soft_edges(notes: Sequence[MaskNote], values: set[int], solid: set[int]) -> bool:
    """The shades of a soft edge lie on slopes. A thin class, such as a line, is a ridge."""
    thin, on_slopes = np.sum([note.thin for note in notes], 0).tolist()
    pixels, shades = sum(note.size[0] * note.size[1] for note in notes), values - solid
    is_few = len(shades) < _FEW_SHADES or 2 * len(shades) < len(solid)
    is_sloping = pixels > 2 * thin < 6 * on_slopes
    return bool(solid) and not is_few and max(values) > _NUMBERS and is_sloping


def _pure(code: int) -> int:
    """JPEG may shift black and white a little."""
    own = masks.colours(np.array(code))
    return 0 if 0 <= own.max() < 8 else 255 if 247 < own.min() <= own.max() < 256 else code


def _snapping(codes: Collection[int]) -> list[Choice]:
    names = [masks.name_of(code) for code in sorted(codes)[:_NUMBERS]]
    choice: Choice = "to give each pixel the nearest of these classes", {"mask_values": names}
    return [choice] if len(names) > 1 else []


def too_many(origin: object, count: str, notes: Sequence[MaskNote]) -> DataError:
    cause = f"the masks have {count} values; there must be one per class, and at most {MAX_CLASSES}"
    usual = [code for note in notes for code in note.solid or note.ends]
    return refusal(origin, cause, *_snapping({*map(_pure, masks.levels(np.array(usual)))}))
