"""Folders of image files: one for each class, or images with their masks."""

import re
from collections.abc import Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.core.notices import notify
from plait.data.listing import has_images, images_below, is_image, listing
from plait.data.parts import SPLITS, WHOLE, Part, tidy

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "segmentationclass", "labels", "annotations")
_MASK_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|label|gt)$", re.IGNORECASE)


def class_folders(folder: Path) -> Part | None:
    files, folders = listing(folder)
    found = {below: list(images_below(below)) for below in folders}
    if not any(found.values()):
        return None
    for below in (below for below, own in found.items() if not own):
        notify(f"{below}: this folder has no images, so it is not a class")
    paths = [path for own in found.values() for path in own]
    part = Part.named(folder, paths, [tidy(f.name) for f, own in found.items() for _ in own])
    part.skipped = [f"{path}: it is in no class folder" for path in filter(is_image, files)]
    return part


def split_folders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for below in listing(folder).folders:
        split = SPLITS.get(re.sub(r"^seg_|[-_ ]?(set|data|images)$", "", below.name.lower()))
        if split and found.setdefault(split, below) != below:
            raise DataError(
                f"{folder}: {found[split].name} and {below.name} could each be the {split} split"
            )
    return found


def mask_pairs(folder: Path) -> dict[str, Part]:
    """From `images` and `masks` folders, which may hold splits; or from `a.jpg` by `a_mask.png`."""
    files, folders = listing(folder)
    named = {below.name.lower(): below for below in folders}
    pictures, masks = (
        next((named[name] for name in names if name in named and has_images(named[name])), None)
        for names in (_IMAGE_FOLDERS, _MASK_FOLDERS)
    )
    if pictures and masks:
        left, right = split_folders(pictures), split_folders(masks)
        roots = {split: (left[split], right[split]) for split in left if split in right}
        for split in left.keys() - roots.keys() if roots else ():
            notify(f"{left[split]}: there are no masks for it, so it is left out")
        return {
            split: _paired(a, list(images_below(a)), b, list(images_below(b)))
            for split, (a, b) in (roots or {WHOLE: (pictures, masks)}).items()
        }
    beside = list(filter(is_image, files))
    marked = [path for path in beside if _MASK_ENDING.search(path.stem)]
    if 0 < len(marked) < len(beside) and not any(map(has_images, folders)):
        plain = [path for path in beside if not _MASK_ENDING.search(path.stem)]
        return {WHOLE: _paired(folder, plain, folder, marked)}
    return {}


def _paired(root: Path, pictures: Sequence[Path], mask_root: Path, masks: Sequence[Path]) -> Part:
    def by_stem(base: Path, paths: Sequence[Path], *, strip: bool) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in paths:
            stem = tidy(str(path.relative_to(base).with_suffix("")))
            if (
                first := found.setdefault(_MASK_ENDING.sub("", stem) if strip else stem, path)
            ) != path:
                raise DataError(
                    f"{path}: it has the same name as {first.name}, so pairs are unclear"
                )
        return found

    left, right = by_stem(root, pictures, strip=False), by_stem(mask_root, masks, strip=True)
    if not (both := [stem for stem in left if stem in right]):
        raise DataError(f"{mask_root}: no mask here has the name of an image in {root}")
    part = Part(root, [left[stem] for stem in both], [right[stem] for stem in both])
    part.skipped += [f"{path}: it has no mask" for stem, path in left.items() if stem not in right]
    part.skipped += [f"{path}: it has no image" for stem, path in right.items() if stem not in left]
    return part
