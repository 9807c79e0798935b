"""Bounding gradients before an update."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from plait import ops
from plait.core import options
from plait.core.dtypes import FLOAT64
from plait.core.errors import InvalidArgument
from plait.graph.kinds import cast, sums, wide
from plait.graph.nodes import Value

K = TypeVar("K")


@dataclass(frozen=True)
class Clipping:
    """Clips each element to +-`value`, and then the L2 norm of all gradients together to `norm`."""

    value: float | None
    norm: float | None

    def __post_init__(self) -> None:
        for name, limit in ("clip_value", self.value), ("clip_norm", self.norm):
            if limit is not None and not options.number("Network", name, limit) > 0:
                raise InvalidArgument(f"Network: {name} is {limit}; it must be above 0")

    def record(
        self,
        gradients: Mapping[K, Value],
        total: Callable[[Mapping[K, Value]], Value] | None = None,
    ) -> tuple[Mapping[K, Value], Value | None]:
        """The clipped gradients and, if it was needed, their norm before it was clipped.

        `total` replaces the plain sum of the squared norms, as for gradients divided over ranks.
        """
        if (most := self.value) is not None:
            gradients = {
                key: ops.minimum(ops.maximum(wide(g), -most), most) for key, g in gradients.items()
            }
        if self.norm is None:
            return gradients, None
        # In float64, where the squares of exploding gradients do not overflow.
        squares = {k: sums(range(g.ndim), cast(g, FLOAT64) ** 2)[0] for k, g in gradients.items()}
        norm = ops.sqrt(total(squares) if total else functools.reduce(ops.add, squares.values()))
        factor = ops.minimum(self.norm / (norm + 1e-6), 1)
        return {key: wide(g) * cast(factor, wide(g).dtype) for key, g in gradients.items()}, norm
