"""Classes in the names of files, such as cat.1.jpg or great_pyrenees_10.jpg."""

import re
from collections import Counter
from collections.abc import Sequence

from plait.core.notices import listed
from plait.data.options import Options, UnmatchedError, refusal
from plait.data.readers import words
from plait.data.readers.inventory import File, Folder
from plait.data.readers.reading import Labelling

NAMES = "names"
_NUMBERED = re.compile(r"([^\W\d_]\D*?)[\W_]*\d+[\W_\d]*|[\W_\d]*\d[\W_]*([^\W\d_]\D*)")
# Of the training images, this share must have a class; and a class has this many, on average.
_LABELLED_SHARE, _LEAST_SIZE = 0.9, 2


def pieces_of(file: File) -> list[str]:
    return re.findall(r"[^\W_]+", words.tidy(file.stem))


def read(root: Folder, images: Sequence[File], options: Options) -> Labelling:
    """The result has no labels unless the names look like classes, or the options ask for them."""
    found = Labelling("the classes in the files' names", {"labels": NAMES})
    is_asked = options.labels == NAMES
    if is_asked and options.label_column:
        found.labels = by_piece(root, images, "label_column", options.label_column)
        return found
    matches = ((file, _NUMBERED.fullmatch(words.tidy(file.stem))) for file in images)
    labels = {file: match[1] or match[2] for file, match in matches if match}
    labels = _without_common_words(labels)
    trained = [file for file in images if file.folder.split == words.TRAIN]
    trained = trained or [file for file in images if not file.folder.split] or list(images)
    counts = Counter(labels[file] for file in trained if file in labels)
    is_likely = counts.total() >= max(_LABELLED_SHARE * len(trained), _LEAST_SIZE * len(counts))
    if is_asked or (len(counts) > 1 and is_likely):
        found.labels = labels
    if is_asked and not labels:
        cause = "the names are not a class and a number"
        found.problem = refusal(root.path, cause, *piece_choices(images))
    return found


def _without_common_words(labels: dict[File, str]) -> dict[File, str]:
    """Drops words such as the "img" of "img_cat". A name of only such words is no class."""
    pieces = {label: re.split(r"([\W_]+)", label.strip("-_. ()")) for label in set(labels.values())}
    splits = {split for label in pieces if (split := words.split_in(label))}
    plain = words.DEVICES.union(words.SPLITS if len(splits) > 1 else ())
    pieces = {label: own for label, own in pieces.items() if not words.letters(label) <= plain}
    for end, cut in (0, slice(2)), (-1, slice(-2, None)):
        while pieces and all(
            len(own) > 1 and own[end].casefold() in plain for own in pieces.values()
        ):
            for own in pieces.values():
                del own[cut]
    names = {label: "".join(own) for label, own in pieces.items()}
    return {file: names[label] for file, label in labels.items() if label in names}


def by_piece(root: Folder, images: Sequence[File], option: str, number: str) -> dict[File, str]:
    """Each name's piece of that number, from 1."""
    n = int(number) if re.fullmatch("[0-9]{1,9}", number) else 0
    found = {file: own[n - 1] for file in images if 0 < n <= len(own := pieces_of(file))}
    if not found:
        raise UnmatchedError(root.path, option, number, "piece of the files' names")
    return found


def piece_choices(images: Sequence[File]) -> list[tuple[str, dict[str, object]]]:
    """For names such as 25_0_1_2017.jpg, the pieces that have few values."""
    found = []
    for n, own in enumerate(zip(*map(pieces_of, images), strict=False), 1):
        if 1 < len(values := words.in_order(own)) <= len(own) / 2:
            wish = f"for the classes {listed(values, 3)} in the files' names"
            found.append((wish, {"labels": NAMES, "label_column": n}))
    return found
