"""Images with masks: files that pair by name, where one of each pair looks like a mask."""

from __future__ import annotations

import enum
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data import lazy
from plait.data.options import CLASSIFICATION, SEGMENTATION, Options, refusal
from plait.data.pixels import looks
from plait.data.pixels.looks import Look
from plait.data.readers import words
from plait.data.readers.inventory import File, Folder, pattern_for
from plait.data.readers.kinds import Kind, Pieces, kinds_of
from plait.data.readers.reading import Labelling
from plait.data.readers.words import IMAGES, MASKS, SIDE_MASKS, is_made_of

# A kind of mask that has less than this share of the commonest one's images is no rival to it.
_RARE = 0.1
_COMPARED = 6
# Kinds that no name marks as masks are classes if more kinds, or more kinds of photo, than these
# share their files' names.
_MOST_UNNAMED_KINDS, _MOST_PHOTOS = 6, 2
_MAYBE_CLASSES = {"photo", "picture", "original", "raw", "frame", "scan"}
_CLASS_WORDS = {"class", "classes", "semantic", "label", "labels"}


class Proof(enum.IntEnum):
    """The evidence that files are masks. `DOUBT` is weak evidence from their content."""

    NAMES = 1
    DOUBT = 2
    CONTENT = 3
    BOTH = 4


class _Pair(NamedTuple):
    image: File
    mask: File
    kinds: tuple[Kind, Kind]
    proof: Proof


@dataclass
class Pairing:
    """`masks` has the files that are masks of any kind, with or without an image."""

    found: Labelling | None = None
    masks: set[File] = field(default_factory=set)
    proof: Proof = Proof.NAMES


def read(
    root: Folder, images: Sequence[File], wanted: Collection[File], asked: Collection[File],
    options: Options,
) -> Pairing:  # fmt: skip
    """`wanted` has the files that may be samples, and `asked` those that `options.masks` picks."""
    kinds = _divided(kinds_of(images), asked) if asked else kinds_of(images)
    shared = Counter(key for kind in kinds for key in kind.files)
    kinds = [kind for kind in kinds if any(shared[key] > 1 for key in kind.files)]
    photos = [k for k in kinds if k.first not in asked and any(f in wanted for f in k.every)]
    others = [kind for kind in kinds if kind.first not in asked]
    others = [kind for kind in others if _may_be_masks(kind, kinds, shared)]
    pairs = [pair for kind in others for pair in _pairs(kind, photos, is_asked=False)]
    mask_kinds = {pair.kinds[1] for pair in pairs}
    pairs = [x for x in pairs if not (x.kinds[1].words - x.kinds[0].words) & words.GUESSES]
    masks = {f for kind in mask_kinds for f in kind.every} | set(asked) | _beside_images(images)
    if asked:
        photos = [kind for kind in photos if kind not in mask_kinds]
        own = (kind for kind in kinds if kind.first in asked)
        pairs = [pair for kind in own for pair in _pairs(kind, photos, is_asked=True)]
    pairs = _closest([x for x in pairs if x.kinds[0] not in mask_kinds and x.image in wanted])
    if not pairs:
        return Pairing(None, masks)
    found = Labelling("images with masks", {"task": SEGMENTATION}, task=SEGMENTATION)
    try:
        pairs = _one_each(root, pairs)
    except DataError as error:
        found.problem = error
    proof = Counter(pair.proof for pair in pairs).most_common(1)[0][0]
    if proof == Proof.DOUBT and options.task is None:
        pattern = pattern_for([pair.mask for pair in pairs], [pair.image for pair in pairs])
        found.problem = refusal(
            root.path,
            f"{pattern} may be masks, or a class",
            ("for masks", {"masks": pattern}),
            ("for a class", {"task": CLASSIFICATION}),
        )
    _describe(found, pairs, images, masks)
    return Pairing(found, masks, proof)


def _may_be_masks(kind: Kind, kinds: Sequence[Kind], shared: Counter[Pieces]) -> bool:
    if kind.words & MASKS:
        return True
    is_crowded = shared[next(iter(kind.files))] > _MOST_UNNAMED_KINDS
    has_images = any(own.words - kind.words & IMAGES or own.marks < kind.marks for own in kinds)
    return (has_images or not is_crowded) and kind.look != Look.OTHER


def _divided(kinds: Sequence[Kind], asked: Collection[File]) -> list[Kind]:
    """Splits each kind into the files that are asked for as masks, and the rest."""
    found: dict[object, Kind] = {}
    for kind in kinds:
        for key, places in kind.files.items():
            for place, file in ((place, f) for place, own in places.items() for f in own):
                own = found.setdefault((kind, file in asked), Kind(kind.marks, file))
                own.files.setdefault(key, {}).setdefault(place, []).append(file)
    return list(found.values())


def _beside_images(images: Sequence[File]) -> set[File]:
    """The files of a folder such as "masks", if it lies beside "images" or they look like masks."""

    def is_drawn(folder: Folder) -> bool:
        first = next(file for below in folder.walk() for file in below.images)
        return looks.look_of(first.path) != Look.OTHER

    folders = set[Folder]()
    for parent in {above.parent for f in {x.folder for x in images} for above in f.line()}:
        beside = {x: words.letters(x.name) for x in parent.filled} if parent else {}
        named = [x for x, own in beside.items() if is_made_of(x.name, MASKS) and own != {"label"}]
        rest = [x for x, own in beside.items() if x not in named and not own & {"no", "without"}]
        if named and any(beside[x] & words.SURE_IMAGES for x in rest):
            folders.update(below for folder in named for below in folder.walk())
        elif named and len(rest) == 1 and not is_drawn(rest[0]):
            folders.update(below for folder in filter(is_drawn, named) for below in folder.walk())
    return {file for file in images if file.folder in folders}


def _proof(photo: Kind, mask: Kind, namesakes: Sequence[tuple[File, File]]) -> Proof | None:
    theirs, own = photo.words - mask.words, mask.words - photo.words
    is_mask_named = bool(own & MASKS)
    is_photo_named = bool(theirs & IMAGES) and not own & IMAGES
    is_mask_too = theirs & MASKS and not (is_photo_named and photo.look == Look.OTHER)
    is_view = theirs & SIDE_MASKS and mask.marks < photo.marks
    if is_mask_too or (is_view and (photo.look != Look.OTHER or mask.words & MASKS)):
        return None
    is_beside = photo.first.folder is mask.first.folder or photo.first.folder.is_split
    is_plain = photo.marks <= mask.marks
    if mask.look == Look.OTHER:
        is_told = is_photo_named or (is_plain and is_beside)
        return Proof.NAMES if is_mask_named and is_told else None
    is_hinted = bool(any(map(words.is_drawing, own)) or (theirs & IMAGES) - _MAYBE_CLASSES)
    are_alike = photo.look == mask.look or (photo.look, mask.look) == (Look.TINT, Look.BLANK)
    if are_alike or photo.look not in (Look.OTHER, Look.GRAINY, Look.TINT):
        is_told = is_photo_named and (is_mask_named or mask.look in (Look.CRISP, Look.GRAINY))
        return Proof.BOTH if is_told or (is_mask_named and is_plain) else None
    if is_mask_named or (is_plain and is_beside) or is_hinted:
        return Proof.BOTH
    if mask.look in (Look.BLANK, Look.TINT):
        return None
    if photo.look == Look.TINT:
        return Proof.DOUBT
    some = [namesakes[n] for n in lazy.spread(len(namesakes), _COMPARED).tolist()]
    fit = looks.fit_of([(image.path, own.path) for image, own in some])
    if photo.look == Look.GRAINY and fit != looks.Fit.FOLLOWS:
        return None
    is_clear = mask.look != Look.SOFT or is_photo_named or is_plain
    is_sure = fit == looks.Fit.FOLLOWS or (fit == looks.Fit.UNKNOWN and is_clear)
    return None if fit == looks.Fit.MISSHAPEN else Proof.CONTENT if is_sure else Proof.DOUBT


def _pairs(mask: Kind, photos: Sequence[Kind], is_asked: bool) -> list[_Pair]:
    """Pairs these masks with the kinds of image that share the most marks with them."""

    def closeness(photo: Kind) -> int:
        return len(photo.marks & mask.marks)

    for _, tier in itertools.groupby(sorted(photos, key=closeness, reverse=True), closeness):
        found = []
        for photo in tier:
            splits = {photo.first.folder.split, mask.first.folder.split} - {None}
            if photo is mask or len(splits) > 1 or not (own := _namesakes(photo, mask)):
                continue
            if proof := Proof.BOTH if is_asked else _proof(photo, mask, own):
                found += [_Pair(a, b, (photo, mask), proof) for a, b in own]
        if found:
            is_unnamed = all(pair.proof in (Proof.DOUBT, Proof.CONTENT) for pair in found)
            is_class = is_unnamed and len({x.kinds[0].marks for x in found}) > _MOST_PHOTOS
            is_shared = len({pair.mask for pair in found}) < len(found)
            return [] if is_class and is_shared else found
    return []


def _namesakes(photo: Kind, mask: Kind) -> list[tuple[File, File]]:
    found = []
    for key, places in mask.files.items():
        theirs = photo.files.get(key, {})
        for place, own in places.items():
            # A name that only one image and one mask have pairs them, whatever their folders.
            is_unique = key and len(places) == len(theirs) == 1
            images = next(iter(theirs.values())) if is_unique else theirs.get(place, [])
            if len(images) == len(own) == 1:
                found.append((images[0], own[0]))
            else:
                stems = {words.folded(image.stem): image for image in images}
                matches = ((stems.get(words.folded(file.stem)), file) for file in own)
                found += [(image, file) for image, file in matches if image]
    return found


def _closest(pairs: Sequence[_Pair]) -> list[_Pair]:
    """A mask with several images loses those that have a closer mask, and prefers training ones."""
    best, counts = defaultdict[File, int](int), Counter(pair.mask for pair in pairs)

    def closeness(pair: _Pair) -> int:
        return len(pair.kinds[0].marks & pair.kinds[1].marks) + (pair.image.stem == pair.mask.stem)

    for pair in pairs:
        best[pair.image] = max(best[pair.image], closeness(pair))
    trained = {pair.mask for pair in pairs if pair.image.folder.split == words.TRAIN}

    def is_best(pair: _Pair) -> bool:
        is_outranked = pair.mask in trained and pair.image.folder.split != words.TRAIN
        return closeness(pair) == best[pair.image] and not is_outranked

    return [pair for pair in pairs if counts[pair.mask] == 1 or is_best(pair)]


def _families(pairs: Sequence[_Pair], side: int) -> list[list[_Pair]]:
    """Groups pairs by the marks that only their images (`side` 0) or their masks (1) have."""
    found = defaultdict[object, list[_Pair]](list)
    for pair in pairs:
        own, other = pair.kinds[side], pair.kinds[1 - side]
        marks = frozenset(x for mark in own.marks - other.marks for x in words.without_splits(mark))
        found[marks, own.first.suffix].append(pair)
    return sorted(found.values(), key=len, reverse=True)


def _one_each(root: Folder, pairs: list[_Pair]) -> list[_Pair]:
    """One mask for each image, and one image for each mask."""
    for side, option in (1, "masks"), (0, "images"):
        partners = Counter(pair[1 - side] for pair in pairs)
        if max(partners.values()) == 1:
            continue
        families = _families(pairs, side)
        rivals = [own for own in families if any(partners[pair[1 - side]] > 1 for pair in own)]
        kept = [own for own in rivals if len(own) >= _RARE * len(rivals[0])]
        if side:
            kept = [own for own in kept if not any(_serves(own[0], x[0]) for x in kept)]
        rest = [pair for own in families if own not in rivals or own in kept for pair in own]
        if max(Counter(pair[1 - side] for pair in rest).values()) > 1:
            files = [[pair.mask if side else pair.image for pair in own] for own in kept]
            raise _several(root, option, files, pairs)
        pairs = rest
    return pairs


def _serves(side: _Pair, main: _Pair) -> bool:
    """Whether one kind of mask only numbers the other's objects, or draws it for people."""
    own, theirs = (pair.kinds[1].words - pair.kinds[0].words for pair in (side, main))
    is_kin = bool(own & theirs or theirs & _CLASS_WORDS)
    return is_kin and bool((own - theirs) & SIDE_MASKS) and not theirs & SIDE_MASKS


def _several(root: Folder, option: str, kinds: list[list[File]], pairs: list[_Pair]) -> DataError:
    every = dict.fromkeys(file for pair in pairs for file in pair[:2])
    patterns, choices = [], []
    for files in kinds[:8]:
        own = dict.fromkeys(files)
        patterns.append(pattern_for(list(own), (file for file in every if file not in own)))
        choices.append((f"for {files[0]} and its like", {option: patterns[-1]}))
    if option == "images":
        choices.append(("if each folder is a class", {"task": CLASSIFICATION}))
    return refusal(root.path, f"the {option} could be any of {listed(patterns)}", *choices)


def _describe(
    found: Labelling, pairs: Sequence[_Pair], images: Sequence[File], masks: Collection[File]
) -> None:
    by_image = {pair.image: pair.mask for pair in pairs}
    found.labels = {file: by_image[file] for file in images if file in by_image}
    image, mask = next(iter(found.labels.items()))
    found.layout = f"images with masks, such as {image} with {mask}"
    paired = {*by_image, *by_image.values()}
    used = {file for kind in {kind for pair in pairs for kind in pair.kinds} for file in kind.every}
    places = {(file.folder, file in masks) for file in paired}
    for file in (file for file in images if file not in paired):
        if file in used or (file not in masks and (file.folder, False) in places):
            lacks = "image" if file in masks else "mask"
            found.skipped[file] = f"{file.path}: it has no {lacks}"
        else:
            found.unused[file] = "another kind of mask" if file in masks else "without a mask"
