"""A chain's passes, with the axes that cut them into slabs laid open."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait.backends.output import Outlet
from plait.backends.spaces import Change, joinable_runs, joining
from plait.core.layout import Shape, reshaped_strides
from plait.graph.chains import Sections, passes
from plait.graph.tasks import FusedTask
from plait.graph.tensors import Tensor


@dataclass(frozen=True)
class Sweep:
    """One pass over the slabs. The axes of `output` are outer ones, middle ones and inner ones.

    The last outer and the last inner axis have the same size in all sweeps, and only those two are
    cut into blocks. A finish has the `fields` of the sweep before it, whose `source` has that
    sweep's reducers and its count of parts.
    """

    output: Outlet
    outer: int
    inner: int
    is_across: bool = False  # Whether it reduces across all slabs.
    source: Outlet | None = None
    fields: Sequence[Tensor] = ()

    @property
    def cut_axes(self) -> tuple[int, int]:
        return self.outer - 1, len(self.output.shape) - 1

    def through(self, change: Change, shape: Shape) -> Sweep:
        fields = list(map(change, self.fields))
        return replace(self, output=self.output.through(change, shape), fields=fields)

    def joined(self, sections: Sections) -> Sweep:
        """In those sections, each with as few axes as the tensors allow, and at least one."""
        parts = [(1, *own) for own in (sections.outer, sections.middle, sections.inner)]
        shape = tuple(size for part in parts for size in part)
        split = self.through(sections.show, sections.shape).reshaped(shape)
        tensors, axes = [*split.output.tensors, *split.fields], iter(range(len(shape)))
        outer, middle, inner = (
            joinable_runs(tensors, shape, own[1:] or own)
            for own in ([next(axes) for _ in part] for part in parts)
        )
        new, change = joining(shape, outer + middle + inner)
        return replace(split.through(change, new), outer=len(outer), inner=len(inner))

    def reshaped(self, shape: Shape) -> Sweep:
        """With some axes split."""

        def change(tensor: Tensor) -> Tensor:
            strides = reshaped_strides(tensor.shape, tensor.strides, shape)
            assert strides is not None
            return tensor.window(shape, strides)

        return self.through(change, shape)

    def ending_in(self, outer: int, inner: int) -> Sweep:
        """With a new last outer and last inner axis of those sizes, split off the present ones."""
        shape = list(self.output.shape)
        for axis, size in zip(reversed(self.cut_axes), (inner, outer), strict=True):
            shape[axis : axis + 1] = shape[axis] // size, size
        return replace(self.reshaped(tuple(shape)), outer=self.outer + 1, inner=self.inner + 1)


def sweeps_of(task: FusedTask, last: Outlet) -> list[Sweep]:
    """`last` is the task's own outlet."""
    assert task.chain is not None
    chain, sweeps = task.chain, list[Sweep]()
    for link in (*chain.before, task):
        output = last if link is task else Outlet.of(link)
        (_, sections), *finishes = passes(link, chain.outer, chain.inner)
        assert sections is not None
        is_across = bool(link.reduction) and not finishes
        sweeps.append(Sweep(output, 0, 0, is_across).joined(sections))
        for finish, sections in finishes:
            assert link.reduction is not None
            assert sections is not None
            fields = output.kept_fields(link.reduction)
            sweeps.append(Sweep(Outlet(finish), 0, 0, False, output, fields).joined(sections))
    sizes = zip(*([sweep.output.shape[a] for a in sweep.cut_axes] for sweep in sweeps), strict=True)
    outer, inner = (math.gcd(*own) for own in sizes)
    return [sweep.ending_in(outer, inner) for sweep in sweeps]
