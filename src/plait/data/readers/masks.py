"""Images with their masks."""

import re
from collections.abc import Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.core.notices import notify
from plait.data.readers.listing import has_images, images_below, listing, split_folders
from plait.data.readers.parts import MASK_WORDS, SPLITS, WHOLE, Part, split_in, tidy, words

_IMAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages"}
_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|label|gt)$", re.IGNORECASE)


def paired_folders(folder: Path) -> dict[str, tuple[Path, Path]]:
    """Such as `images` and `masks`, or `train` and `train_masks`."""
    pictures, masks = dict[str, Path](), dict[str, Path]()
    for below in listing(folder).folders:
        own = {word for word in words(below.name) if word not in SPLITS}
        is_masks = bool(own) and own <= MASK_WORDS
        if (is_masks or own <= _IMAGE_WORDS) and words(below.name) and has_images(below):
            (masks if is_masks else pictures).setdefault(split_in(below.name) or WHOLE, below)
    return {split: (pictures[split], masks[split]) for split in masks if split in pictures}


def in_folders(folder: Path) -> dict[str, Part]:
    roots = paired_folders(folder)
    if WHOLE in roots:
        left, right = map(split_folders, roots[WHOLE])
        inner = {split: (left[split], right[split]) for split in left if split in right}
        for split in left.keys() - inner.keys() if inner else ():
            notify(f"{left[split]}: there are no masks for it, so it is left out")
        roots = inner or roots
    return {
        split: _paired(a, list(images_below(a)), b, list(images_below(b)))
        for split, (a, b) in roots.items()
    }


def side_by_side(folder: Path, files: Sequence[Path]) -> Part | None:
    """If most of the files go in pairs such as `a.jpg` and `a_mask.png`."""
    marked = [path for path in files if _ENDING.search(path.stem)]
    plain = [path for path in files if not _ENDING.search(path.stem)]
    stems = {path.with_suffix("") for path in plain} if marked else set()
    pairs = sum(path.parent / _ENDING.sub("", path.stem) in stems for path in marked)
    return _paired(folder, plain, folder, marked) if 2 * pairs > len(plain) else None


def _by_stem(root: Path, paths: Sequence[Path], *, are_masks: bool) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        stem = tidy(str(path.relative_to(root).with_suffix("")))
        if (first := found.setdefault(_ENDING.sub("", stem) if are_masks else stem, path)) != path:
            raise DataError(f"{path}: it has the same name as {first.name}, so pairs are unclear")
    return found


def _paired(root: Path, pictures: Sequence[Path], mask_root: Path, masks: Sequence[Path]) -> Part:
    left, right = (
        _by_stem(root, pictures, are_masks=False),
        _by_stem(mask_root, masks, are_masks=True),
    )
    if not (both := [stem for stem in left if stem in right]):
        raise DataError(f"{mask_root}: no mask here has the name of an image in {root}")
    part = Part(root, [left[stem] for stem in both], [right[stem] for stem in both])
    part.skipped += [f"{path}: it has no mask" for stem, path in left.items() if stem not in right]
    part.skipped += [f"{path}: it has no image" for stem, path in right.items() if stem not in left]
    return part
