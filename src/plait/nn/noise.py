"""Layers that draw random numbers in training, and do nothing in inference."""

import zlib
from collections.abc import Sequence
from typing import Any

from plait import ops
from plait.core import options, seeding
from plait.graph import trace
from plait.graph.vocabulary import word
from plait.nn.module import Module
from plait.nn.parts import Counter
from plait.nn.passes import current_spread, path_of
from plait.ops.checks import Tensor, type_of
from plait.ops.dropout import checked_options


class Random(Module):
    """A layer that draws its seed when it is made, and new numbers at every use in training.

    Its place in the model and the rank go into the seed, so that copies of a block differ.
    """

    def __init__(self) -> None:
        self.seed = int(seeding.generator().integers(2**63))
        self.offset = Counter(in_state_dict=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return self._disturb(x, **next_draw(self))

    def _disturb(self, x: Tensor, **stream: Any) -> Tensor:
        raise NotImplementedError


@word
def next_draw(layer: Random) -> dict[str, Any]:
    """The seed and the offset for one use of a random layer."""
    offset = trace.current().value_of(layer.offset, "offset")
    layer.offset.advance()
    rank = spread.group.rank if (spread := current_spread()) else 0
    return {"seed": layer.seed ^ zlib.crc32(path_of(layer).encode()) ^ rank << 32, "offset": offset}


class Dropout(Random):
    """In training, keeps each element with probability `keep` and scales it by 1 / keep."""

    def __init__(self, *, keep: float, mask_stride: Sequence[int] | None = None) -> None:
        self.keep, self.mask_stride = checked_options("Dropout", keep, mask_stride)
        super().__init__()

    def _disturb(self, x: Tensor, **stream: Any) -> Tensor:
        return ops.dropout(x, keep=self.keep, mask_stride=self.mask_stride, **stream)


class StochasticDepth(Random):
    """In training, keeps each whole sample with probability `keep`, and scales it by 1 / keep.

    At the end of a residual branch, it makes some samples skip the branch.
    """

    def __init__(self, *, keep: float) -> None:
        self.keep, _ = checked_options("StochasticDepth", keep, None)
        super().__init__()

    def _disturb(self, x: Tensor, **stream: Any) -> Tensor:
        whole = [0] * (len(type_of("StochasticDepth", x).shape) - 1)
        return ops.dropout(x, keep=self.keep, mask_stride=whole, **stream)


class Noise(Random):
    """In training, adds noise of mean 0 and deviation `std`, "normal" or "uniform"."""

    def __init__(self, std: float, *, distribution: str = "normal") -> None:
        self.std = options.number("Noise", "std", std, least=0)
        self.distribution = options.choice(
            "Noise", "distribution", distribution, ("normal", "uniform")
        )
        super().__init__()

    def _disturb(self, x: Tensor, **stream: Any) -> Tensor:
        shape, dtype = type_of("Noise", x)
        if self.distribution == "normal":
            return x + ops.random_normal(shape, dtype=dtype, **stream) * self.std
        return x + ops.random_uniform(shape, low=-1, dtype=dtype, **stream) * (self.std * 3**0.5)
