"""Operators written in NumPy. They run in Python, between stretches of a plan's compiled code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.core import options
from plait.core.arrays import Array
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument, Unsupported
from plait.core.layout import dense_strides
from plait.core.spec import Spec
from plait.graph import trace, views
from plait.graph.blend import Into
from plait.graph.call import call_all, places
from plait.graph.kinds import Host, wide
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import record_all
from plait.ops.checks import Blend, Tensor, type_of


@dataclass(frozen=True)
class _Numpy(Host):
    title: str
    types: tuple[Type, ...]

    @property
    def name(self) -> str:
        return self.title

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.types

    def deliver(self, role: str, returned: Sequence[Any], outputs: Sequence[Array]) -> None:
        for n, (given, output) in enumerate(zip(returned, outputs, strict=True)):
            array = np.asarray(given)
            is_real = array.dtype in FLOATS or array.dtype.kind in "biu"
            if array.shape != output.shape or not is_real:
                found = "None" if given is None else f"{array.dtype} {array.shape}"
                raise self.refuse(f"{role} {n} is {found}; it must be numbers of {output.shape}")
            if array.dtype in FLOATS and output.dtype not in FLOATS:
                raise self.refuse(f"{role} {n} is {array.dtype}; it must be {output.dtype}")
            output[...] = array

    def several(self, who: str, returned: Any, count: int, each: str) -> Sequence[Any]:
        found = returned if isinstance(returned, tuple | list) else [returned]
        if len(found) != count:
            raise self.refuse(
                f"{who} returned {len(found)} arrays; it must return {count}, one for each {each}"
            )
        return found


def _copies(arrays: Sequence[Array]) -> list[Array]:
    """The user's code may keep or change what it is given, and the plan's memory is reused."""
    return [array.copy(order="K") for array in arrays]


@dataclass(frozen=True)
class _NumpyForward(_Numpy):
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        returned = self.forward(*_copies(inputs))
        self.deliver("result", self.several("forward", returned, len(outputs), "result"), outputs)

    @property
    def has_gradient(self) -> bool:
        return self.backward is not None

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        if self.backward is None:
            raise Unsupported(f"{self.name}: it has no backward function, so it has no gradient")
        given = [
            views.full(y.shape, 0, y.dtype) if dy is None else dy
            for y, dy in zip(node.outputs, grads, strict=True)
            if y.dtype in FLOATS
        ]
        types = tuple(x.type for x in node.inputs if x.dtype in FLOATS)
        op = _NumpyBackward(f"{self.title}_backward", types, self.backward, self.types)
        found = iter(record_all(op, *node.outputs, *given, *node.inputs))
        return [next(found) if x.dtype in FLOATS else None for x in node.inputs]


@dataclass(frozen=True)
class _NumpyBackward(_Numpy):
    backward: Callable[..., Any]
    results: tuple[Type, ...]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        supply = iter(_copies(inputs))
        y = tuple(next(supply) for _ in self.results)
        dy = tuple(next(supply) if result.dtype in FLOATS else None for result in self.results)
        x = list(supply)
        returned = self.backward(*((y, dy) if len(y) > 1 else (y[0], dy[0])), *x)
        grads = zip(self.several("backward", returned, len(x), "input"), x, strict=True)
        floats = [np.zeros_like(a) if g is None else g for g, a in grads if a.dtype in FLOATS]
        self.deliver("the gradient of float input", floats, outputs)


def _types(who: str, rule: Callable[..., Any], inputs: Sequence[Type]) -> tuple[Type, ...]:
    found = rule(*(Spec(shape, dtype, dense_strides(shape)) for shape, dtype in inputs))
    is_several = isinstance(found, tuple | list) and any(
        isinstance(part, Spec | tuple | list) for part in found
    )
    return tuple(
        Type(part.shape, part.dtype)
        if isinstance(part, Spec)
        else Type(options.shape(who, "the shape rule's result", part), inputs[0].dtype)
        for part in (found if is_several else [found])
    )


def custom_op(
    shape: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
) -> Callable[..., Any]:
    """An operator made of NumPy functions, which works wherever a built-in one does.

    - `shape(*specs)` gives the result's `plait.Spec`, or its shape if it has the first input's
      type; or a tuple of those for several results.
    - `forward(*inputs)` gives the result, or a tuple of them.
    - `backward(y, dy, *inputs)` gives the gradient of each input, or None for one that has none.
      With several results, y and dy are tuples.
    """
    for role, function in ("shape", shape), ("forward", forward), ("backward", backward):
        if not callable(function) and (role != "backward" or function is not None):
            raise InvalidArgument(f"custom_op: {role} is {function!r}; it must be a function")
    who = getattr(forward, "__name__", "custom_op") if name is None else name
    if not isinstance(who, str):
        raise InvalidArgument(f"custom_op: name is {name!r}; it must be text")

    # The functions become part of a cache key. A partial is hashable even if its callable is not.
    functions = functools.partial(forward), backward and functools.partial(backward)

    def operator(*inputs: Tensor, out: Any = None, blend: Blend = None) -> Any:
        if not inputs:
            raise InvalidArgument(f"{who}: it needs at least one input")
        if (now := trace.active()) and now.converter:
            # Under mixed precision it gets float32: NumPy would round at every 16-bit step.
            with now.converting(None):
                return operator(*(wide(now.value_of(x, who)) for x in inputs), out=out, blend=blend)
        types = _types(who, shape, [type_of(who, x) for x in inputs])
        into = places(who, out, [blend] * len(types)) if len(types) > 1 else [Into(out, blend)]
        results = call_all(_NumpyForward(who, types, *functions), inputs, into)
        return tuple(results) if len(types) > 1 else results[0]

    return operator
