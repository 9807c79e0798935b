"""What the columns of a table hold: splits, groups, and which kind of label."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import (
    CLASSIFICATION,
    MULTILABEL,
    NONE,
    REGRESSION,
    Choice,
    Options,
    refusal,
)
from plait.data.readers import words
from plait.data.readers.cells import Row

LABELS = (
    "label", "labels", "class", "class name", "classname", "category", "target", "class id",
    "classid",
)  # fmt: skip
INDICES = "", "id", "index", "unnamed 0", "row", "no"
_SPLITS = "split", "set", "subset", "usage"
# Columns of yes and no, with the split of each.
_FLAGS = {
    **dict.fromkeys(("is valid", "is val", "is validation"), (words.VALIDATION, words.TRAIN)),
    **dict.fromkeys(("is train", "is training"), (words.TRAIN, words.TEST)),
    "is test": (words.TEST, words.TRAIN),
}
YES_OR_NO = {
    "1": True,
    "true": True,
    "yes": True,
    **dict.fromkeys(("0", "-1", "false", "no"), False),
}
_GROUPS = {"patient", "lesion", "participant", "subject"}
_CLASS_WORDS = {"label", "labels", "class", "category", "id", "code", "type", "kind"}
_MEASURES = {
    *("age", "boneage", "count", "score", "price", "weight", "height", "length", "size", "area"),
    *("angle", "depth", "mass", "value", "amount", "percent", "year", "number", "num", "total"),
}
_FEW_CLASSES = 10
_NO_VALUE = re.compile(r"NaN|nan|NULL|#?N/A|n/a|#[A-Z/0]+[!?]|")
_AS_CLASSES: Choice = "for a class of each value", {"task": CLASSIFICATION}


class UnlabelledError(DataError):
    """The table has samples but no labels, like a competition's test file."""


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text) is not None


def is_missing(label: str) -> bool:
    return _NO_VALUE.fullmatch(label) is not None


def as_label(text: str) -> str:
    """A spreadsheet may write the class 3 as 3.0 or 3,00, and NumPy as 3.000e+00."""
    is_plain = text.isascii() and text.isdigit()
    if not is_plain and is_number(text) and (n := float(text.replace(",", "."))).is_integer():
        return str(int(n))
    return words.tidy(text)


def plain(title: str) -> str:
    return " ".join(words.words(title))


def titled(header: Sequence[str], names: Sequence[str], but: Collection[int] = ()) -> int | None:
    titles = list(map(plain, header))
    found = (n for name in names for n, title in enumerate(titles) if title == name)
    return next((n for n in found if n not in but), None)


def called(header: Sequence[str], width: int, name: str) -> int | None:
    """The column that an option names: by its title, or by its number, from 1."""
    if name in header:
        return header.index(name)
    if plain(name) and (column := titled(header, [plain(name)])) is not None:
        return column
    return int(name) - 1 if re.fullmatch("[0-9]{1,9}", name) and 0 < int(name) <= width else None


def split_column(header: Sequence[str], rows: Sequence[Row], but: int | None = None) -> int | None:
    if (column := titled(header, (*_SPLITS, *_FLAGS))) is not None:
        return column
    for column in range(len(rows[0].cells) if rows else 0):
        is_splits = column != but and all(words.is_bare(row.cells[column]) for row in rows)
        if is_splits and len({words.split_in(row.cells[column]) for row in rows}) > 1:
            return column
    return None


def split_of(path: Path, title: str, row: Row, column: int) -> str:
    cell = row.cells[column]
    if plain(title) in _FLAGS and (is_set := YES_OR_NO.get(as_label(cell).lower())) is not None:
        return _FLAGS[plain(title)][not is_set]
    if split := words.split_in(cell):
        return split
    cause = f"line {row.line} has the split {cell!r}; use train, val or test"
    raise refusal(path, cause, ("to go without the given splits", {"splits": NONE}))


def group_column(header: Sequence[str], rows: Sequence[Row]) -> int | None:
    """One that numbers patients or the like. Of several, the one with the largest groups."""
    found = {}
    for n, title in enumerate(header):
        own, values = words.letters(title), {row.cells[n] for row in rows} - {""}
        is_numbered = "id" in own or all(re.search(r"\d", value) for value in values)
        if own & _GROUPS and own <= {*_GROUPS, "id", "no", "number"} and is_numbered:
            found[n] = len(values)
    return min((n for n in found if found[n] > 2), key=found.__getitem__, default=None)


def are_classes(labels: Collection[str], title: str) -> bool:
    """Whether they are a few values that recur."""
    count = len(set(labels))
    return 1 < count <= 0.6 * len(labels) and task_of(labels, title) == CLASSIFICATION


def task_of(labels: Collection[str], title: str) -> str:
    distinct = {label for label in labels if not is_missing(label)}
    if distinct and all(map(is_number, distinct)):
        return REGRESSION if _are_measured(distinct, len(labels), title) else CLASSIFICATION
    return MULTILABEL if tags_in(distinct) else CLASSIFICATION


def _are_measured(distinct: Collection[str], rows: int, title: str) -> bool:
    if not all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in distinct):
        return True
    own, values = words.letters(title), set(map(int, distinct))
    is_most, is_many = 2 * len(values) > rows > 5, len(values) > _FEW_CLASSES
    if own & _MEASURES and not own & _CLASS_WORDS:
        return is_most or is_many
    is_counting = min(values) <= 1 and max(values) - min(values) < 2 * len(values)
    return not is_counting and (is_most or (is_many and not own & _CLASS_WORDS))


def tags_in(distinct: Collection[str]) -> list[str]:
    """The tags, if the labels combine some. "sea lion" and "tench, Tinca tinca" do not."""
    for separator in r"\s*[|;,]\s*", r"\s+":
        sets = [frozenset(re.split(separator, label.strip("[]"))) for label in distinct]
        counts, several = (
            Counter(tag for own in sets for tag in own),
            [x for x in sets if len(x) > 1],
        )
        alone = {tag for own in sets if len(own) == 1 for tag in own}
        # Names of classes may share a word. Tags also come alone, or in any order and number.
        is_free = len(set(sets)) < len(sets) or (
            len(sets) > len(counts) and len(set(map(len, sets))) > 2
        )
        recurring = sum(any(counts[tag] > 1 for tag in own) for own in several)
        is_listed = separator != r"\s+" and 2 * recurring > len(several) and bool(alone)
        if several and (
            is_free or is_listed or 4 * sum(x <= alone for x in several) > len(several)
        ):
            return sorted(tag.strip("'\"") for tag in counts)
    return []


def untrainable(origin: object, task: str, what: str, *choices: Choice) -> DataError:
    kind = "multi-label" if task == MULTILABEL else task
    cause = f'{what}, so this is a {kind} set (task="{task}"), which Plait cannot train yet'
    return refusal(origin, cause, *choices)


def class_names(
    path: Path, title: str, rows: Sequence[Row], column: int, options: Options
) -> list[str]:
    """Each row's. A gap, a slip of the pen, a set of tags or a measurement is not a class."""
    names = [as_label(row.cells[column]) for row in rows]
    kept = [
        (row.line, x) for row, x in zip(rows, names, strict=True) if x not in (options.ignore or ())
    ]
    distinct = {name: line for line, name in reversed(kept)}
    in_turn = sorted(distinct, key=distinct.__getitem__)
    for name in filter(is_missing, in_turn):
        cause = f"line {distinct[name]} has no label" + f", only {name!r}" * bool(name)
        raise refusal(path, cause, ("to leave out such rows", {"ignore": name}))
    if options.task == CLASSIFICATION:
        return names
    texts = [(line, name) for line, name in kept if not is_number(name)]
    if len(kept) > 9 and len(texts) == 1:
        cause = f"line {texts[0][0]} has the label {texts[0][1]!r}, and all others numbers"
        raise refusal(path, cause, ("to leave it out", {"ignore": texts[0][1]}), _AS_CLASSES)
    if (task := task_of([name for _, name in kept], title)) != CLASSIFICATION:
        what = (
            f"combines the tags {listed(tags_in(distinct))}"
            if task == MULTILABEL
            else f"has measurements, such as {listed(in_turn[:3])}"
        )
        raise untrainable(path, task, f"column {title} {what}", _AS_CLASSES)
    spelling = dict[str, str]()
    for name in in_turn:
        # Single letters may well be classes in both cases.
        bare = unicodedata.normalize("NFKC", name).strip(". \0")
        if (first := spelling.setdefault(bare.casefold() if len(bare) > 1 else bare, name)) != name:
            cause = (
                f"line {distinct[name]} has the label {name!r} and an earlier one {first!r}; spell "
                "each class one way"
            )
            raise refusal(path, cause, _AS_CLASSES)
    return names
