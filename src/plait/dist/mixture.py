"""A mixture-of-experts layer on the two fused operators."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait import nn, ops
from plait.core import options, seeding
from plait.core.dtypes import DType, as_float_dtype
from plait.core.errors import InvalidArgument
from plait.core.layout import ceil_div, channels_last
from plait.dist.collectives import all_reduce
from plait.dist.experts import (
    alltoall_allgather_bmm,
    bmm_reducescatter_alltoall,
    checked_activation,
    groups_of,
)
from plait.dist.mesh import Mesh
from plait.dist.routing import AssignSlots, TakeRows
from plait.graph import views
from plait.graph.kinds import cast, wide
from plait.graph.nodes import Value
from plait.graph.trace import record, record_all
from plait.nn.parts import Shard
from plait.nn.passes import current_spread
from plait.ops.checks import Tensor

_WHO = "MixtureOfExperts"


class MixtureOfExperts(nn.Module):
    """Sends each token to `top_k` of its two-layer experts. Gives their mix, and a balance loss.

    The input is (N, features, ...), and each position is a token. The experts are divided over the
    mesh's expert group, and their hidden units over its tensor group. Out of every `group_size`
    tokens, by default all of a rank's, an expert takes at most `capacity` times its even share.
    For the tokens beyond that, it gives 0.
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        experts: int,
        *,
        mesh: Mesh | None = None,
        top_k: int = 2,
        capacity: float = 1.25,
        group_size: int | None = None,
        activation: str | None = "gelu",
        dtype: DTypeLike = "float32",
    ) -> None:
        sizes = {"features": features, "hidden": hidden, "experts": experts}
        features, hidden, experts = (options.integer(_WHO, *size) for size in sizes.items())
        expert, tensor = groups_of(_WHO, mesh)
        if experts % expert.size or hidden % tensor.size:
            raise InvalidArgument(
                f"{_WHO}: experts is {experts} and hidden {hidden}; they must be multiples of "
                f"ep={expert.size} and tp={tensor.size}"
            )
        checked_activation(_WHO, activation)
        self.mesh, self.activation = mesh, activation
        self.top_k = options.integer(_WHO, "top_k", top_k, most=experts)
        self.capacity = options.number(_WHO, "capacity", capacity, 1e-6)
        self.group_size = group_size and options.integer(_WHO, "group_size", group_size)
        self.router = nn.Linear(features, experts, dtype=dtype)
        own, units, every = _part(experts, expert), _part(hidden, tensor), slice(None)
        kind = as_float_dtype(dtype, _WHO)
        self.weight1 = shard(mesh, (experts, features, hidden), (own, every, units), features, kind)
        self.bias1 = shard(mesh, (experts, hidden), (own, units), features, kind)
        self.weight2 = shard(mesh, (experts, hidden, features), (own, units, every), hidden, kind)
        # It is added once the tokens are back, so every rank has it whole.
        self.bias2 = nn.Parameter(np.zeros((experts, features), kind))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        experts, features = self.bias2.shape
        if len(x.shape) < 2 or x.shape[1] != features or 0 in x.shape:
            raise InvalidArgument(f"{_WHO}: x has shape {x.shape}; it must be (N, {features}, ...)")
        last = ops.transpose(x, channels_last(len(x.shape)))
        tokens = ops.reshape(last, (-1, features))
        chances = ops.softmax(wide(self.router(tokens)))
        gates, choices = (found.T for found in ops.top_k(chances, self.top_k))
        if self.top_k > 1:
            gates = gates / ops.reduce(gates, "sum", axes=0)
        slots, holders = record_all(self._slots(tokens.shape[0]), choices)
        y = _take_rows(tokens, self.top_k, holders, slots, experts)
        shared: dict[str, Any] = {"mesh": self.mesh, "shard": "tokens"}
        y, _, _ = alltoall_allgather_bmm(
            y, self.weight1, self.bias1, activation=self.activation, **shared
        )
        y = bmm_reducescatter_alltoall(y, self.weight2, **shared) + self.bias2[:, None]
        answers = _take_rows(ops.reshape(y, (-1, features)), 1, slots, holders, self.top_k)
        mixed = cast(ops.reduce(wide(answers) * gates[..., None], "sum", axes=0), x.dtype)
        back = np.argsort(channels_last(len(x.shape))).tolist()
        return ops.transpose(ops.reshape(mixed, last.shape), back), self._balance(chances, choices)

    def _slots(self, tokens: int) -> AssignSlots:
        """Every rank needs as many slots as the rank with the most tokens."""
        spread, experts = current_spread(), self.bias2.shape[0]
        most = spread.most(tokens) if spread else tokens
        length = self.group_size or most
        capacity = min(math.ceil(self.capacity * self.top_k * length / experts), length)
        return AssignSlots(experts, ceil_div(most, length), length, capacity)

    def _balance(self, chances: Value, choices: Value) -> Tensor:
        """E * sum of (share of the choices * mean chance): 1 if even, and E if one expert has all.

        The shares are the whole batch's, so the ranks' losses average to the whole batch's.
        """
        picks = choices[..., None] == record(views.Positions(chances.shape[1:]))
        shares = cast(picks, chances.dtype).mean((0, 1))
        if spread := current_spread():
            shares = all_reduce(shares * spread.share, group=spread.group)
        return ops.reduce(shares * ops.reduce(chances, "mean", axes=0), "sum") * chances.shape[1]


def _take_rows(x: Value, copies: int, indices: Value, inverse: Value, parts: int) -> Tensor:
    """The result of `TakeRows`, as (parts, rows, features)."""
    spread = current_spread()
    rows = record(TakeRows(copies), spread.counted(x) if spread else x, indices, inverse)
    return ops.reshape(rows, (parts, -1, x.shape[1]))


def _part(count: int, group: Any) -> slice:
    return slice(count * group.rank // group.size, count * (group.rank + 1) // group.size)


def shard(
    mesh: Mesh | None, shape: tuple[int, ...], index: tuple[slice, ...], fan_in: int, dtype: DType
) -> nn.Parameter:
    """Each expert has a generator of its own, so the whole is the same on any mesh."""
    seed, bound = int(seeding.generator().integers(2**63)), 1 / math.sqrt(fan_in)
    drawn = [
        np.random.default_rng([seed, expert])
        .uniform(-bound, bound, shape[1:])[index[1:]]
        .astype(dtype)
        for expert in range(shape[0])[index[0]]
    ]
    parameter = nn.Parameter(np.stack(drawn))
    parameter.shard = None if parameter.shape == shape else Shard(mesh, shape, index)
    return parameter
