"""A trace that writes down the words that a model calls."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from plait.core.arrays import Array, as_array
from plait.core.dtypes import as_dtype
from plait.core.errors import Unsupported
from plait.graph.nodes import Op, Type, Value
from plait.graph.state import State
from plait.graph.trace import Trace
from plait.graph.vocabulary import WORDS
from plait.stored import format
from plait.stored.format import Step
from plait.stored.sizes import FreeSize, plain


class PythonCodeError(Unsupported):
    """A part of the model does something that the vocabulary cannot say."""


class _Heard(Value):
    """What the model gets in place of `value`. Its shape may hold `FreeSize`s."""

    __slots__ = ("reference", "value")

    def __init__(self, value: Value, reference: dict[str, Any], recorder: GraphRecorder) -> None:
        super().__init__(value.shape, value.dtype, recorder)
        self.value, self.reference = value, reference
        if recorder.has_free_sizes:
            sizes = (FreeSize(n, recorder, "size", (self, a)) for a, n in enumerate(value.shape))
            self.shape = tuple(sizes)  # type: ignore[arg-type]


class Constants:
    """The arrays that a model's routines use, each once."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._places: dict[object, int] = {}

    def place_of(self, array: Array) -> int:
        place = self._places.setdefault(contents(array), len(self.arrays))
        if place == len(self.arrays):
            self.arrays.append(np.array(array, order="C"))
        return place


def contents(array: Array) -> object:
    return array.shape, array.dtype, array.tobytes()


class GraphRecorder(Trace):
    """`names` has the name of each of the model's states and random layers, by its id.

    Each word is also traced, which checks its arguments and gives its results' shapes.
    """

    def __init__(self, names: Mapping[int, str], constants: Constants, free_sizes: bool) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.listener, self.has_free_sizes = self._call, free_sizes
        self._names, self._constants = names, constants
        self._places: dict[str, int] = {}  # Of steps that need no repeating.
        self._written: dict[int, tuple[FreeSize, Any]] = {}

    def input(self, kind: Type) -> Value:
        place = self._write(format.INPUT, [len(self.inputs)])
        result = _Heard(super().input(kind), {"step": place}, self)
        for axis, n in enumerate(() if self.has_free_sizes else kind.shape):
            self.require(FreeSize(n, self, "size", (result, axis)))
        return result

    def finish(self, returned: Any) -> list[Step]:
        self._write(format.RETURN, [returned])
        return self.steps

    def require(self, size: FreeSize) -> None:
        self._write_once(format.REQUIRE, [size, size.value])

    # Outside a word, each of these is a step. Inside one, it is just a part of that word.

    def add(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        if self.listener:
            raise self._refusal(op.name)
        return super().add(op, inputs)

    def follow(self, recipe: Any, inputs: Any, keywords: Any) -> list[Value]:
        if self.listener:
            raise self._refusal(recipe.name)
        return super().follow(recipe, inputs, keywords)

    def value_of(self, source: Any, who: str) -> Value:
        if not self.listener or isinstance(source, Value):
            return super().value_of(source, who)
        place = self._write(format.READ, [source])
        with self.setting(listener=None):
            return _Heard(self.value_of(source, who), {"step": place}, self)

    def assign(self, state: State, value: Value) -> None:
        if self.listener:
            if id(state) not in self._names:
                raise self._refusal("a write to a tensor that is not in the state dict")
            self._write(format.ASSIGN, [state, value])
        with self.setting(listener=None):
            super().assign(state, _unwrapped(value))

    def rehearsing(self) -> AbstractContextManager[None]:
        return self._block(super().rehearsing(), format.REHEARSE, [])

    def replacing(self, values: Mapping[Any, Value]) -> AbstractContextManager[None]:
        inner = super().replacing({state: _unwrapped(x) for state, x in values.items()})
        return self._block(inner, format.REPLACE, [*values.items()])

    @contextmanager
    def _block(self, inner: AbstractContextManager[None], op: str, given: Any) -> Iterator[None]:
        self._write(op, given)
        with inner:
            yield
        self._write(format.END, [])

    def _call(self, name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        with self.setting(listener=None):
            returned = WORDS[name](*_unwrapped(arguments), **_unwrapped(options))
        place, count = self._write(name, arguments, options), iter(range(format.MAX_STEPS))

        def wrapped(result: Any) -> Any:
            reference = {"step": place} | ({"result": n} if (n := next(count)) else {})
            if type(result) is int:  # A seed, which differs from run to run.
                size = FreeSize(result, self, name, ())
                self._written[id(size)] = size, reference
                return size
            return _Heard(result, reference, self) if isinstance(result, Value) else result

        return _mapped(wrapped, returned)

    def _write(
        self, op: str, arguments: Sequence[Any], options: Mapping[str, Any] | None = None
    ) -> int:
        named = {key: self._entry(x) for key, x in (options or {}).items()}
        self.steps.append(Step(op, list(map(self._entry, arguments)), named, self.layer or ""))
        return len(self.steps) - 1

    def _write_once(self, op: str, arguments: Sequence[Any]) -> int:
        key = json.dumps([op, *map(self._entry, arguments)])
        if key not in self._places:
            self._places[key] = self._write(op, arguments)
        return self._places[key]

    def _entry(self, x: Any) -> Any:
        """An argument, as JSON holds it."""
        if isinstance(x, FreeSize) and x.keeper is self:
            if id(x) not in self._written:
                self._written[id(x)] = x, {"step": self._write_once(x.name, x.operands)}
            return self._written[id(x)][1]
        if id(x) in self._names:
            return {"part": self._names[id(x)]}
        match plain(x):
            case None | bool() | int() | str() as literal:
                return literal
            case float() as number:
                return format.as_literal(number)
            case _Heard() if x.trace is self:
                return x.reference
            case tuple():
                return list(map(self._entry, x))
            case list():
                return {"list": list(map(self._entry, x))}
            case dict():
                return {"dict": list(map(self._entry, x.items()))}
            case slice() | range():
                return {type(x).__name__: self._entry((x.start, x.stop, x.step))}
            case np.dtype() | type():
                return as_dtype(x, "the graph").name
            case State():
                return {"constant": self._constants.place_of(x.value)}
        if x is Ellipsis:
            return {"ellipsis": None}
        if not hasattr(x, "__dlpack__"):
            raise self._refusal(f"an argument of type {type(x).__name__}")
        return {"array": self._constants.place_of(as_array(x, "the graph"))}

    def _refusal(self, what: str) -> PythonCodeError:
        where = f"the layer {self.layer}" if self.layer else "the model's forward"
        return PythonCodeError(f"{where} is Python code ({what})")


def _unwrapped(arguments: Any) -> Any:
    def one(x: Any) -> Any:
        if isinstance(x, slice):
            return slice(*map(plain, (x.start, x.stop, x.step)))
        return x.value if isinstance(x, _Heard | FreeSize) else x

    return _mapped(one, arguments)


def _mapped(function: Any, tree: Any) -> Any:
    """Unlike in `graph.tree`, numbers and None are leaves too."""
    if isinstance(tree, dict):
        return {key: _mapped(function, branch) for key, branch in tree.items()}
    if not isinstance(tree, tuple | list):
        return function(tree)
    branches = [_mapped(function, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
