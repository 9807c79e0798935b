"""The flags that say how to read a data set, which `train`, `evaluate` and `data` share."""

import functools
import re
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from plait.core.errors import InvalidArgument
from plait.core.notices import printable
from plait.data.options import PIXEL_ORDERS, Options
from plait.data.options import TASKS as READINGS
from plait.data.pixels.bands import ALPHAS
from plait.train.tasks import TASKS

SizeOption = Annotated[
    str | None, typer.Option(metavar="SIDE|HxW", help="The size that images are resized to.")
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Also replace a file that this command did not make.")
]
# Each flag's type, what its value is, and its help.
_FLAGS: dict[str, tuple[Any, str, str]] = {
    "task": (str, "TASK", f"One of: {', '.join(sorted({*TASKS, *READINGS}))}."),
    "images": (str, "PATTERN", "Only these files are samples."),
    "masks": (str, "PATTERN", "These files are the masks: a folder, or a piece of their names."),
    "labels": (str, "PATTERN", "The table that has the labels; or folders, or names."),
    "exclude": (list[str], "PATTERN", "Files to leave out."),
    "splits": (str, "PATTERN", "A list of a split, to use with its fellows; or folders, or none."),
    "class_level": (int, "N", "The classes are the folders at this depth, splits not counted."),
    "file_column": (str, "COLUMN", "The column with the files, by its title or number."),
    "label_column": (str, "COLUMN", "The column with the labels, by its title or number."),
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


class Flags:
    """`options` are for the layout, `task` is the trainer's, and the others are for the pixels."""

    def __init__(self, who: str, given: dict[str, Any]) -> None:
        given = dict.fromkeys(_FLAGS) | given
        self.alpha, self.channels = given.pop("alpha"), given.pop("channels")
        crop = given.pop("crop")
        self.crop = None if crop is None else _crop(who, crop)
        self.task = given["task"] if given["task"] in TASKS else None
        given["task"] = TASKS[self.task].reads_as if self.task else given["task"]
        self.options = Options.checked(who, {name: x for name, x in given.items() if x != []})


def _crop(who: str, text: str) -> bool | float:
    if text in (_BARE_CROP, "none"):
        return text == _BARE_CROP
    try:
        return float(text)
    except ValueError:
        raise InvalidArgument(f"{who}: --crop is {text!r}; it must be a share, or none") from None


def size_from(who: str, text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(-?\d{1,9})(?:\s*[x\u00d7*,]\s*(\d{1,9}))?\s*", text.lower())
    if not match:
        raise InvalidArgument(f"{who}: --size is {text!r}; it must be such as 224, or 192x256")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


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
        def is_bare(n: int) -> bool:
            following = "".join(args[n + 1 : n + 2])
            return args[n] == "--crop" and not re.fullmatch(r"[0-9.]+|none", following)

        filled = [f"--crop={_BARE_CROP}" if is_bare(n) else word for n, word in enumerate(args)]
        try:
            return super().parse_args(ctx, filled)
        except Exception as error:  # It may repeat names of files that the shell has filled in.
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = printable(message)
            raise
