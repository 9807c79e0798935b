"""The options that say how to read a data set, and the errors that name them."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np

from plait.core import options
from plait.core.errors import DataError, InvalidArgument

CLASSIFICATION, SEGMENTATION = "classification", "segmentation"
MULTILABEL, REGRESSION = "multilabel", "regression"
TARGETS = {
    CLASSIFICATION: "one label for each image",
    MULTILABEL: "tags",
    REGRESSION: "measurements",
    SEGMENTATION: "masks",
}
TASKS = tuple(TARGETS)
PIXEL_ORDERS = "interleaved", "planes", "rows", "columns"
# As a value of `splits`, `group_column` or `ignore`, it turns off what would be inferred.
NONE = "none"
# Far above any real data set; it keeps a damaged label from sizing a huge model.
MAX_LABEL = 999_999
MAX_TAGS = 20_000
_MOST_CHOICES = 8

# What a user may want, and the options that give it.
Choice: TypeAlias = tuple[str, Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Options:
    """None means not given. docs/data.md explains each."""

    task: str | None = None
    images: str | None = None
    masks: str | None = None
    labels: str | None = None
    exclude: tuple[str, ...] | None = None
    splits: str | None = None
    class_level: int | None = None
    file_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    encoding: str | None = None
    ignore: tuple[str, ...] | None = None
    mask_values: tuple[str, ...] | None = None
    pixel_order: str | None = None
    more_columns: tuple[str, ...] = ()  # The others, if `label_column` was given as a list.

    @staticmethod
    def checked(who: str, given: Mapping[str, Any]) -> Options:
        own = {name: _checked(who, name, x) for name, x in given.items() if x is not None}
        if columns := own.get("label_column"):
            own |= {"label_column": columns[0], "more_columns": columns[1:]}
        found = Options(**own)
        if (found.masks or found.mask_values) and found.task not in (None, SEGMENTATION):
            raise InvalidArgument(f"{who}: task is {found.task!r}, which takes no masks")
        return found

    def given(self) -> dict[str, Any]:
        found = {name: value for name in NAMES if (value := getattr(self, name)) is not None}
        more = self.more_columns
        return found | ({"label_column": (self.label_column, *more)} if more else {})


NAMES = tuple(field.name for field in fields(Options) if field.name != "more_columns")


def _checked(who: str, name: str, value: Any) -> Any:
    if name in ("task", "pixel_order"):
        return options.choice(who, name, value, TASKS if name == "task" else PIXEL_ORDERS)
    if name == "class_level":
        return options.integer(who, name, value)
    if name == "ignore" and value is False:
        return (NONE,)
    if name in ("exclude", "ignore", "mask_values", "label_column"):
        values = value if isinstance(value, list | tuple) else [value]
        texts = tuple(_text(who, name, x, may_be_empty=name == "ignore") for x in values)
        return texts or ((NONE,) if name == "ignore" else None)
    text = _text(who, name, value)
    if name == "encoding":
        try:
            "a".encode(text)
        except (LookupError, UnicodeError):
            raise InvalidArgument(
                f"{who}: encoding is {text!r}; it must be one such as 'cp1252' or 'gbk'"
            ) from None
    return text


def _text(who: str, name: str, value: Any, may_be_empty: bool = False) -> str:
    is_fit = isinstance(value, str | int | np.integer | os.PathLike) and not isinstance(value, bool)
    if not is_fit or "\0" in str(value) or not (str(value) or may_be_empty):
        raise InvalidArgument(f"{who}: {name} is {value!r}; it must be a name or a number")
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


class UnmatchedError(DataError):
    """An option names something that the data set lacks."""

    def __init__(self, origin: object, name: str, value: object, what: str) -> None:
        super().__init__(f"{origin}: {spelled({name: value})} matches no {what}")
        self.name = name


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelled(chosen: Mapping[str, Any]) -> str:
    """For Python, and in brackets for the shell: task="segmentation" (--task segmentation)."""

    def python(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(python, value))}]"
        is_number = re.fullmatch(r"0|-?[1-9][0-9]*", str(value))
        return str(value) if is_number else json.dumps(value, ensure_ascii=False)

    flags = [
        f"{flag(name)} {shlex.quote(str(each))}"
        for name, value in chosen.items()
        for each in (value if isinstance(value, list | tuple) else [value])
    ]
    keywords = ", ".join(f"{name}={python(value)}" for name, value in chosen.items())
    return f"{keywords} ({' '.join(flags)})"


def advice(choices: Iterable[Choice]) -> str:
    every = [f"{wish}, pass {spelled(chosen)}" for wish, chosen in choices]
    text = "; ".join(every[:_MOST_CHOICES]) + "; and so on" * (len(every) > _MOST_CHOICES)
    return text and f". {text[0].upper()}{text[1:]}"


def refusal(origin: object, cause: str, *choices: Choice) -> DataError:
    return DataError(f"{origin}: {cause}{advice(choices)}")
