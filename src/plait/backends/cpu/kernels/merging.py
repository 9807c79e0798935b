"""Putting together the partial results of a split sum or a reduction, in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from plait.backends.cpu.jit.builder import Builder
from plait.backends.cpu.jit.pointers import Lanes
from plait.backends.cpu.jit.values import Index, Val
from plait.backends.cpu.kernels.access import Access, Dim, Site, resolve
from plait.backends.cpu.kernels.boxes import Span, vectors
from plait.backends.cpu.kernels.calls import Arguments, Call
from plait.backends.cpu.kernels.sink import Partials
from plait.backends.cpu.kernels.stream import Producer, elementwise_calls
from plait.backends.output import Outlet
from plait.backends.reducers import Reducer
from plait.core.dtypes import FLOAT64
from plait.graph.tasks import Reduction
from plait.graph.tensors import Tensor

# More parts than this are first merged in groups, since a few results would occupy few threads.
_FEW_PARTS = 256


@dataclass(frozen=True)
class _SumOfParts:
    parts: Access
    count: Dim

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        total = k.variable(k.const(0, self.parts.dtype, site.lanes.width))
        with k.loop(resolve(k, self.count)) as part:
            total.value += self.parts.load(k, Site(site.index, site.axis, site.lanes, part=part))
        return [total.value]


def sum_calls(output: Outlet, parts: Tensor, count: int) -> list[Call]:
    """Adds the parts of a split sum in order, and runs the epilogue on the total."""

    def producer(arguments: Arguments, joined: Sequence[Tensor]) -> Producer:
        return _SumOfParts(arguments.access(joined[0]), arguments.size(count))

    return elementwise_calls(output, f"sum of {count} parts", [parts], producer, count)


@dataclass(frozen=True)
class MergedParts:
    partials: Partials
    count: Dim

    def results(self, k: Builder, site: Site) -> Sequence[Val]:
        states = self.states(k, replace(site, part=0), 1)
        return [result for reducer, state in states for result in reducer.results(state)]

    def states(self, k: Builder, site: Site, step: Index) -> Iterator[tuple[Reducer, list[Val]]]:
        """Of the parts from the site's on, `step` apart."""
        for reducer, fields in self.partials:
            state = [k.variable(k.const(x, reducer.dtype, site.lanes.width)) for x in reducer.empty]
            with k.loop(resolve(k, self.count)) as n:
                there = Site(site.index, site.axis, site.lanes, part=site.part + n * step)
                other = [field.load(k, there) for field in fields]
                merged = reducer.merge([field.value for field in state], other)
                for field, value in zip(state, merged, strict=True):
                    field.value = value
            yield reducer, [field.value for field in state]


@dataclass(frozen=True)
class GroupKernel:
    """An item merges a group of parts, which lie `groups` apart, into the first of them."""

    parts: MergedParts
    length: Dim
    first: Dim
    groups: Dim

    def emit(self, k: Builder) -> None:
        def merge(start: Index, lanes: Lanes) -> None:
            site = Site([start], 0, lanes, part=resolve(k, self.first) + k.item)
            states = self.parts.states(k, site, resolve(k, self.groups))
            values = [value for _, state in states for value in state]
            for field, value in zip(self.parts.partials.fields, values, strict=True):
                field.store(k, site, value)

        vectors(k, Span(0, resolve(k, self.length)), 2 * k.target.lanes(FLOAT64), merge)


def _in_groups(reducers: tuple[str, ...], fields: Sequence[Tensor], count: int) -> tuple[Call, int]:
    """The call, and how many parts it leaves."""
    arguments, length, groups = Arguments(), math.prod(fields[0].shape), math.isqrt(count)
    each, left = divmod(count, groups)
    partials = arguments.partials(reducers, [own.window((length,), (1,)) for own in fields])
    parts = MergedParts(partials, arguments.number(each))
    kernel = GroupKernel(parts, *map(arguments.number, (length, left, groups)))
    return arguments.call(kernel, groups, f"merge of {count} parts in groups"), left + groups


def finish_calls(output: Outlet, reduction: Reduction) -> list[Call]:
    """Merges a reduction's parts in order, and runs what follows it."""
    fields, count, calls = output.kept_fields(reduction), output.tally.parts, []
    if count > _FEW_PARTS:
        call, count = _in_groups(output.reducers, fields, count)
        calls.append(call)

    def producer(arguments: Arguments, joined: Sequence[Tensor]) -> Producer:
        return MergedParts(arguments.partials(output.reducers, joined), arguments.size(count))

    detail, weight = f"merge of {count} parts", 2 * len(fields) * max(count, 1)
    return calls + elementwise_calls(Outlet(reduction.finish), detail, fields, producer, weight)
