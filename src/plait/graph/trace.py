"""Recording a function's operators as a graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeAlias

from plait.core import options
from plait.core.arrays import as_array, strides_of
from plait.core.errors import Error, InvalidArgument
from plait.core.layout import order_of
from plait.graph.nodes import Dataflow, Node, Op, Recipe, Type, Value
from plait.graph.state import State

_active: ContextVar[Trace | None] = ContextVar("trace", default=None)
active = _active.get
# For mixed precision: casts a public operator's inputs, given the operator's name.
Converter: TypeAlias = Callable[[str, Sequence[Value]], Sequence[Value]]


class ArrayCopy(NamedTuple):
    """A plain array given to an operator, the state that holds its copy, and the calling code."""

    source: Any
    state: State
    code: CodeType
    offset: int


class Reads(Protocol):
    """What a traced function has read from outside its arguments."""

    # If set, the function is traced twice, and this error is raised if the two traces differ.
    doubt: Error | None

    def is_current(self) -> bool:
        """Whether another trace would record the same nodes."""

    def refresh(self) -> None:
        """Brings the copies of arrays up to date."""

    def cause(self) -> str | None:
        """The name of something that has changed."""


class Trace:
    """The nodes recorded so far, and the state that they read and replace.

    State becomes extra inputs of the graph, after the declared ones. So does any plain array
    that the function uses, as a copy made while tracing.
    """

    # Whether the nodes come from a graph whose arguments have been checked already.
    is_expanding = False
    # Whether the graph that is being expanded will run on a GPU.
    is_for_a_gpu = False
    # Whether a miss in a plan cache began this trace. Other ranks may then not be tracing.
    is_for_a_cache = False
    # How the batch is spread over ranks, if it is.
    spread: Any = None
    # If set, it is called in place of each word of the vocabulary, with its name and arguments.
    listener: Callable[[str, Sequence[Any], Mapping[str, Any]], Any] | None = None

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.captured: dict[State, Value] = {}
        self.copies: list[ArrayCopy] | None = None  # A list only while `nn.following` watches.
        self.followed: list[Reads] = []
        self.trained: Container[State] = ()  # The parameters that a step will update.
        self.label = ""
        self.forward: Node | None = None
        self.layer: str | None = None
        self.converter: Converter | None = None
        self.dequantized: dict[Value, Any] = {}  # See `scaled`.
        self.makers: dict[Value, Node] = {}  # Only while a graph is expanded.
        self._replaced: dict[State, Value] = {}

    def input(self, kind: Type) -> Value:
        self.inputs.append(Value(*kind, self))
        return self.inputs[-1]

    def value_of(self, source: Any, who: str) -> Value:
        """The value that stands for a value, a state or an array."""
        if isinstance(source, Value):
            if source.trace is not self:
                raise escaped(source, who)
            return source
        if not isinstance(source, State):
            given, array = source, as_array(source, who)
            source = State(array, order=order_of(strides_of(array)))
            if self.copies is not None:
                self.copies.append(ArrayCopy(given, source, *_caller()))
        if source not in self.captured:
            self.captured[source] = Value(source.shape, source.dtype, self)
        return self._replaced.get(source, self.captured[source])

    def add(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        outputs = tuple(
            Value(options.shape(op.name, "the result's shape", shape), dtype, self)
            for shape, dtype in op.infer(*inputs)
        )
        label, layer = self.label or op.name, self.forward.layer if self.forward else self.layer
        self.nodes.append(Node(op, tuple(inputs), outputs, label, self.forward, layer))
        return outputs

    def follow(
        self, recipe: Recipe, inputs: Sequence[Value], keywords: Mapping[str, Value]
    ) -> list[Value]:
        results = recipe.function(recipe.name, *recipe.options, *inputs, **keywords)
        return [results] if isinstance(results, Value) else list(results)

    def assign(self, state: State, value: Value) -> None:
        """Makes `value` the state's contents: for later nodes, and after the run."""
        assert isinstance(state, State)
        assert self.value_of(state, "assign").type == value.type, (state, value)
        self._replaced[state] = value

    @contextmanager
    def setting(self, **attributes: Any) -> Iterator[None]:
        """Gives the trace's attributes other values for the length of a block."""
        outer = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).update(outer)

    def in_layer(self, path: str) -> AbstractContextManager[None]:
        return self.setting(layer=path)

    def converting(self, converter: Converter | None) -> AbstractContextManager[None]:
        return self.setting(converter=converter)

    def rehearsing(self) -> AbstractContextManager[None]:
        """All assignments in this block are forgotten at its end."""
        return self.setting(_replaced=dict(self._replaced))

    def replacing(self, values: Mapping[Any, Value]) -> AbstractContextManager[None]:
        """In this block each state reads as its given value, and assignments to it do not last."""
        return self._replacing(values)

    @contextmanager
    def _replacing(self, values: Mapping[Any, Value]) -> Iterator[None]:
        outer = {state: self._replaced[state] for state in values if state in self._replaced}
        self._replaced.update(values)
        try:
            yield
        finally:
            for state in values:
                del self._replaced[state]
            self._replaced.update(outer)

    @contextmanager
    def at_the_earliest(self) -> Iterator[None]:
        """This block's nodes move up to right after the last node that they need."""
        start = len(self.nodes)
        yield
        block = self.nodes[start:]
        needed = {value for node in block for value in node.inputs}
        del self.nodes[start:]
        makers = (n for n in reversed(range(start)) if not needed.isdisjoint(self.nodes[n].outputs))
        place = next(makers, -1) + 1
        self.nodes[place:place] = block

    @property
    def updated(self) -> tuple[State, ...]:
        return tuple(self._replaced)

    def graph(self, outputs: Sequence[Value]) -> Dataflow:
        updates = tuple((self.captured[state], new) for state, new in self._replaced.items())
        inputs = (*self.inputs, *self.captured.values())
        return Dataflow(inputs, tuple(self.nodes), tuple(outputs), updates).pruned()


def _caller() -> tuple[CodeType, int]:
    """The code that called the current operator, and the bytecode offset of that call."""
    frame = inspect.currentframe()
    assert frame is not None
    inside = "plait.graph.", "plait.ops"
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(inside):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


@contextmanager
def tracing(trace: Trace | None = None) -> Iterator[Trace]:
    """Operators called inside this block record nodes and compute nothing."""
    trace = trace or Trace()
    token = _active.set(trace)
    try:
        yield trace
    finally:
        _active.reset(token)


def current() -> Trace:
    trace = active()
    assert trace is not None, "no function is being traced"
    return trace


def record_all(op: Op, *inputs: Any) -> tuple[Value, ...]:
    """Adds a node to the current trace, and returns its results."""
    trace = current()
    return trace.add(op, [trace.value_of(source, op.name) for source in inputs])


def record(op: Op, *inputs: Any) -> Value:
    """Adds a node to the current trace, and returns its first result."""
    return record_all(op, *inputs)[0]


def escaped(value: Value, who: str) -> InvalidArgument:
    return InvalidArgument(
        f"{who}: {value!r} comes from another traced function; a value exists only while the "
        "function that made it is traced"
    )
