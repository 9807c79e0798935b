"""A translated stretch of a captured graph: its inputs, its results and its writes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from plait.core.errors import Unsupported
from plait.core.layout import order_of, reach
from plait.core.spec import Spec
from plait.graph.nodes import Type
from plait.graph.trace import tracing
from plait.pytorch.passes import Passes, Result
from plait.pytorch.stand_ins import Contents, StandIn
from plait.pytorch.tensors import check_plain, spec_of
from plait.pytorch.tracer import Tracer
from plait.pytorch.venues import venue_of

_SEED = Type((), np.dtype(np.int64))


def describe(value: Any) -> Hashable:
    """Equal for values that one stretch serves."""
    if isinstance(value, torch.Tensor):
        if type(value) not in _PLAIN or value.layout != torch.strided or value.is_nested:
            return str(type(value))
        keys = torch._C._dispatch_keys(value).raw_repr()  # They tell any wrapping.
        return keys, value.device, value.dtype, value.shape, value.stride(), value.requires_grad
    if isinstance(value, tuple | list):
        return type(value), *map(describe, value)
    if isinstance(value, int | float):
        return repr(value)  # As numbers, 1 and 1.0 would be one key, and NaN a new one each time.
    return value if isinstance(value, Hashable) else object()


_PLAIN = torch.Tensor, torch.nn.Parameter


class StretchBuilder:
    """In its `with` block, stand-ins that it has made can go through its `tracer`."""

    def __enter__(self) -> StretchBuilder:
        self._differentiates = torch.is_grad_enabled()
        with ExitStack() as stack:
            self._trace = stack.enter_context(tracing())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._differentiates))
            self.tracer = Tracer(self._draw, differentiates=self._differentiates, folds=True)
            self._stack = stack.pop_all()
        self._tensors, self._roots = list[Any](), list[Contents]()
        self._given: dict[int, Contents] = {}  # What each input was at first, by its stand-in's id.
        self._seed, self._draws = self._trace.input(_SEED), 0
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _draw(self) -> dict[str, Any]:
        self._draws += 1
        return {"seed": self._seed, "offset": self._draws}

    def input(self, given: Any) -> Any:
        def stand_in(tensor: Any) -> StandIn:
            check_plain(tensor)
            spec = spec_of(tensor)
            own = self.tracer.stand_in(tensor, self._trace.input(Type(spec.shape, spec.dtype)))
            self._tensors.append(tensor)
            self._roots.append(own.contents)
            self._given[id(own)] = own.contents
            return own

        return pytree.tree_map_only(torch.Tensor, stand_in, given)

    def check(self, result: Any) -> None:
        """Refuses at once what would be refused when the result is used."""
        for tensor in pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.tracer.meet(self.tracer.contents(tensor).fake.device)
        if id(result) in self._given and result.contents is not self._given[id(result)]:
            raise Unsupported("it changes an input's shape or strides, or detaches it, in place")

    def finished(self, results: Sequence[Any]) -> TranslatedStretch:
        leaves, structure = pytree.tree_flatten(list(results))
        written = [n for n, own in enumerate(self._roots) if own.writes]
        made = [self._roots[n] for n in written]
        places = {own: n for n, own in enumerate(self._roots)}

        def maker(own: Contents) -> Callable[[list[Any]], Any]:
            """Finds the real tensor among the inputs and the results. Views are PyTorch's own."""
            if own.parent and (again := own.again):
                parent = maker(own.parent)
                return lambda tensors: again(parent(tensors))
            if own not in places:
                places[own] = len(self._roots) + len(made)
                made.append(own)
            place = places[own]
            return lambda tensors: tensors[place]

        makers = [
            maker(self.tracer.contents(x)) if isinstance(x, torch.Tensor) else _constant(x)
            for x in leaves
        ]
        outputs = [
            Result(
                self._trace.value_of(own.read(), "a result"),
                order_of(own.fake.stride()),
                own.fake.dtype,
                n >= len(written) or own.is_written_openly,
            )
            for n, own in enumerate(made)
        ]
        sources = [
            n for n, x in enumerate(self._tensors) if x.requires_grad and self._differentiates
        ]
        specs = list(map(spec_of, self._tensors))
        venue = venue_of(self.tracer.device)
        passes = Passes(self._trace, specs, sources, outputs, venue, draws=bool(self._draws))
        ranges = [_bytes(spec) for spec in specs]
        return TranslatedStretch(passes, written, ranges, makers, structure)


def _constant(value: Any) -> Callable[[list[Any]], Any]:
    return lambda tensors: value


def _bytes(spec: Spec) -> int:
    return reach(spec.shape, spec.strides)[1] * spec.dtype.itemsize


@dataclass(frozen=True)
class TranslatedStretch:
    """The new contents of the `written` inputs come first among the results of `passes`."""

    passes: Passes
    written: Sequence[int]
    lengths: Sequence[int]  # Of the memory that each input spans, in bytes.
    makers: Sequence[Callable[[list[Any]], Any]]
    structure: Any

    def would_miss_a_write(self, tensors: Sequence[Any]) -> bool:
        """Whether an input that it writes to overlaps another."""
        if not self.written:
            return False
        starts = np.array([x.data_ptr() for x in tensors], np.int64)
        ends, own = starts + self.lengths, np.array(self.written)[:, None]
        return bool((((starts[own] < ends) & (starts < ends[own])).sum(1) > 1).any())

    def run(self, tensors: list[Any]) -> list[Any]:
        given = list(tensors)
        if self.passes.differentiates:
            # The backward pass may need the old contents.
            for n in self.written:
                given[n] = (
                    tensors[n]
                    .new_empty_strided(tensors[n].shape, tensors[n].stride())
                    .copy_(tensors[n])
                )
        results = self.passes.run(given)
        for n, result, about in zip(self.written, results, self.passes.results, strict=False):
            with torch.set_grad_enabled(about.may_have_gradient and torch.is_grad_enabled()):
                tensors[n].copy_(result)
        every = [*tensors, *results]
        found: list[Any] = pytree.tree_unflatten(
            [make(every) for make in self.makers], self.structure
        )
        return found
