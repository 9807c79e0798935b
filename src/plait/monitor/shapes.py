"""What each kind of event must hold before the page may rely on it."""

import re
from typing import Any

from plait.train.storage.run_folder import SPLITS

_IMAGE = re.compile(r"data:image/(png|jpeg);base64,[A-Za-z0-9+/]+=*")
# A shape is a type, a set of allowed texts, a pattern, a tuple of alternatives, a list of one
# shape for all items, or a dict of fields. A field whose name ends in "?" is optional,
# and one named ... stands for all.
_SPLIT = set(SPLITS)
_FIGURE = float, {"nan", "inf", "-inf"}
_SHAPES: dict[str, dict[str, Any]] = {
    "run": {
        "state": {"running", "finished", "interrupted", "failed"},
        **dict.fromkeys(("format?", "steps?", "epochs?"), int),
        "facts?": [str],
        "options?": {...: (str, float)},
        **dict.fromkeys(("message?", "data path?"), str),
    },
    "epoch": {"epoch": int, "best": int, "loss": _FIGURE},
    "data": {"text": str},
    "samples": {"split": _SPLIT},
    "text": {"name": str, "text": str},
    "images": {"name": str, "images": [{"data": _IMAGE, "caption": str, "group?": int}]},
    "confusion": {
        "classes": [str],
        "numbers?": [int],
        "counts": [[int]],
        "totals": [int],
        "pairs?": [{"numbers": [int], "names": [str], "count": int, "share": float}],
        "left_out": int,
    },
    "scores": {
        "row": str,
        "by": str,
        "columns": [str],
        "left_out": int,
        "rows": [{"number": int, "name": str, "figures": [(*_FIGURE, type(None))]}],
    },
    "plots": {
        "plots": [
            {"title": str, "across": str, "up": str, "of_shares?": bool, "diagonal?": bool}
            | {"curves": [{"name": str, "x": [float], "y": [float]}]}
        ]
    },
    "model": {
        "other_seconds": float,
        "samples?": int,
        "layers": [
            {"name": str, "kind": str, "shape": [int], "inputs": [int], "seconds": float}
            | {"parameters?": int}
        ],
    },
    "statistics": {
        "parameters": [
            {"name": str, "weights": [_FIGURE], "gradients?": [_FIGURE], "update?": _FIGURE}
        ]
    },
}
_LABELS = {"step": int, "split?": _SPLIT, "epoch?": int, "note?": str}
_COMMON = {"kind": set(_SHAPES), "time": float, **_LABELS}
_LISTING = _LABELS | {
    "total": int,
    "maps?": bool,
    "root?": str,
    "pictures": {...: _IMAGE},
    "rows": [
        {"sample": int, "name": str, "told": str, "said": str, "wrong": bool, "cells": [[int]]}
        | {"hash?": str}
    ],
}


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, dict) and ... in shape:
        return isinstance(value, dict) and _fits(list(value.values()), [shape[...]])
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            (key.endswith("?") and value.get(key[:-1]) is None)
            or _fits(value.get(key.rstrip("?")), own)
            for key, own in shape.items()
        )
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(part, shape[0]) for part in value)
    if isinstance(shape, tuple):
        return any(_fits(value, own) for own in shape)
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    if isinstance(shape, re.Pattern):
        return isinstance(value, str) and bool(shape.fullmatch(value))
    return type(value) in ((int, float) if shape is float else (shape,))


def is_listing(content: Any) -> bool:
    return _fits(content, _LISTING)


def checked(event: dict[str, Any]) -> dict[str, Any] | None:
    """The event with only the known fields of its kind, or None if one of them is wrong."""
    if not (_fits(event, _COMMON) and _fits(event, shape := _SHAPES[event["kind"]])):
        return None
    keys = (key.rstrip("?") for key in _COMMON | shape)
    return {key: event[key] for key in keys if event.get(key) is not None}
