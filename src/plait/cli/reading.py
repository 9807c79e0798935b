"""The flags that say how to read a data set, which `train`, `evaluate` and `data` share."""

import functools
import re
from collections.abc import Callable, Container
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from plait.core import options
from plait.core.errors import InvalidArgument
from plait.core.notices import printable
from plait.core.outputs import OutputFile
from plait.data.options import NONE, PIXEL_ORDERS, Options
from plait.data.options import TASKS as READINGS
from plait.data.pixels.bands import ALPHAS
from plait.train.tasks import OTHER, TASKS

SizeOption = Annotated[
    str | None, typer.Option(metavar="SIDE|HxW", help="The size that images are resized to.")
]
PatchOption = Annotated[
    str | None,
    typer.Option(metavar="SIDE|HxW", help="Train on patches of images with masks; or none."),
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Also replace a file that this command did not make.")
]
# Each flag's type, what its value is, and its help.
_FLAGS: dict[str, tuple[Any, str, str]] = {
    "task": (str, "TASK", f"One of: {', '.join(sorted({*TASKS, *READINGS} - {OTHER}))}."),
    "images": (str, "PATTERN", "Only these files are samples."),
    "masks": (str, "PATTERN", "These files are the masks: a folder, or a piece of their names."),
    "labels": (str, "PATTERN", "The table that has the labels; or folders, or names."),
    "exclude": (list[str], "PATTERN", "Files to leave out."),
    "splits": (str, "PATTERN", "A list of a split, to use with its fellows; or folders, or none."),
    "class_level": (int, "N", "The classes are the folders at this depth, splits not counted."),
    "file_column": (str, "COLUMN", "The column with the files, by its title or number."),
    "label_column": (list[str], "COLUMN", "A column with labels, by its title or number."),
    "group_column": (str, "COLUMN", "Keep the rows of one value on one side; or folder, or none."),
    "encoding": (str, "NAME", "That of text files which are not UTF-8, such as cp1252."),
    "ignore": (list[str], "VALUE", "A mask's value, or a class, to leave out; or none."),
    "mask_values": (list[str], "VALUE", "A class of the masks. Other values go to the nearest."),
    "pixel_order": (str, "ORDER", f"Of pixels in a row or a run: {', '.join(PIXEL_ORDERS)}."),
    "alpha": (str, "HOW", f"What an image's last band becomes: {', '.join(ALPHAS)}."),
    "crop": (str, "[SHARE]", "Use the middle of each image: this share, or that of the weights."),
    "channels": (int, "N", "The number of channels, such as 1 for grey."),
}
_BARE_CROP = "yes"
STANDARD_OUTPUT = "-"
# For each option whose value may be left out: the form of a value, and what stands in for none.
_OPTIONAL = {
    "--crop": (r"[0-9.]+|none", _BARE_CROP),
    "--csv": (r"(?is)[^-].*\.csv|-", STANDARD_OUTPUT),
    "--average": (r"[0-9.]+", "0.999"),
}


class Flags:
    """`options` are for the layout, `task` is the trainer's, and the others are for the pixels."""

    patch: tuple[int, ...] | str | None = None

    def __init__(self, who: str, given: dict[str, Any]) -> None:
        given = dict.fromkeys(_FLAGS) | given
        self.alpha, self.channels = given.pop("alpha"), given.pop("channels")
        crop = given.pop("crop")
        self.crop = None if crop is None else _crop(who, crop)
        self.task = given["task"] if given["task"] in TASKS.keys() - {OTHER} else None
        given["task"] = TASKS[self.task].reads_as if self.task else given["task"]
        self.options = Options.checked(who, {name: x for name, x in given.items() if x != []})

    @property
    def keywords(self) -> dict[str, Any]:
        """For the functions that take the options of `load`."""
        return self.options.given() | {
            "alpha": self.alpha,
            "channels": self.channels,
            "crop": self.crop,
        }


def _crop(who: str, text: str) -> bool | float:
    if text in (_BARE_CROP, "none"):
        return text == _BARE_CROP
    try:
        return float(text)
    except ValueError:
        raise InvalidArgument(f"{who}: --crop is {text!r}; it must be a share, or none") from None


def size_from(who: str, text: str | None, flag: str = "--size") -> int | tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(-?\d{1,9})(?:\s*[x\u00d7*,]\s*(\d{1,9}))?\s*", text.lower())
    if not match:
        raise InvalidArgument(f"{who}: {flag} is {text!r}; it must be such as 224, or 192x256")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def patch_from(who: str, text: str | None) -> tuple[int, ...] | str | None:
    if text in (None, NONE):
        return text
    return options.integers(who, "--patch", size_from(who, text, "--patch"), 2)


def shares_from(who: str, flag: str, texts: list[str] | None) -> float | dict[str, float] | None:
    """One share for all, or one for each name. They may be such as 0.95, 0,95 or 95%."""
    found = {}
    for text in texts or ():
        name, _, share = text.rpartition("=")
        try:
            found[name] = float(share.rstrip("%").replace(",", ".")) / (100 if "%" in share else 1)
        except ValueError:
            raise InvalidArgument(
                f"{who}: {flag} is {text!r}; it must be such as cat=0.9"
            ) from None
    if "" in found and len(found) > 1:
        raise InvalidArgument(f"{who}: give {flag} once without a name, or each time with one")
    return found.get("", found or None)


def picture_file(who: str, path: Path, overwrite: bool, inputs: Container[str] = ()) -> OutputFile:
    if path.suffix.lower() != ".png":
        raise InvalidArgument(f"{who}: --out is {path}; its name must end in .png")
    return OutputFile(path, who, overwrite=overwrite, inputs=inputs)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the flags in place of the command's parameter `flags`."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        flags = Flags(command.__name__, {name: given.pop(name) for name in _FLAGS})
        command(**given, flags=flags)

    own = [x for x in signature(command).parameters.values() if x.name != "flags"]
    for name, (kind, value, text) in _FLAGS.items():
        option = typer.Option(metavar=value, help=text, rich_help_panel="Reading the data")
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        own.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    run.__signature__ = Signature(own)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return run


class Command(TyperCommand):
    """Typer has no option whose value may be left out, as that of `--crop` may."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def filled_in(word: str, following: str) -> str:
            form, usual = _OPTIONAL.get(word, ("(?s).*", ""))
            return word if re.fullmatch(form, following) else f"{word}={usual}"

        filled = list(map(filled_in, args, [*args[1:], ""]))
        try:
            return super().parse_args(ctx, filled)
        except Exception as error:  # It may repeat names of files that the shell has filled in.
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = printable(message)
            raise
