"""What the readers of ONNX's operators share.

A reader is a function that records one node. It takes the node's inputs by position, and its
attributes as keywords, so its signature lists the attributes that are supported. A constant input
is a NumPy array. A reader whose first parameter is `site` gets the node's `NodeContext` there.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from plait.core.errors import InvalidArgument
from plait.graph.nodes import Value
from plait.graph.trace import current

F = TypeVar("F", bound=Callable[..., Any])


class NodeContext(NamedTuple):
    """`outputs` is the node's number of outputs. `random` is a Dropout node's random layer."""

    title: str
    opset: int
    outputs: int
    training: bool
    random: Any


class Reader(NamedTuple):
    """`static` has the positions of the inputs that decide shapes, and so must be constants."""

    function: Callable[..., Any]
    takes_site: bool
    attributes: Collection[str]
    static: Collection[int]
    choices: Mapping[str, Collection[Any]]  # The values that some attributes may have.


class Readers(dict[str, Reader]):
    """A module's readers, by operator. Calling the table gives a decorator that adds a reader."""

    def __call__(
        self,
        *names: str,
        static: Collection[int] = (),
        extra: Collection[str] = (),
        **choices: Collection[Any],
    ) -> Callable[[F], F]:
        """`extra` names the attributes that the function takes through its `**` parameter."""

        def add(function: F) -> F:
            parameters = inspect.signature(function).parameters
            keywords = [name for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY]
            reader = Reader(function, "site" in parameters, {*keywords, *extra}, static, choices)
            self.update(dict.fromkeys(names, reader))
            return function

        return add

    def plain(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        """Adds readers that have no attributes, whatever keywords their functions take."""
        for name, function in functions.items():
            self[name] = Reader(function, False, (), (), {})


def traced(x: Any) -> Value:
    """With this, arithmetic on a constant or a parameter is recorded like any other."""
    return current().value_of(x, "onnx")


def axis_of(axis: Any, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgument(f"the axis is {axis}, and the tensor has {rank}")
    return int(axis % rank)


def integers(values: Any) -> list[int]:
    return [int(value) for value in values]


def along(x: Any, axis: int, part: slice | None) -> Any:
    return x[(slice(None),) * axis + (part,)]
