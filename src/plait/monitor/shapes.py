"""What each kind of event must hold before the page may rely on it."""

import re
from typing import Any

_IMAGE = re.compile(r"data:image/(png|jpeg);base64,[A-Za-z0-9+/]+=*")
# A shape is a type, a set of allowed texts, a pattern, a tuple of alternatives, a list of one
# shape for all items, or a dict of fields. A field whose name ends in "?" is optional.
_FIGURE = float, {"nan", "inf", "-inf"}
_SHAPES: dict[str, dict[str, Any]] = {
    "run": {
        "state": {"running", "finished", "interrupted", "failed"},
        **dict.fromkeys(("format?", "steps?", "epochs?"), int),
        "facts?": [str],
        **dict.fromkeys(("message?", "data path?"), str),
    },
    "text": {"name": str, "text": str},
    "images": {"name": str, "images": [{"data": _IMAGE, "caption": str, "group?": int}]},
    "confusion": {"classes": [str], "counts": [[int]], "totals": [int], "left_out": int},
    "model": {
        "other_seconds": float,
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
_COMMON = {"kind": set(_SHAPES), "step": int, "time": float, "note?": str}


def _fits(value: Any, shape: Any) -> bool:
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


def checked(event: dict[str, Any]) -> dict[str, Any] | None:
    """The event with only the known fields of its kind, or None if one of them is wrong."""
    if not (_fits(event, _COMMON) and _fits(event, shape := _SHAPES[event["kind"]])):
        return None
    keys = (key.rstrip("?") for key in _COMMON | shape)
    return {key: event[key] for key in keys if event.get(key) is not None}
