"""What the readers of ONNX's operators share.

A reader takes a `NodeContext`, then the node's inputs, and its attributes as keywords. Its
signature is thus the list of the attributes that are supported. A constant input is a NumPy array.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from plait.core.errors import InvalidArgument

F = TypeVar("F", bound=Callable[..., Any])


class NodeContext(NamedTuple):
    """`outputs` counts the node's. A node that draws numbers has a `random` of its own."""

    opset: int
    outputs: int
    training: bool
    random: Any


class Reader(NamedTuple):
    """`static` has the positions of the inputs that decide shapes, and so must be constants."""

    function: Callable[..., Any]
    static: Collection[int]
    choices: Mapping[str, Collection[str]]


class Readers(dict[str, Reader]):
    """A module's readers, by operator. Calling it gives the decorator that adds one."""

    def __call__(
        self, *names: str, static: Collection[int] = (), **choices: Collection[str]
    ) -> Callable[[F], F]:
        def add(function: F) -> F:
            self.update(dict.fromkeys(names, Reader(function, static, choices)))
            return function

        return add


def axis_of(axis: Any, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgument(f"the axis is {axis}, and the tensor has {rank}")
    return int(axis % rank)


def integers(values: Any) -> list[int]:
    return [int(value) for value in values]


def along(x: Any, axis: int, part: slice) -> Any:
    return x[(slice(None),) * axis + (part,)]
