"""One library's training step on the GPU, in its own process. It answers each line with one.

python -m benchmarks.gpu_contestant {plait,pytorch} TYPE WORKLOAD_AS_JSON

The first line has PyTorch take a step, while the GPU is free for cuDNN's trials. The second has it
compile. Each later one gives the least seconds of a turn, and it times one in each mode.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from plait.bench.contestant import plait_network
from plait.bench.twins import networks as twins
from plait.bench.workloads import LEARNING_RATE, MOMENTUM, Workload
from plait.runtime import devices

Step = Callable[[], object]


def gpu():
    return devices.resolve("the benchmark", "cuda")


def set_up_pytorch() -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def batch_of(workload: Workload) -> list[torch.Tensor]:
    return [channels_last(torch.from_numpy(array).to(gpu().place)) for array in workload.batch()]


def plait_step(workload: Workload, dtype: str) -> Step:
    net, x = plait_network(workload, precision=dtype, device="cuda"), batch_of(workload)[0]
    x = gpu().imported(x)
    # Labels are checked on the host.
    return partial(net.step, x, workload.batch()[1] if workload.classes else x)


def pytorch_step(workload: Workload, dtype: str, compiled: bool = False) -> Step:
    place, (x, target), functional = gpu().place, batch_of(workload), torch.nn.functional
    model = twins.create(workload.model).to(place, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=MOMENTUM, fused=True)
    criterion = functional.cross_entropy if workload.classes else functional.mse_loss

    def loss(x, target):
        with torch.autocast(place.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            return criterion(model(x), target)

    forward = torch.compile(loss) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        forward(x, target).backward()
        optimizer.step()

    return step


def as_a_graph(step: Step) -> Step:
    """The whole step, with the optimiser's, as one CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    graph.tensors = step  # It keeps their addresses, but not them.
    return graph.replay


def seconds_of(step: Step, least: float) -> float:
    """The mean of a run of steps, up to the end of the GPU's work."""
    count, elapsed = 1, 0.0
    while not elapsed or elapsed < least:
        count = max(2 * count, round(1.2 * count * least / elapsed)) if elapsed else count
        start = time.perf_counter()
        for _ in range(count):
            step()
        gpu().streams.synchronize()
        elapsed = time.perf_counter() - start
    return elapsed / count


def main(library: str, dtype: str, fields: str) -> None:
    workload, answer = Workload(*json.loads(fields)), partial(print, flush=True)
    set_up_pytorch()
    step = (plait_step if library == "plait" else pytorch_step)(workload, dtype)
    input()
    modes = {"plait" if library == "plait" else "eager": step}
    if library == "pytorch":
        seconds_of(step, 0)
    answer("{}")
    input()
    if library == "pytorch" and not gpu().chip.is_interpreted:
        modes["graph"] = as_a_graph(pytorch_step(workload, dtype))
        modes["compile"] = as_a_graph(pytorch_step(workload, dtype, compiled=True))
    for step in [*modes.values()] * 2:
        seconds_of(step, 0)
    answer("{}")
    for line in sys.stdin:
        answer(json.dumps({mode: seconds_of(step, float(line)) for mode, step in modes.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
