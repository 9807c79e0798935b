"""All that a network's next step depends on, which is what a checkpoint holds."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plait import nn
from plait.core.arrays import Array
from plait.graph.state import State
from plait.nn import states
from plait.nn.noise import Random
from plait.nn.parts import Counter, Parameter, Shard, pass_history, walk
from plait.nn.versions import Versions
from plait.ops.ranks.transfer import ALONE, Group
from plait.optim import Optimizer
from plait.optim.moments import zeros_like
from plait.train.step.accumulator import Accumulator
from plait.train.step.finite import LossScale
from plait.train.step.losses import Losses
from plait.train.step.ranks import Ranks, shard_of


@dataclass
class Position:
    """How far a run has come: `epoch` whole epochs, and `samples` more, with their summed loss.

    Those samples came in `batches`, and `steps` counts the batches of all epochs.
    """

    epoch: int = 0
    samples: int = 0
    loss_sum: float = 0.0
    best_epoch: int = 0
    best_merit: Sequence[float] = ()
    batches: int = 0
    steps: int = 0


@dataclass(eq=False)
class TrainState:
    """The model has the parameters and the random streams, and the optimiser has the moments.

    As arrays it has two parts: the `weights`, which are a state dict, and the `training_arrays`.
    """

    model: nn.Module
    losses: Losses
    optimizer: Optimizer | None = None
    loss_scale: LossScale | None = None
    ranks: Ranks | None = None
    gradients: Accumulator = field(default_factory=Accumulator)
    position: Position = field(default_factory=Position)
    _versions: tuple[Versions, Versions] = field(
        default_factory=lambda: (Versions(), Versions()), init=False, repr=False
    )

    @property
    def world(self) -> Group:
        return self.ranks.world if self.ranks else ALONE

    @property
    def is_sharded(self) -> bool:
        return self.ranks is not None and any(map(shard_of, self.parameters().values()))

    def parts(self) -> list[tuple[str, Any]]:
        """The model's parts, and then under "loss" those that only the losses have."""
        own = walk(self.model)
        known, names = {id(part) for _, part in own}, {name for name, _ in own}
        others = ((name, part) for name, part in walk(self.losses.module) if id(part) not in known)
        return own + [(f"_{name}" if name in names else name, part) for name, part in others]

    def parameters(self) -> dict[str, Parameter]:
        return states.parameters(self.parts())

    def version(self) -> Hashable:
        """It changes when a forward pass would be traced differently."""
        return self._versions[0].of(self.model), self._versions[1].of(self.losses.module)

    def weights(self) -> dict[str, Array]:
        return states.state_dict(self.parts())

    def load_weights(self, arrays: Mapping[str, Any]) -> None:
        states.load_state_dict(self.parts(), arrays)
        pass_history(arrays, self.model)

    def training_arrays(self) -> dict[str, Array]:
        arrays = {name: np.array(own.value, order="C") for name, own in self._tensors().items()}
        arrays |= {name: np.array(own.seed, np.uint64) for name, own in self._randoms().items()}
        arrays["accumulated"] = np.array([self.gradients.steps, self.gradients.samples], np.int64)
        if scale := self.loss_scale:
            arrays["loss_scale"] = np.array([scale.value, scale.good_runs], np.float64)
        return arrays

    def load_training_arrays(self, arrays: Mapping[str, Array]) -> None:
        """A moment or counter that the arrays lack starts at 0."""
        assert self.optimizer is not None
        parameters, sums = self.parameters(), self.gradients
        self.optimizer.moments.make(parameters, (n.removeprefix("optimizer/") for n in arrays))
        sums.waiting = {p for name, p in parameters.items() if f"gradient/{name}" in arrays}
        sums.buffers |= {p: zeros_like(p) for p in sums.waiting if p not in sums.buffers}
        sums.steps, sums.samples = map(int, arrays["accumulated"])
        for name, own in self._tensors().items():
            own.load(arrays[name] if name in arrays else np.zeros(own.shape, own.dtype))
        for name, layer in self._randoms().items():
            layer.seed = int(arrays.get(name, layer.seed))
        if self.loss_scale and (saved := arrays.get("loss_scale")) is not None:
            self.loss_scale.value, self.loss_scale.good_runs = float(saved[0]), int(saved[1])

    def joined(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """With whole parameters in place of shards, so that any mesh can take them."""
        ranks, shards = self.ranks, self._shards(arrays)
        return {
            n: ranks.whole(x, shards[n]) if ranks and n in shards else x for n, x in arrays.items()
        }

    def divided(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The opposite of `joined`: with this rank's shards in place of whole parameters."""
        shards = {n: s for n, s in self._shards(arrays).items() if arrays[n].shape == s.shape}
        return {name: x[shards[name].box] if name in shards else x for name, x in arrays.items()}

    def _tensors(self) -> dict[str, State]:
        """The moments, counters and waiting gradients that exist so far."""
        assert self.optimizer is not None
        parameters, sums = self.parameters(), self.gradients
        found = {f"optimizer/{n}": x for n, x in self.optimizer.moments.named(parameters).items()}
        for name, part in self.parts():
            if isinstance(part, Counter) and not part.in_state_dict:
                found[f"counter/{name}"] = part
        waiting = {name: p for name, p in parameters.items() if p in sums.waiting}
        return found | {f"gradient/{name}": sums.buffers[p] for name, p in waiting.items()}

    def _randoms(self) -> dict[str, Random]:
        parts = [("", self.model), *self.parts()]
        return {f"seed/{name}": part for name, part in parts if isinstance(part, Random)}

    def _shards(self, names: Iterable[str]) -> dict[str, Shard]:
        """The shard of each name that is a sharded parameter, or a moment or gradient of one."""
        parts, found = dict(self.parts()), dict[str, Shard]()
        for name in names:
            shard = shard_of(parts.get(re.sub(r"^(optimizer/\d+|gradient|latest)/", "", name)))
            found |= {name: shard} if shard else {}
        return found
