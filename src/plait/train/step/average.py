"""A running average of a network's weights and statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from plait.core.dtypes import FLOATS
from plait.core.interrupts import uninterrupted
from plait.graph import trace
from plait.graph.kinds import cast, wide
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.optim.moments import zeros_like
from plait.runtime.plan_cache import PlanCache
from plait.train.step.state import TrainState


class Average:
    """It starts as the weights are. `count` is the number of updates that it has followed."""

    def __init__(self, state: TrainState, device: str, decay: float, count: int = 0) -> None:
        parts = (part for _, part in state.parts() if isinstance(part, State))
        self._others = {own: zeros_like(own) for own in parts if own.dtype in FLOATS}
        for own, other in self._others.items():
            other.load(own.value)
        self._decay, self.count, self._plans, self._is_shown = (
            decay,
            count,
            PlanCache(device),
            False,
        )

    def follow(self) -> None:
        def record(rate: Value) -> tuple[()]:
            now = trace.current()
            for own, other in self._others.items():
                new, old = wide(now.value_of(own, "average")), now.value_of(other, "average")
                now.assign(other, old + (new - old) * cast(rate, old.dtype))
            return ()

        # At first it forgets faster, so that a short run's average is not of untrained weights.
        decay = min(self._decay, self.count / (self.count + 9))
        self._plans.run("average", record, (np.array(1 - decay),))
        self.count += 1

    def show(self, is_shown: bool) -> None:
        """Puts the average into the network, or the latest weights back."""
        with uninterrupted():
            for own, other in self._others.items() if is_shown != self._is_shown else ():
                held = own.value.copy("K")
                own.load(other.value)
                other.load(held)
            self._is_shown = is_shown

    @contextmanager
    def showing(self, is_shown: bool = True) -> Iterator[None]:
        before = self._is_shown
        self.show(is_shown)
        try:
            yield
        finally:
            self.show(before)
