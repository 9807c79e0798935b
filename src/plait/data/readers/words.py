"""What the names of files, folders and columns say."""

import functools
import re
import unicodedata
from collections.abc import Iterable


def set_of(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("t10k", "test", "testing"), TEST),
}
# These count only where two names differ in nothing else, as imagesTr and imagesTs do.
SHORT_SPLITS = {"tr": TRAIN, "te": TEST, "ts": TEST, "eval": TEST}
# These count only in a name that says nothing else.
_WEAK_SPLITS = set_of("eval evaluation holdout")

IMAGES = set_of(
    "image images img imgs jpegimages pngimages photo photos picture pictures pics input inputs "
    "original originals rgb raw frame frames scan scans slices tiles patches "
    "fotos bilder imagenes imagens immagini"
)
# Unlike "photo" or "raw", these are hardly the name of a class.
SURE_IMAGES = set_of("images img imgs jpegimages pngimages input inputs rgb")
MASKS = set_of(
    "mask masks msk gt gts truth groundtruth seg segs segmentation segmentations segmentationclass "
    "semantic semantics label labels annotation annotations annot anno ann trimap trimaps"
)
# These words mean masks only if the files also look like masks.
_DRAWINGS = set_of(
    "outline outlines contour contours lesion lesions manual target targets roi regions"
)
# Masks that number the objects, or are drawn for people, where another kind has the classes.
SIDE_MASKS = set_of(
    "instance instances inst object objects panoptic color colors colour colours rgb vis viz "
    "visualization overlay preview"
)
# A folder with such a name is a mere container, and no class.
HOLDERS = set_of(
    "image images img imgs jpegimages pngimages data dataset datasets set files all jpg jpeg png "
    "tif tiff"
)
PIECES = set_of("part parts batch fold shard chunk volume vol disk archive")
GUESSES = set_of("pred preds predict predicted prediction predictions submission submissions")
UNLABELLED = GUESSES | set_of("unlabeled unlabelled unsorted inference")
ASIDES = UNLABELLED | set_of("doc docs sample samples example examples figures assets preview meta")
PLAIN = HOLDERS | IMAGES | MASKS | PIECES | ASIDES
# Cameras and programs begin the names of files with these.
DEVICES = IMAGES | set_of(
    "dsc dscn dscf dji pxl gopr mvimg pano vid p pic scan screenshot screen shot capture snapshot "
    "whatsapp wa at am pm copy untitled download unnamed file sample id tile patch slice"
)

_GLUED = re.compile(
    rf"(train|test|val|valid)({'|'.join(sorted({*IMAGES, *MASKS, *HOLDERS, 'val', 'list'}))})"
)


def tidy(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name).strip()


def folded(name: str) -> str:
    return tidy(name).casefold()


def folded_path(text: str) -> str:
    return folded(text).replace("\\", "/")


@functools.lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """The words of a name: train, labels and 2 for "trainLabels_2"."""
    spaced = folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    found: list[str] = []
    for word in re.findall(r"t10k|[^\W\d_]+|\d+", spaced):
        found += glued.groups() if (glued := _GLUED.fullmatch(word)) else [word]
    return tuple(found)


def letters(name: str) -> frozenset[str]:
    """Its words, without numbers."""
    return frozenset(word for word in words(name) if not word.isdigit())


def splits_in(name: str) -> set[str]:
    own = letters(name)
    if own & _WEAK_SPLITS and own - _WEAK_SPLITS <= PLAIN:
        return {TEST}
    return {SPLITS[word] for word in words(name) if word in SPLITS}


def split_in(name: str) -> str | None:
    """The split that a name such as "mnist_train" speaks of. "trainval" is for training."""
    found = splits_in(name)
    return TRAIN if found == {TRAIN, VALIDATION} else found.pop() if len(found) == 1 else None


def without_splits(name: str) -> tuple[str, ...]:
    every = {*SPLITS, *SHORT_SPLITS, *_WEAK_SPLITS}
    return tuple(word for word in words(name) if word not in every)


def is_made_of(name: str, vocabulary: Iterable[str]) -> bool:
    """Whether the name has a word of the vocabulary, and otherwise only numbers and splits."""
    own = letters(name).difference(SPLITS, SHORT_SPLITS)
    return bool(own) and own <= set(vocabulary)


def is_bare(name: str) -> bool:
    """Whether it speaks of nothing but a split, as "train2017" and "Training Images" do."""
    return bool(split_in(name)) and all(
        word in PLAIN or len(word) == 1 for word in letters(name).difference(SPLITS, _WEAK_SPLITS)
    )


def is_drawing(word: str) -> bool:
    """Such as "outlines", or the word for masks in many languages."""
    return word in _DRAWINGS or word.startswith(("mask", "masc", "másc", "masq", "маск"))


def is_date(name: str) -> bool:
    return re.fullmatch(r"(19|20)\d\d([-_. ]?\d\d){0,2}", name) is not None


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Each once: numbers by value, and then the others by their code points."""

    def key(name: str) -> tuple[bool, int, str]:
        is_number = re.fullmatch(r"-?[0-9]{1,18}", name) is not None
        return not is_number, int(name) if is_number else 0, name

    return tuple(sorted(set(names), key=key))
