"""Telling classes from what else a column of labels may hold: gaps, slips, tags or measurements."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import CLASSIFICATION, MULTILABEL, REGRESSION, Choice, Options, refusal
from plait.data.readers import words
from plait.data.readers.cells import Row

YES_OR_NO = {
    **dict.fromkeys(("1", "true", "yes"), True),
    **dict.fromkeys(("0", "-1", "false", "no"), False),
}
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
_WITH_UNIT = re.compile(rf"({_NUMBER}) ?(%|°\w?|[^\W\d]{{1,3}})")
# An amount with a currency, or with marks between its thousands.
_AMOUNT = re.compile(
    r"[-+\u2212]?([$€£¥₹] ?)?(?:\d+|[1-9]\d{0,2}(?:[.,'\u2019\s]\d{3})+)([.,]\d{1,2}|[.,]\d{4,})?"
    r"(\s?[$€£¥₹])?(?:\s?[^\W\d]{1,3})?"
)
_SURE_MARKS = "|;\u3001\uff1b"
_MARKS = _SURE_MARKS, "+", ",\uff0c", "/&", " "
_QUOTED = "'[^']*'|\"[^\"]*\""
_QUOTED_LIST = re.compile(rf"(?:(?:{_QUOTED})[,;\s]*)+")
_CLASS_WORDS = {"label", "labels", "class", "category", "id", "code", "type", "kind"}
_MEASURES = words.set_of(
    "age boneage count score price weight height length size area angle depth mass value amount "
    "percent year number num total"
)
# Scattered numbers are measurements if there are over 5 under such a title, or over 10 under any.
_FEW_MEASURES, _FEW_CLASSES = 5, 10
_NO_VALUE = re.compile(r"NaN|nan|NULL|#?N/A|n/a|#[A-Z/0]+[!?]|")
AS_CLASSES: Choice = "for a class of each value", {"task": CLASSIFICATION}


def is_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text) is not None


def is_missing(label: str) -> bool:
    return _NO_VALUE.fullmatch(label) is not None


def is_yes_or_no(cell: str) -> bool:
    return not cell or as_label(cell).lower() in YES_OR_NO


def as_label(text: str) -> str:
    """A spreadsheet may write the class 3 as 3.0 or 3,00, and NumPy as 3.000e+00."""
    is_plain = text.isascii() and text.isdigit()
    if not is_plain and is_number(text) and (n := float(text.replace(",", "."))).is_integer():
        return str(int(n))
    return words.tidy(text)


def bare_form(name: str) -> str:
    """What two spellings of one name share. Single letters may well be classes in both cases."""
    bare = unicodedata.normalize("NFKC", name).strip(". \0")
    return bare.casefold() if len(bare) > 1 else bare


def are_classes(labels: Collection[str], title: str) -> bool:
    """Whether they are a few values that recur."""
    return 1 < len(set(labels)) <= 0.6 * len(labels) and task_of(labels, title) == CLASSIFICATION


def task_of(labels: Collection[str], title: str) -> str:
    distinct = {as_label(label) for label in set(labels) if not is_missing(label)}
    measures = list(filter(None, map(_WITH_UNIT.fullmatch, distinct)))
    if len(measures) == len(distinct) > _FEW_MEASURES and len({x[2] for x in measures}) == 1:
        return REGRESSION
    if distinct and all(map(is_number, distinct)):
        return REGRESSION if _are_measured(distinct, len(labels), title) else CLASSIFICATION
    if _are_amounts(distinct, title):
        return REGRESSION
    return MULTILABEL if tags_in(distinct, title) else CLASSIFICATION


def _are_amounts(distinct: Collection[str], title: str) -> bool:
    """By itself 101,205 could be two tags, unlike $1,205 or 1,205.50."""
    found = list(map(_AMOUNT.fullmatch, distinct))
    is_told = bool(words.letters(title) & _MEASURES) or any(x and any(x.groups()) for x in found)
    return len(found) > _FEW_MEASURES and all(found) and is_told


def _are_measured(distinct: Collection[str], rows: int, title: str) -> bool:
    if not all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in distinct):
        return True
    own, numbers = words.letters(title), set(map(int, distinct))
    is_most, is_many = 2 * len(numbers) > rows > 5, len(numbers) > _FEW_CLASSES
    is_counting = min(numbers) <= 1 and max(numbers) - min(numbers) < 2 * len(numbers)
    if own & _MEASURES and not own & _CLASS_WORDS:
        return is_most or is_many or (len(numbers) > _FEW_MEASURES and not is_counting)
    return not is_counting and (is_most or (is_many and not own & _CLASS_WORDS))


def split_tags(label: str, marks: str) -> list[str]:
    is_listed = label[:1] + label[-1:] in ("[]", "()", "{}") and label[-1] not in label[:-1]
    if is_listed and _QUOTED_LIST.fullmatch(label := label[1:-1].strip()):
        return list(filter(None, (as_label(x[1:-1]) for x in re.findall(_QUOTED, label))))
    # A plus at a name's end belongs to it, as in C++ and HER2+.
    between = "|".join(
        r"(?<=[^+])\+(?=\s*\w)" if mark == "+" else re.escape(mark) for mark in marks
    )
    pieces = () if is_missing(label) else re.split(between, label)
    return list(filter(None, (as_label(tag.strip(" '\"")) for tag in pieces)))


def tags_in(distinct: Collection[str], title: str) -> list[str]:
    """The tags, if the labels combine some. "sea lion" and "tench, Tinca tinca" do not."""
    marks = _combining_marks(distinct, title)
    return sorted({tag for x in distinct for tag in split_tags(x, marks)}) if marks else []


def marks_between(distinct: Collection[str], title: str, known: Collection[str]) -> str:
    """What separates the tags, in labels that are said to be tags. `known` are a model's."""
    names = {name.casefold() for name in known}
    for marks in _MARKS if known else ():
        if all(tag.casefold() in names for x in distinct for tag in split_tags(x, marks)):
            return marks
    return _combining_marks(distinct, title) or "".join(_MARKS[:3])


def _combining_marks(distinct: Collection[str], title: str) -> str | None:
    is_listed = any(label.startswith(("[", "(")) for label in distinct)
    is_plural = words.words(title)[-1:] in [("tags",), ("genres",), ("attributes",)]
    for marks in _MARKS:
        orders = [split_tags(label, marks) for label in distinct]
        sets = list(map(frozenset, orders))
        counts = Counter(tag for own in sets for tag in own)
        if not (several := [own for own in sets if len(own) > 1]):
            continue
        recurring = sum(any(counts[tag] > 1 for tag in own) for own in several)
        has_bars = marks == _SURE_MARKS and "|" in "".join(distinct)
        is_marked = recurring > len(several) / 2 or has_bars
        # Even under the title "tags", a space may lie inside one, as in "red car" and "blue sky".
        is_parted = marks != " " or (recurring > 0 and len(set(map(len, sets))) > 1)
        is_told = is_listed or (is_plural and is_parted)
        is_told |= marks != "/&" and all(map(str.isdigit, counts))
        if is_told or (is_marked and marks not in ("/&", " ")) or _combine_freely(orders):
            return marks
    return None


def _combine_freely(orders: Sequence[Sequence[str]]) -> bool:
    """Names of classes may share a word. Tags also come alone, or in any order and number."""
    sets, counts = list(map(frozenset, orders)), Counter(tag for own in orders for tag in own)
    places = {pair for own in orders if len(own) > 1 for pair in enumerate(own)}
    distinct, several = set(sets), [own for own in sets if len(own) > 1]
    alone = {tag for own in sets if len(own) == 1 for tag in own}
    longer = sum(any(own - {tag} in distinct for tag in own) for own in several if len(own) > 2)
    return (
        len(distinct) < len(sets)
        or (min(counts.values()) > 1 and len(places) > len(counts))
        or (len(sets) > len(counts) and len(set(map(len, sets))) > 2)
        or 4 * sum(own <= alone for own in several) > len(several)
        or (longer > 1 and 4 * longer > len(several))
    )


def _are_surely_measured(distinct: Collection[str], title: str) -> bool:
    """Whole numbers may be codes for classes, and so may a few like 1.1 and 1.2."""
    own = words.letters(title)
    if all(label.lstrip("-").isdigit() for label in distinct):
        return bool(own & _MEASURES and not own & _CLASS_WORDS)
    return len(distinct) > _FEW_CLASSES or not own & _CLASS_WORDS


class OtherTaskError(DataError):
    """The labels are plainly those of this `task`, so the files can be read again for it."""

    task = CLASSIFICATION


def other_task(
    origin: object, task: str, what: str, *choices: Choice, is_sure: bool = False
) -> DataError:
    kind = "multi-label" if task == MULTILABEL else task
    cause = f"{what}, so this seems to be a {kind} set"
    error = refusal(origin, cause, ("to read it so", {"task": task}), *choices)
    if is_sure:
        error = OtherTaskError(str(error))
        error.task = task
    return error


def class_names(
    path: Path, title: str, rows: Sequence[Row], column: int, options: Options
) -> list[str]:
    """Each row's class. Refuses gaps, likely typos, sets of tags and measurements."""
    names = [as_label(row.cells[column]) for row in rows]
    ignored = options.ignore or ()
    kept = [(row.line, x) for row, x in zip(rows, names, strict=True) if x not in ignored]
    distinct = {name: line for line, name in reversed(kept)}
    in_turn = sorted(distinct, key=distinct.__getitem__)
    gaps = list(filter(is_missing, in_turn))
    # Among tags, an empty cell means none.
    for name in gaps if gaps and (options.task or task_of(distinct, title) != MULTILABEL) else ():
        cause = f"line {distinct[name]} has no label" + f", only {name!r}" * bool(name)
        raise refusal(path, cause, ("to leave out such rows", {"ignore": name}))
    if options.task:
        return names
    texts = [(line, name) for line, name in kept if not is_number(name)]
    if len(kept) > 9 and len(texts) == 1:
        cause = f"line {texts[0][0]} has the label {texts[0][1]!r}, and all others numbers"
        raise refusal(path, cause, ("to leave it out", {"ignore": texts[0][1]}), AS_CLASSES)
    if (task := task_of([name for _, name in kept], title)) != CLASSIFICATION:
        what = (
            f"combines the tags {listed(tags_in(distinct, title))}"
            if task == MULTILABEL
            else f"has measurements, such as {listed(in_turn[:3])}"
        )
        is_sure = task == MULTILABEL or _are_surely_measured(distinct, title)
        raise other_task(path, task, f"column {title} {what}", AS_CLASSES, is_sure=is_sure)
    spelling = dict[str, str]()
    for name in in_turn:
        if (first := spelling.setdefault(bare_form(name), name)) != name:
            cause = (
                f"line {distinct[name]} has the label {name!r} and an earlier one {first!r}; spell "
                "each class one way"
            )
            raise refusal(path, cause, AS_CLASSES)
    return names
