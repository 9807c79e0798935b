"""A folder of images for each class."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import CLASSIFICATION, Choice, Options, refusal
from plait.data.readers import words
from plait.data.readers.inventory import File, Folder
from plait.data.readers.reading import Labelling
from plait.data.readers.words import TRAIN, is_date, is_made_of

FOLDERS = "folders"
# The names of the folders from the root down to one, without the names of splits.
Route: TypeAlias = tuple[str, ...]
# Unlike "all" or "disk", these names are hardly a class, even beside class folders.
_SURE_HOLDERS = {"images", "imgs", "jpegimages", "data", "dataset"}
_CLASS_WORDS = {"class", "label", "grade", "stage", "level", "type", "category"}
_WRAPPED_SHARE, _FEW_STRAYS, _FEW_CLASSES = 0.9, 2, 10
AS_CLASSES: Choice = "to take them as classes", {"task": CLASSIFICATION}


def read(
    root: Folder, images: Sequence[File], options: Options, known: Collection[str]
) -> Labelling:
    """`known` has a trained model's classes. The result has no labels if there are no classes."""
    counts = Counter(file.folder for file in images)
    has_splits = len({folder.split for folder in counts} - {None}) > 1
    every = dict(_routes(root, (), has_splits))
    routes = {folder: every.get(folder, folder.route) for folder in counts}
    by_split = defaultdict[str | None, Counter[Route]](Counter)
    for folder, count in counts.items():
        by_split[folder.split][routes[folder]] += count
    levels = {split: _level(own, options.class_level) for split, own in by_split.items()}
    # The training split decides the classes, since another split may have only one of them.
    order = sorted(levels, key=lambda split: (not levels[split][0], split != TRAIN, bool(split)))
    main, level = levels[order[0]] if order else ({}, 0)
    classes = set(main.values())
    named = {x for route in routes.values() for x in route}.intersection(known)
    if known and not classes <= set(known) and len(named) > 1:
        classes, main = named, {}
    names, wrappers = {}, {name for route in main for name in route} - classes
    start = _shared_start(routes.values()) if main else 0
    for folder, route in routes.items():
        if main and folder.split == order[0]:
            names[folder] = main.get(route)
        else:
            own, depth = levels[folder.split][0].get(route), levels[folder.split][1]
            own = None if own in wrappers or depth <= min(start, level - 1) else own
            if not (folder.split and own in classes):
                own = next((x for x in route[min(start, level - 1) :] if x in classes), own)
            names[folder] = own
    found = Labelling("class folders", {"labels": FOLDERS})
    found.labels = {file: name for file in images if (name := names[file.folder])}
    if main and options.labels != FOLDERS and not options.class_level:
        found.problem = _doubt(root, main, level, by_split[order[0]], options)
        found.problem = found.problem or _unmatched_pairs(root, found, options)
    return found


def _shared_start(routes: Collection[Route]) -> int:
    """How many leading folders all the routes share."""
    same = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*routes, strict=False))
    return len(list(same))


def _routes(folder: Folder, above: Route, has_splits: bool) -> Iterator[tuple[Folder, Route]]:
    yield folder, above
    both = _split_and_class(folder) if has_splits else {}
    for below in folder.folders:
        name = both.get(below, None if below.is_split else below.name)
        yield from _routes(below, above if name is None else (*above, name), has_splits)


def _split_and_class(parent: Folder) -> dict[Folder, str]:
    """The classes of folders named for both a split and a class, such as train_cats."""
    by_split = defaultdict[str, dict[Folder, str]](dict)
    for below in parent.filled:
        if below.split and words.split_in(below.name) == below.split:
            by_split[below.split][below] = _rest(below.name)
    return {
        below: name
        for own in by_split.values()
        if len(set(own.values())) > 1
        and all(x and not x.isdigit() and _kinds([x]) for x in own.values())
        for below, name in own.items()
    }


def _rest(name: str) -> str:
    pattern = "|".join(sorted(words.SPLITS, key=len, reverse=True))
    return re.sub(rf"(?i)^({pattern})[-_ .]*|[-_ .]+({pattern})$", "", name)


def is_plain(found: Labelling) -> bool:
    """Whether the folders' names do not look like classes, so that other labels go first."""
    classes = set(found.labels.values())
    return len(classes) < 2 or all(is_made_of(name, words.PLAIN) for name in classes)


def _level(counts: Counter[Route], asked: int | None) -> tuple[dict[Route, str], int]:
    """Each route's class, and the level of the class folders, below any that only wrap them."""
    routes, depth = list(counts), (asked or 1) - 1
    while not asked and (inner := _unwrapped(routes, depth, counts)):
        routes, depth = inner, depth + 1
    found = {route: route[depth] for route in routes if len(route) > depth}
    # A folder with the same classes in it is a copy or a sample of the set.
    below = _below(routes, depth)
    copies = {
        x for x, own in below.items() if len(own) > 1 and x not in own and own <= below.keys()
    }
    found = {route: name for route, name in found.items() if asked or name not in copies}
    # A lone folder such as "images" is no class.
    if not asked and len(names := set(found.values())) == 1 and is_made_of(min(names), words.PLAIN):
        return {}, depth + 1
    return found, depth + 1


def _below(routes: Collection[Route], depth: int) -> dict[str, set[str]]:
    """The folders at this depth, each with those in it."""
    found = defaultdict[str, set[str]](set)
    for route in (route for route in routes if len(route) > depth):
        found[route[depth]].update(route[depth + 1 : depth + 2])
    return found


def _kinds(names: Collection[str]) -> set[str]:
    """The names that could be classes."""
    return {name for name in names if not is_date(name) and not is_made_of(name, words.PLAIN)}


def _unwrapped(routes: Sequence[Route], depth: int, counts: Counter[Route]) -> list[Route]:
    """The routes that go on, if the folders at this depth only wrap the classes."""
    below, sizes = _below(routes, depth), Counter[str | None]()
    for route in routes:
        sizes[route[depth] if len(route) > depth else None] += counts[route]
    deep = {name for name, own in below.items() if own}
    holders = {name for name in deep if is_made_of(name, words.HOLDERS | words.PIECES)}
    rest = [name for name in below if name not in holders]
    if len(below) == 1:
        inner = sum(counts[route] for route in routes if len(route) > depth + 1)
        wrappers = deep if 2 * inner >= sizes[next(iter(below))] else set()
    elif holders and not any(below[name] for name in _kinds(rest)):
        strays = sum(sizes[name] for name in _kinds(rest))
        has_several = len({x for name in holders for x in below[name]}) > 1
        is_named = all(words.letters(name) & _SURE_HOLDERS for name in holders)
        is_most = has_several and is_named and sum(sizes[name] for name in holders) > strays
        wrappers = holders if is_most or not strays else set()
    else:
        deep = {name for name in deep if not is_made_of(name, words.ASIDES)}
        strays = sum(sizes[name] for name in below if name not in deep and _kinds([name]))
        is_most = len(deep) == 1 and sizes[min(deep)] > _WRAPPED_SHARE * (sizes[min(deep)] + strays)
        is_wrapper = is_most and strays <= _FEW_STRAYS and len(below[min(deep)]) > 1
        wrappers = deep if is_wrapper else set()
    return [route for route in routes if len(route) > depth and route[depth] in wrappers]


def _doubt(
    root: Folder, names: dict[Route, str], level: int, counts: Counter[Route], options: Options
) -> DataError | None:
    """A sign that these folders are not the classes."""
    if options.task == CLASSIFICATION:
        return None
    below = _below(names, level - 1)
    if inner := _inner_classes(below, names, counts):
        is_split = any(map(words.is_bare, below))
        return refusal(
            root.path,
            f"the classes could be {listed(below)}, or the folders in those, {listed(inner)}",
            ("for the first", {"class_level": level}),
            ("for the second", {"splits": FOLDERS} if is_split else {"class_level": level + 1}),
        )
    classes = listed(below)
    if len(below) > 1 and all(_is_piece(name) for name in below):
        cause = f"its images have no labels: {classes} are named like parts of a set, not classes"
        return refusal(root.path, cause, AS_CLASSES)
    odd = [name for name in below if _is_odd(name) and name not in (options.ignore or ())]
    if odd and len(below) > len(odd) + 1:
        cause = f"{listed(odd)} may be a class, or images that have no labels"
        return refusal(root.path, cause, AS_CLASSES, ("to leave those out", {"exclude": odd}))
    return None


def _unmatched_pairs(root: Folder, found: Labelling, options: Options) -> DataError | None:
    """A doubt if folders such as rgb and depth have files of the same names, but no masks."""
    holders = {name for name in found.classes if is_made_of(name, words.SURE_IMAGES)}
    if holders and options.task != CLASSIFICATION:
        own = {file.stem for file, name in found.labels.items() if name in holders}
        others = {file.stem for file, name in found.labels.items() if name not in holders}
        if 2 * len(own & others) > len(own):
            cause = f"the files of {listed(found.classes)} pair by name, but none look like masks"
            return refusal(root.path, cause, AS_CLASSES)
    return None


def _inner_classes(
    below: dict[str, set[str]], names: dict[Route, str], counts: Counter[Route]
) -> list[str]:
    """The folders one level down, if those could be the classes just as well."""
    is_numbered, every = any(map(_has_digits, below)), {x for own in below.values() for x in own}

    def is_class(name: str) -> bool:
        """In a class such as "cat", numbered folders are cases or videos, and not classes."""
        is_counted = name.isdigit() and "0" in every and len(every) <= _FEW_CLASSES
        return is_numbered or not _has_digits(name) or is_counted or is_made_of(name, _CLASS_WORDS)

    kinds = {name: set(filter(is_class, _kinds(own))) for name, own in below.items()}
    inner, sizes = Counter(x for own in kinds.values() for x in own), Counter[str]()
    for route, name in names.items():
        sizes[name] += counts[route]
    deep = [name for name, own in below.items() if own]
    is_shared = sum(2 * count > len(below) for count in inner.values()) > 1
    is_for_cases = is_numbered and all(kinds.values()) and 2 * len(inner) <= inner.total()
    is_index = all(len(x) == 1 and {y[0] for y in own} == {x} for x, own in below.items())
    is_wrapper = len(deep) == 1 and (
        4 * sizes[deep[0]] > 3 * sizes.total() or words.is_bare(deep[0])
    )
    is_likely = is_shared or is_for_cases or is_index or is_wrapper
    return sorted(inner) if is_likely and len(below) > 1 < len(inner) else []


def _has_digits(name: str) -> bool:
    return any(map(str.isdigit, name))


def _is_piece(name: str) -> bool:
    """Such as "images_2" or "masks". "part 2" and "label 2" may well be classes."""
    own = words.letters(name)
    is_class = own in ({"part"}, {"label"})
    return is_made_of(name, words.HOLDERS | words.PIECES | words.MASKS) and not is_class


def _is_odd(name: str) -> bool:
    """Whether it suggests unlabelled images or a split. "train" and "valid" may be true classes."""
    is_split = words.is_bare(name) and words.folded(name) not in ("train", "valid")
    return is_split or is_made_of(name, words.UNLABELLED)
