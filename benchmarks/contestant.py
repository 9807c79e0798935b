"""One contestant in its own process. It times a turn of steps whenever it reads a line.

python -m benchmarks.contestant NETWORK {plait,backend,eager,channels_last,compile} [PRECISION]
python -m benchmarks.contestant timm/MODEL {backend,from_torch,eager,channels_last,compile}
"""

import json
import resource
import sys
import time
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


def plait_step(workload: Workload, precision: str = "float32") -> Callable[[], object]:
    net = plait_network(workload, precision=precision)
    x, labels = workload.batch()
    return lambda: net.step(x, labels)


def torch_work(name: str):
    """The model, its batch, its loss and its target."""
    keep_freed_memory()
    import torch

    from benchmarks import torch_models, zoo

    torch.manual_seed(0)
    functional = torch.nn.functional
    if name.startswith("timm/"):
        x, labels = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
        return zoo.create(name, classes=1000)[0], x, functional.cross_entropy, labels
    workload = WORKLOADS[name]
    x, labels = map(torch.from_numpy, workload.batch())
    loss = (functional.cross_entropy, labels) if workload.classes else (functional.mse_loss, None)
    return torch_models.create(workload.model), x, *loss


def torch_step(mode: str, model, x, loss, target, precision="float32") -> Callable[[], object]:
    import torch

    if mode == "from_torch":
        import plait

        optimizer = plait.optim.SGD(LEARNING_RATE, momentum=MOMENTUM)
        net = plait.Network(plait.from_torch(model, x), optimizer=optimizer, precision=precision)
        return lambda: net.step(x, target)
    if mode in ("channels_last", "compile"):
        model, x = (own.to(memory_format=torch.channels_last) for own in (model, x))
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=MOMENTUM, fused=True)
    backend = {"compile": "inductor", "backend": "plait"}.get(mode)
    forward = torch.compile(model, backend=backend) if backend else model

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            value = loss(forward(x), x if target is None else target)
        value.backward()
        optimizer.step()

    return step


def main(name: str, mode: str, precision: str = "float32") -> None:
    work = None if mode == "plait" else torch_work(name)
    start = time.perf_counter()
    step = torch_step(mode, *work, precision) if work else plait_step(WORKLOADS[name], precision)
    step()
    first = time.perf_counter() - start
    step()
    print(json.dumps(first), flush=True)
    for _ in sys.stdin:
        seconds = [timed(step)]
        while sum(seconds) < TURN_SECONDS:
            seconds.append(timed(step))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"seconds": seconds, "peak_bytes": peak}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
