"""The base of layers that hold nothing but one operator's options."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from plait.core.dtypes import FLOAT32
from plait.core.interrupts import contained
from plait.graph.nodes import Type
from plait.graph.trace import tracing
from plait.nn.module import Module
from plait.ops.checks import Tensor
from plait.runtime.plan import check_arity


@dataclass(eq=False)
class Plain(Module):
    """Calls `operator`, with the fields as its keywords."""

    operator: ClassVar[Callable[..., Any]]

    def forward(self, *inputs: Tensor) -> Any:
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        check_arity(type(self).__name__, type(self).operator, *inputs, **options)
        return type(self).operator(*inputs, **options)


class Pointwise(Plain):
    """It takes one input of any shape, so a trial on a scalar checks its options at once."""

    @contained
    def __post_init__(self) -> None:
        with tracing() as trace:
            self.forward(trace.input(Type((), FLOAT32)))
