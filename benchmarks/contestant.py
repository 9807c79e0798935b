"""One contestant in its own process. It times a turn of steps whenever it reads a line.

python -m benchmarks.contestant NETWORK {plait,eager,channels_last,compile}
"""

import json
import resource
import sys
from collections.abc import Callable

from benchmarks.timing import keep_freed_memory, timed
from benchmarks.workloads import WORKLOADS, Workload

LEARNING_RATE, MOMENTUM = 0.01, 0.9
TURN_SECONDS = 1.0


def plait_network(workload: Workload, **options):
    import plait

    loss = "cross_entropy" if workload.classes else "mse"
    optimizer = plait.optim.SGD(LEARNING_RATE, momentum=MOMENTUM)
    return plait.Network(
        plait.models.create(workload.model), loss=loss, optimizer=optimizer, **options
    )


def plait_step(workload: Workload) -> Callable[[], object]:
    net = plait_network(workload)
    x, labels = workload.batch()
    return lambda: net.step(x, labels)


def torch_step(workload: Workload, mode: str) -> Callable[[], object]:
    keep_freed_memory()
    import torch

    from benchmarks import torch_models

    torch.manual_seed(0)
    layout = torch.contiguous_format if mode == "eager" else torch.channels_last
    model = torch_models.create(workload.model).to(memory_format=layout)
    x, labels = map(torch.from_numpy, workload.batch())
    x = x.to(memory_format=layout)
    functional = torch.nn.functional
    loss, target = (
        (functional.cross_entropy, labels) if workload.classes else (functional.mse_loss, x)
    )
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=MOMENTUM, fused=True)
    forward = torch.compile(model) if mode == "compile" else model

    def step() -> None:
        optimizer.zero_grad()
        loss(forward(x), target).backward()
        optimizer.step()

    return step


def main(name: str, mode: str) -> None:
    workload = WORKLOADS[name]
    step = plait_step(workload) if mode == "plait" else torch_step(workload, mode)
    step()
    step()
    print(json.dumps({}), flush=True)
    for _ in sys.stdin:
        seconds = [timed(step)]
        while sum(seconds) < TURN_SECONDS:
            seconds.append(timed(step))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"seconds": seconds, "peak_bytes": peak}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
