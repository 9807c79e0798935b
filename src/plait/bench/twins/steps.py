"""A training step in PyTorch, at its best."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from plait.bench.twins import networks
from plait.bench.workloads import LEARNING_RATE, MOMENTUM, Workload


class TwinWork(NamedTuple):
    model: Any
    x: Any
    loss: Callable[[Any, Any], Any]
    target: Any  # None stands for x.

    @staticmethod
    def of(workload: Workload) -> "TwinWork":
        torch.manual_seed(0)
        (x, labels), functional = map(torch.from_numpy, workload.batch()), torch.nn.functional
        loss = (
            (functional.cross_entropy, labels) if workload.classes else (functional.mse_loss, None)
        )
        return TwinWork(networks.create(workload.model), x, *loss)

    def step(self, mode: str, precision: str) -> Callable[[], None]:
        """`mode` is one of `TORCH_MODES`, or "backend" for Plait's."""
        model, x, loss, target = self
        if mode in ("channels_last", "compile"):
            model, x = (own.to(memory_format=torch.channels_last) for own in (model, x))
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)
        backend = {"compile": "inductor", "backend": "plait"}.get(mode)
        forward = torch.compile(model, backend=backend) if backend else model

        def step() -> None:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                value = loss(forward(x), x if target is None else target)
            value.backward()
            optimizer.step()

        return step
