"""Training one network on many ranks, each of which has a part of every batch."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from plait import dist
from plait.core import options
from plait.core.arrays import AnyArray, Array
from plait.core.dtypes import FLOAT64, FLOATS
from plait.core.errors import InvalidArgument
from plait.core.layout import order_of
from plait.core.notices import notify
from plait.dist.group import agree, gathered, settling
from plait.graph import trace, tree, views
from plait.graph.kinds import Hold, added, cast, wide
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.trace import record
from plait.nn import Parameter
from plait.nn.parts import Shard
from plait.nn.passes import current_spread
from plait.ops.ranks.batch import Spread
from plait.ops.ranks.collectives import AllReduce, Summing, joined
from plait.ops.ranks.transfer import Group
from plait.runtime.inputs import to_any_array

_BUCKET_BYTES = 4 << 20
# A setting of a run, and its two values.
BATCH_NORM, BY_BATCH, BY_RANK = "batch norm", "over the whole batch", "over each rank's share"


def shard_of(part: object) -> Shard | None:
    return part.shard if isinstance(part, Parameter) else None


def _loads_in(parts: Sequence[tuple[str, Any]]) -> int:
    return sum(part.loads for _, part in parts if isinstance(part, State))


def ranks_of(mesh: Any, sync_batch_norm: Any, parts: Sequence[tuple[str, Any]]) -> Ranks | None:
    for name, part in parts:
        if (shard := shard_of(part)) and shard.mesh is not mesh:
            raise InvalidArgument(f"Network: {name} is divided over a mesh; pass that one as mesh")
    return None if mesh is None else Ranks(mesh, sync_batch_norm, parts)


class Ranks:
    def __init__(self, mesh: Any, sync_batch_norm: Any, parts: Sequence[tuple[str, Any]]) -> None:
        if not isinstance(mesh, dist.Mesh):
            raise InvalidArgument(f"Network: mesh is {mesh!r}; expected a plait.dist.Mesh")
        self.mesh, self.world, self._loads = mesh, mesh.world, _loads_in(parts)
        self._counts: dict[int, tuple[int, ...]] = {}
        states = {name: part for name, part in parts if isinstance(part, State)}
        listed = f"sync_batch_norm={sync_batch_norm!r}, state {states}"
        agree("Network", [self.world], listed)
        self._is_chosen = sync_batch_norm is not None
        wanted = sync_batch_norm if self._is_chosen else True
        self.syncs_batch_norm = options.flag("Network", "sync_batch_norm", wanted)
        for state in dict.fromkeys(states.values()):
            flat = np.ascontiguousarray(state.value).reshape(-1)
            state.load(dist.broadcast(flat, group=self._sharers(state)).reshape(state.shape))

    def _check_the_weights(self, who: str, parts: Sequence[tuple[str, Any]]) -> None:
        """If only some ranks had loaded a state dict, the ranks would train different models."""
        total = 0
        for _, part in parts:
            if isinstance(part, State) and not shard_of(part):
                total = zlib.crc32(part.value.tobytes(), total)
        if len(set(gathered(who, self.world, total, "comparing the weights"))) > 1:
            raise InvalidArgument(
                f"{who}: the ranks have different weights; call load_state_dict on all of them"
            )

    def go_on_from(self, settings: Mapping[str, Any] | None) -> None:
        """Unless the caller has chosen, a resumed run keeps the batch norm that it had."""
        if self._is_chosen:
            return
        self.syncs_batch_norm = settings is None or settings.get(BATCH_NORM) == BY_BATCH
        if settings is not None and BATCH_NORM not in settings and not self.world.rank:
            notify(
                "this run is from an earlier release, so batch norm stays each rank's own; if the "
                "run had sync_batch_norm=True, pass that again"
            )

    def _sharers(self, part: object) -> Group:
        """The ranks that hold the same values of this part."""
        return self.mesh.data if shard_of(part) else self.world

    def guess(self, samples: int) -> Spread | None:
        """How the latest batch was spread that had so many samples on this rank."""
        counts = self._counts.get(samples)
        return Spread(self.world, counts, self.syncs_batch_norm) if counts else None

    def spread(
        self,
        who: str,
        samples: int,
        settings: object,
        parts: Sequence[tuple[str, Any]],
        ready: Sequence[Hold] | None,
    ) -> tuple[Spread, bool]:
        """`ready` has the holds of the plan for the guess, if this rank could run that at once.

        The flag says that all ranks can, and so have guessed right.
        """
        loads = _loads_in(parts)
        # One number carries both the count and whether this rank has loaded weights since.
        own, guess = 2 * samples + (loads != self._loads), self._counts.get(samples)
        ready = ready if loads == self._loads else None
        told, is_settled = settling(who, self.world, own, f"with {settings}", guess, ready)
        if any(number % 2 for number in told):
            self._check_the_weights(who, parts)
        self._loads, counts = loads, tuple(number // 2 for number in told)
        if not any(counts):
            raise InvalidArgument(f"{who}: the batch is empty on every rank")
        self._counts[samples] = counts
        return Spread(self.world, counts, self.syncs_batch_norm), is_settled

    def record_sums(self, gradients: Mapping[Any, Value]) -> dict[Any, Value]:
        """Sums the parameters' gradients over the ranks, a bucket at a time.

        A bucket starts as soon as its gradients exist, and is added up when the next one starts.
        """
        now, spread, summed = trace.current(), current_spread(), dict(gradients)
        made = {value: n for n, node in enumerate(now.nodes) for value in node.outputs}
        wanted = {p: g for p, g in gradients.items() if isinstance(p, Parameter)}
        ready = sorted(wanted, key=lambda parameter: made.get(wanted[parameter], -1))
        started: list[tuple[list[Any], Summing]] = []
        for group, bucket in self._buckets(ready):
            with now.at_the_earliest():
                flat = joined([_flattened(p, wanted[p]) for p in bucket], 0)
                # A shard's gradient comes from other ranks' samples too.
                flat = spread.counted(flat) if spread and not shard_of(bucket[0]) else flat
                title = f"the gradients of {len(bucket)} parameters, {flat.dtype} {flat.shape}"
                started.append((bucket, Summing(group, title, flat)))
                if len(started) > 1:
                    started[-2][1].add()
        if started:
            started[-1][1].add()
        for bucket, summing in started:
            pieces = _pieces(summing.result(), [wanted[parameter] for parameter in bucket])
            summed |= {p: _unflattened(p, piece) for p, piece in zip(bucket, pieces, strict=True)}
        return summed

    def _buckets(self, ready: Iterable[Parameter]) -> Iterator[tuple[Group, list[Parameter]]]:
        filling: dict[tuple[Group, Any], list[Parameter]] = {}
        for parameter in ready:
            if (group := self._sharers(parameter)).size > 1:
                (own := filling.setdefault((group, parameter.dtype), [])).append(parameter)
                if sum(p.spec.nbytes for p in own) >= _BUCKET_BYTES:
                    yield group, filling.pop((group, parameter.dtype))
        yield from ((group, own) for (group, _), own in filling.items())

    def record_total(self, figures: Mapping[Parameter, Value]) -> Value:
        """The sum of a figure of each parameter, and of every shard of one."""
        parts = [x for parameter, x in figures.items() if not shard_of(parameter)]
        if shards := [x for parameter, x in figures.items() if shard_of(parameter)]:
            own = record(AllReduce(self.mesh.tensor), added(shards))
            parts.append(record(AllReduce(self.mesh.expert), own))
        return added(parts)

    def whole(self, array: Array, shard: Shard) -> Array:
        """A sharded parameter, or something of its shape, put together on every rank."""
        padded = np.zeros(shard.shape, array.dtype)
        padded[shard.box] = array
        for group in self.mesh.tensor, self.mesh.expert:
            padded = dist.all_reduce(padded, group=group)
        return padded


def _pieces(flat: Value, like: Sequence[Value]) -> Iterator[Value]:
    """Cuts a vector into pieces with the sizes of these values."""
    ends = itertools.accumulate(x.size for x in like)
    return (flat[end - x.size : end] for x, end in zip(like, ends, strict=True))


def _flattened(parameter: Parameter, gradient: Value) -> Value:
    """In the parameter's memory order, in which the gradient's kernel makes it."""
    laid_out = record(views.Transpose(order_of(parameter.spec.strides)), wide(gradient))
    return views.reshape(laid_out, (gradient.size,))


def _unflattened(parameter: Parameter, flat: Value) -> Value:
    order = order_of(parameter.spec.strides)
    laid_out = views.reshape(flat, tuple(parameter.shape[axis] for axis in order))
    back = record(views.Transpose(tuple(map(order.index, range(len(order))))), laid_out)
    return cast(back, parameter.dtype)


def record_means(figures: Any) -> Any:
    """Each figure's mean over the ranks, by their samples; likewise for each running statistic."""
    now, spread = trace.current(), current_spread()
    if spread is None:
        return figures
    states = [s for s in now.updated if type(s) is State and s.dtype in FLOATS]
    own = [*tree.leaves(figures), *(now.value_of(state, "Network") for state in states)]
    if not own:
        return figures
    flat = joined([views.reshape(cast(x, FLOAT64), (x.size,)) for x in own], 0)
    summed = record(AllReduce(spread.group), spread.counted(flat) * spread.share)
    pieces = zip(own, _pieces(summed, own), strict=True)
    means = [cast(views.reshape(piece, x.shape), x.dtype) for x, piece in pieces]
    for state, mean in zip(states, means[len(own) - len(states) :], strict=True):
        now.assign(state, mean)
    return tree.rebuilt(figures, means)


def with_stand_in(arrays: Any) -> Any:
    """A rank without samples still joins every collective, with one sample of zeros."""

    def filled(source: Any) -> AnyArray:
        array = to_any_array(source, "Network")
        return np.zeros((1, *array.shape[1:]), array.dtype) if array.shape[:1] == (0,) else array

    return tree.mapped(filled, arrays)
