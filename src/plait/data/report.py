"""Telling how a data set was read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.notices import listed, printable
from plait.core.tables import amount, table
from plait.data.options import CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION
from plait.data.preprocessing import Preprocessing
from plait.data.readers.reading import UNRELATED
from plait.data.source import Origin
from plait.data.split import Split

_MOST_LINES, _MOST_NAMES, _MOST_CLASSES, _BRIEF_CLASSES = 20, 3, 200, 10
_MASKS_AT_ONCE = 64
_FIGURES: dict[str, Any] = {"least": np.min, "mean": np.mean, "most": np.max, "deviation": np.std}


def facts(
    splits: Mapping[str, Split],
    task: str | None,
    classes: Sequence[str],
    how: Preprocessing,
    ignored: int | None,
    source: Origin | None,
) -> dict[str, Any]:
    train, counts = splits["train"], dict[str, Array]()
    for name, split in splits.items():
        if task == MULTILABEL:
            counts[name] = np.count_nonzero(_rows(split), 0)
        elif task in (CLASSIFICATION, SEGMENTATION):
            labels = _labels(source, name, split)
            counts[name] = np.bincount(labels[labels != ignored], minlength=len(classes))
    found: dict[str, Any] = {
        "layout": source.reading.layout if source else "arrays",
        "task": task,
        "splits": {name: len(split) for name, split in splits.items()},
        "classes": list(classes),
        "counts": {n: dict(zip(classes, x.tolist(), strict=False)) for n, x in counts.items()},
        "shape": list(train.images.shape[1:]),
        "crop": how.crop,
        "white": how.white,
        "patch": list(how.size or ()) if how.tiled else None,
    }
    if task == REGRESSION:
        found["values"] = {name: _values(split, classes) for name, split in splits.items()}
    if source is None:
        return found
    division, pools = source.division, source.pools
    sizes = sorted((x for pool in pools.by_split.values() for x in pool.sizes), key=math.prod)
    return found | {
        "held_out": division.is_held_out,
        "trained_on": division.trained_on,
        "grouped_by": source.reading.grouped_by,
        "ignored": list(pools.ignored),
        "sizes": {"smallest": sizes[0], "median": sizes[len(sizes) // 2], "largest": sizes[-1]},
        "copies": division.copies,
        "copies_with_other_labels": division.conflicts,
        "unscored": division.unscored,
        "unused": {reason: files for reason, files in source.reading.unused.items() if files},
        "skipped": list(source.skipped),
    }


def _rows(split: Split) -> Array:
    return np.asarray(split.labels).reshape(len(split), -1)


def _values(split: Split, names: Sequence[str]) -> dict[str, dict[str, float]]:
    columns = zip(names, _rows(split).T.astype(np.float64), strict=True)
    return {name: {title: float(f(x)) for title, f in _FIGURES.items()} for name, x in columns}


def _labels(source: Origin | None, name: str, split: Split) -> Array:
    """The label of each image or, with masks, those that each image shows."""
    members = source and source.division.members.get(name)
    if split.labels.ndim == 1:
        return np.asarray(split.labels)
    if members and members[0].targets.present and members[1].sum() == len(split):
        return np.concatenate([members[0].targets.present[n] for n in np.flatnonzero(members[1])])
    batches = (split.labels[n : n + _MASKS_AT_ONCE] for n in range(0, len(split), _MASKS_AT_ONCE))
    return np.concatenate([np.unique(mask) for batch in batches for mask in batch])


def text(found: dict[str, Any]) -> str:
    names, splits = found["classes"], found["splits"]
    if found["task"] == REGRESSION:
        rows = [["value", "split", *_FIGURES]] + [
            [name, split, *map(amount, found["values"][split][name].values())]
            for name in names[:_MOST_CLASSES]
            for split in splits
        ]
    else:
        title = {SEGMENTATION: "images with class", MULTILABEL: "tag"}.get(found["task"], "class")
        shown, by_split = names[:_MOST_CLASSES] if found["task"] else [], found["counts"].values()
        rows = [[title, *splits], *([x, *(f"{own[x]:,}" for own in by_split)] for x in shown)]
    more = [f"and {len(names) - _MOST_CLASSES:,} more classes"] * (len(names) > _MOST_CLASSES)
    counts = table(rows, left=1 + (found["task"] == REGRESSION)) if found["task"] else ""
    details = list(_remarks(found, is_whole=True))
    heading, rest = (list(map(printable, own)) for own in (_heading(found), [*more, *details]))
    return "\n".join([*heading, "", counts, *[""] * bool(details), *rest])


def brief(found: dict[str, Any]) -> str:
    """What `plait train` prints. It omits what loading has already logged."""
    if found["task"] == REGRESSION:
        ranges = found["values"]["train"].items()
        told = [f"{name} ({amount(x['least'])} to {amount(x['most'])})" for name, x in ranges]
        start = "values"
    else:
        told = [f"{name} ({count:,})" for name, count in found["counts"]["train"].items()]
        start = f"{len(told):,} {'tags' if found['task'] == MULTILABEL else 'classes'}"
    lines = [*_heading(found), f"{start}: {listed(told, _BRIEF_CLASSES)}"]
    extras = {
        "copies": sum(len(own) - 1 for own in found.get("copies", ())),
        "unused files": sum(map(len, found.get("unused", {}).values())),
        "unreadable or unpaired files": len(found.get("skipped", ())),
    }
    if told := [f"{what}: {count:,}" for what, count in extras.items() if count]:
        lines.append(f"{'; '.join(told)}. `plait data` names them")
    return "\n".join(map(printable, lines))


def _heading(found: dict[str, Any]) -> list[str]:
    splits = ", ".join(
        f"{count:,} {name}"
        + " (held out)" * (name == "validation" and found.get("held_out", False))
        for name, count in found["splits"].items()
    )
    groups = f", grouped by {found['grouped_by']}" if found.get("grouped_by") else ""
    if count := found.get("trained_on"):
        groups += f"; {count:,} more are not scored, since the weights have trained on them"
    sizes = dict.fromkeys(f"{h}x{w}" for h, w in found.get("sizes", {}).values())
    own = " to ".join(dict.fromkeys([*list(sizes)[:1], *list(sizes)[-1:]]))
    view = "the whole frame" if found["crop"] is None else f"the middle {found['crop']:.0%}"
    white = "no set range" if found["white"] is None else f"white at {found['white']:g}"
    shape = f"{'x'.join(map(str, found['shape']))}, {view}, {white}"
    if found["patch"]:
        patch = "x".join(map(str, found["patch"]))
        shape = f"{found['shape'][0]} channels at full size, in patches of {patch}, {white}"
        own = own or "x".join(map(str, found["shape"][1:]))
    lines = [
        f"{found['task'] or 'targets of your own'}, from {found['layout']}",
        f"images: {splits}{groups}",
        f"size: {own}, read as {shape}" if own else f"size: {shape}",
    ]
    if ignored := found.get("ignored"):
        lines.append(f"ignored in the masks: {listed(ignored)}")
    return lines


def _some(lines: Sequence[str], start: str) -> Iterator[str]:
    yield from (f"{start} {line}" for line in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        yield f"{start} {len(lines) - _MOST_LINES:,} more, which `plait data --json` names"


def _remarks(found: dict[str, Any], is_whole: bool) -> Iterator[str]:
    """Lines on files that are left out, and on copies. `is_whole` includes the harmless cases."""
    for reason, files in found.get("unused", {}).items():
        if files and (is_whole or reason not in (UNRELATED, "excluded", "not asked for")):
            # One file of each folder goes first, so that the short list shows every folder.
            firsts = list({file.rpartition("/")[0]: file for file in reversed(files)}.values())
            names = listed(dict.fromkeys([*firsts[::-1], *files]), 2 * _MOST_NAMES)
            yield f"unused {names}: {reason}, so {'they are' if files[1:] else 'it is'} left out"
    if skipped := found.get("skipped"):
        yield from _some(skipped, "skipped")
        yield f"skipped {len(skipped):,} {'file' if len(skipped) == 1 else 'files'} in all"
    yield from _some(found.get("unscored", ()), "left out of the score:")
    conflicts = found.get("copies_with_other_labels", [])
    yield from _some([listed(x, _MOST_NAMES) for x in conflicts], "copies with different labels:")
    if is_whole:
        known = {own[0] for own in conflicts}
        others = [own for own in found.get("copies", ()) if own[0] not in known]
        yield from _some([listed(own, _MOST_NAMES) for own in others], "copies:")


def notices(source: Origin) -> list[str]:
    """What a user must hear even without asking."""
    found = {
        "unused": source.reading.unused,
        "skipped": source.skipped,
        "unscored": source.division.unscored,
        "copies_with_other_labels": source.division.conflicts,
    }
    return list(map(printable, _remarks(found, is_whole=False)))
