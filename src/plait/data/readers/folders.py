"""A folder of images for each class."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import TypeAlias

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import CLASSIFICATION, Choice, Options, refusal
from plait.data.readers import words
from plait.data.readers.inventory import File, Folder
from plait.data.readers.reading import Labelling
from plait.data.readers.words import TRAIN, is_date, is_made_of

FOLDERS = "folders"
# The names down to a folder, but for those of splits.
Route: TypeAlias = tuple[str, ...]
_WRAPPED_SHARE, _FEW_STRAYS = 0.9, 2
_AS_THEY_ARE: Choice = "to take them as classes", {"task": CLASSIFICATION}


def read(
    root: Folder, images: Sequence[File], options: Options, known: Collection[str]
) -> Labelling:
    """`known` has a trained model's classes. The result has no labels if there are no classes."""
    counts = Counter(file.folder for file in images)
    routes = {folder: tuple(x.name for x in folder.line() if not x.is_split) for folder in counts}
    by_split = defaultdict[str | None, Counter[Route]](Counter)
    for folder, count in counts.items():
        by_split[folder.split][routes[folder]] += count
    levels = {split: _level(own, options.class_level) for split, own in by_split.items()}
    # The training images tell the classes, since another split may be left with one of them.
    order = sorted(levels, key=lambda split: (not levels[split][0], split != TRAIN, bool(split)))
    main, level = levels[order[0]] if order else ({}, 0)
    classes = set(main.values())
    named = {x for route in routes.values() for x in route}.intersection(known)
    if known and not classes <= set(known) and len(named) > 1:
        classes, main = named, {}
    names = {}
    for folder, route in routes.items():
        if main and folder.split == order[0]:
            names[folder] = main.get(route)
        else:
            own = levels[folder.split][0].get(route)
            is_class = bool(folder.split) and own in classes
            names[folder] = own if is_class else next((x for x in route if x in classes), own)
    found = Labelling("class folders", {"labels": FOLDERS})
    found.labels = {file: name for file in images if (name := names[file.folder])}
    if main and options.labels != FOLDERS and not options.class_level:
        found.problem = _doubt(root, main, level, by_split[order[0]], options.task)
    return found


def is_plain(found: Labelling) -> bool:
    """Whether the folders' names do not look like classes, so that other labels go first."""
    classes = set(found.labels.values())
    return len(classes) < 2 or all(is_made_of(name, words.PLAIN) for name in classes)


def _level(counts: Counter[Route], asked: int | None) -> tuple[dict[Route, str], int]:
    """Each route's class, found below the folders that only wrap them; and the level of those."""
    routes, depth = list(counts), (asked or 1) - 1
    while not asked and (inner := _unwrapped(routes, depth, counts)):
        routes, depth = inner, depth + 1
    found = {route: route[depth] for route in routes if len(route) > depth}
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
    """Those that could be classes."""
    return {name for name in names if not is_date(name) and not is_made_of(name, words.PLAIN)}


def _unwrapped(routes: Sequence[Route], depth: int, counts: Counter[Route]) -> list[Route]:
    """The routes that go on, if the folders at this depth only wrap the classes."""
    below, sizes = _below(routes, depth), Counter[str | None]()
    for route in routes:
        sizes[route[depth] if len(route) > depth else None] += counts[route]
    deep = [name for name, own in below.items() if own]
    holders = [name for name in deep if is_made_of(name, words.HOLDERS | words.PIECES)]
    rest = [name for name in below if name not in holders]
    if len(below) == 1:
        inner = sum(counts[route] for route in routes if len(route) > depth + 1)
        wrappers = deep if 2 * inner >= sizes[next(iter(below))] else []
    elif holders and not any(below[name] for name in _kinds(rest)):
        strays = sum(sizes[name] for name in _kinds(rest))
        has_several = len({x for name in holders for x in below[name]}) > 1
        is_most = has_several and sum(sizes[name] for name in holders) > strays
        wrappers = holders if is_most or not strays else []
    else:
        deep = [name for name in deep if not is_made_of(name, words.ASIDES)]
        strays = sum(sizes[name] for name in below if name not in deep and _kinds([name]))
        is_most = len(deep) == 1 and sizes[deep[0]] > _WRAPPED_SHARE * (sizes[deep[0]] + strays)
        wrappers = deep if is_most and strays <= _FEW_STRAYS and len(below[deep[0]]) > 1 else []
    return [route for route in routes if len(route) > depth and route[depth] in wrappers]


def _doubt(
    root: Folder, names: dict[Route, str], level: int, counts: Counter[Route], task: str | None
) -> DataError | None:
    """A sign that these folders are not the classes."""
    if task == CLASSIFICATION:
        return None
    below = _below(names, level - 1)
    classes, inner = listed(below), Counter(x for own in below.values() for x in _kinds(own))
    deep = [name for name, own in below.items() if len(_kinds(own)) > 1]
    shared = [name for name, count in inner.items() if 2 * count > len(below) > 1]
    # Numbered folders in a class that has a name are its cases or videos.
    if not any(map(_has_digits, below)):
        shared = [name for name in shared if not _has_digits(name)]
    is_index = all(len(x) == 1 and own and {y[0] for y in own} == {x} for x, own in below.items())
    sizes = Counter[str]()
    for route, name in names.items():
        sizes[name] += counts[route]
    is_wrapper = len(deep) == 1 < len(below) and (
        2 * sizes[deep[0]] > sizes.total() and sum(map(bool, below.values())) == 1
    )
    if len(shared) > 1 or (is_index and len(below) > 1) or is_wrapper:
        return refusal(
            root.path,
            f"the classes could be {classes}, or the folders in those, {listed(inner)}",
            ("for the first", {"class_level": level}),
            ("for the second", {"class_level": level + 1}),
        )
    if len(below) > 1 and all(_is_piece(name) for name in below):
        cause = f"its images have no labels: {classes} are named like parts of a set, not classes"
        return refusal(root.path, cause, _AS_THEY_ARE)
    odd = [name for name in below if _is_odd(name)]
    if odd and len(below) > len(odd) + 1:
        cause = f"{listed(odd)} may be a class, or images that have no labels"
        return refusal(root.path, cause, _AS_THEY_ARE, ("to leave those out", {"exclude": odd}))
    return None


def _has_digits(name: str) -> bool:
    return any(map(str.isdigit, name))


def _is_piece(name: str) -> bool:
    """Such as "images_2" or "masks". A machine's "part 2" may well be a class."""
    own = words.letters(name)
    is_machine_part = own == {"part"}
    return is_made_of(name, words.HOLDERS | words.PIECES | words.MASKS) and not is_machine_part


def _is_odd(name: str) -> bool:
    """A vehicle may be a train, and a ticket valid."""
    is_split = words.is_bare(name) and words.folded(name) not in ("train", "valid")
    return is_split or is_made_of(name, words.UNLABELLED)
