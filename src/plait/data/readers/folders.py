"""A folder of images for each class."""

from pathlib import Path

from plait.core.notices import notify
from plait.data.readers import masks
from plait.data.readers.listing import images_below, is_image, listing, split_folders
from plait.data.readers.parts import WHOLE, Part, tidy


def read(folder: Path) -> dict[str, Part]:
    files, folders = listing(folder)
    loose = list(filter(is_image, files))
    found = {below: list(images_below(below)) for below in folders}
    if pairs := masks.side_by_side(folder, [*loose, *(x for own in found.values() for x in own)]):
        return {WHOLE: pairs}
    if not any(found.values()):
        return {}
    for below, own in found.items():
        if not own:
            notify(f"{below}: this folder has no images, so it is not a class")
        for _, unwanted in masks.paired_folders(below).values():
            notify(f"{unwanted}: these masks are left out, since each folder above is a class")
            own[:] = [path for path in own if not path.is_relative_to(unwanted)]
    parts = {
        split: Part.named(
            folder,
            [path for own in chosen.values() for path in own],
            [tidy(below.name) for below, own in chosen.items() for _ in own],
        )
        for split, chosen in _by_split(found).items()
    }
    next(iter(parts.values())).skipped = [f"{path}: it is in no class folder" for path in loose]
    return parts


def _by_split(classes: dict[Path, list[Path]]) -> dict[str, dict[Path, list[Path]]]:
    """Each class may have the splits inside it."""
    divided: dict[str, dict[Path, list[Path]]] = {}
    for below, own in classes.items():
        splits = {path.name: split for split, path in split_folders(below).items()}
        for path in own:
            if (split := splits.get(path.parts[len(below.parts)])) is None:
                return {WHOLE: classes}
            divided.setdefault(split, {}).setdefault(below, []).append(path)
    return divided
