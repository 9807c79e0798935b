"""Training steps and single operators on a GPU, beside PyTorch with cuDNN.

python -m benchmarks.gpu [steps] [operators]

Both have their data on the GPU, channels-last. In float32 neither uses TF32. PyTorch runs eagerly
with cuDNN's autotuning, and does not wait for its loss, whereas Plait's step returns it.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch

import plait
from benchmarks import torch_models
from benchmarks.contestant import LEARNING_RATE, MOMENTUM, plait_network
from benchmarks.timing import print_tables, race
from benchmarks.workloads import SIX, WORKLOADS, Workload
from plait import ops
from plait.graph import tree
from plait.runtime import devices

F, ATEN = torch.nn.functional, torch.ops.aten
TYPES = "float32", "bfloat16"
# The input's (N, C, side), and the filter's (outputs, side, stride, groups).
LAYERS = {
    "conv 3x3": ((64, 128, 28), (128, 3, 1, 1)),
    "conv 1x1": ((64, 256, 56), (64, 1, 1, 1)),
    "conv 7x7, stride 2": ((64, 3, 224), (64, 7, 2, 1)),
    "depthwise 3x3": ((64, 144, 56), (144, 3, 1, 144)),
}
MAPS, MATRIX = (64, 96, 55, 55), 4096


def gpu():
    return devices.resolve("the benchmark", "cuda")


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def compare(title: str, ours: Callable, theirs: Callable, calls: int, rounds: int) -> None:
    """Each timing is of `calls` in a row, up to the end of the GPU's work."""

    def turn(call: Callable) -> Callable[[], None]:
        def run() -> None:
            for _ in range(calls):
                call()
            gpu().streams.synchronize()

        return run

    t = race({"ours": turn(ours), "theirs": turn(theirs)}, rounds, repeats=1, pause=0)
    times = " | ".join(f"{1e3 * seconds / calls:.3f}" for seconds in t.values())
    print(f"| {title} | {times} | {t['theirs'] / t['ours']:.2f} |", flush=True)


def header(first: str) -> None:
    print(f"| {first} | type | Plait, ms | PyTorch, ms | PyTorch / Plait |\n" + "|---" * 5 + "|")


def step_pair(workload: Workload, dtype: str) -> tuple[Callable, Callable]:
    place, (x, target) = gpu().place, workload.batch()
    tx, ttarget = (channels_last(torch.from_numpy(a).to(place)) for a in (x, target))
    net, x = plait_network(workload, precision=dtype, device="cuda"), gpu().imported(tx)
    target = target if workload.classes else x  # Labels are checked on the host.
    model = torch_models.create(workload.model).to(place, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=MOMENTUM, fused=True)
    loss = F.cross_entropy if workload.classes else F.mse_loss

    def theirs() -> None:
        optimizer.zero_grad()
        with torch.autocast(place.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            value = loss(model(tx), ttarget)
        value.backward()
        optimizer.step()

    return lambda: net.step(x, target), theirs


def steps(workloads=None, calls: int = 10, rounds: int = 5) -> None:
    """A step of SGD with momentum."""
    header("network")
    for name, workload in (workloads or {name: WORKLOADS[name] for name in SIX}).items():
        for dtype in TYPES:
            compare(f"{name} | {dtype}", *step_pair(workload, dtype), calls, rounds)


def operator_cases(dtype: str, layers: dict, maps: tuple, matrix: int):
    """Each has a name, our function, PyTorch's, and their inputs."""

    def normal(*shape: int, dtype: str = dtype) -> torch.Tensor:
        return channels_last(torch.randn(shape, device=gpu().place).to(getattr(torch, dtype)))

    for name, ((n, c, side), (outputs, taps, stride, groups)) in layers.items():
        x, w = normal(n, c, side, side), normal(outputs, c // groups, taps, taps)
        own = {"stride": stride, "padding": taps // 2, "groups": groups}
        dy = normal(*F.conv2d(x, w, **own).shape)

        def gradients(x, w, dy, own=own):
            return plait.vjp(lambda x, w: ops.conv(x, w, **own), x, w)[1](dy)

        def their_gradients(x, w, dy, own=own):
            geometry = [own["stride"]] * 2, [own["padding"]] * 2, [1, 1], False, [0, 0]
            wanted = [True, True, False]
            return ATEN.convolution_backward(dy, x, w, None, *geometry, own["groups"], wanted)[:2]

        yield name, partial(ops.conv, **own), partial(F.conv2d, **own), (x, w)
        yield f"{name}, gradients", gradients, their_gradients, (x, w, dy)
    x, scale = normal(*maps), normal(maps[1], dtype="float32")
    yield "matmul", ops.matmul, torch.matmul, (normal(matrix, matrix), normal(matrix, matrix))
    yield "leaky ReLU", ops.leaky_relu, F.leaky_relu, (x,)
    yield "softmax", ops.softmax, partial(F.softmax, dim=1), (x,)
    yield "max pool", lambda x: ops.max_pool(x, 3, stride=2), lambda x: F.max_pool2d(x, 3, 2), (x,)
    if dtype == "float32":
        yield "LRN", ops.lrn, lambda x: F.local_response_norm(x, 5, 1e-4, 0.75, 2.0), (x,)
    yield (
        "batch norm",
        lambda x, scale: ops.batch_norm(x, scale, scale)[0],
        lambda x, scale: F.batch_norm(x, None, None, scale, scale, True),
        (x, scale),
    )


def operators(layers=LAYERS, maps=MAPS, matrix=MATRIX, calls: int = 20, rounds: int = 5) -> None:
    """Plans of one operator, with their launches. The two libraries' results must agree."""
    header("operator")
    for dtype in TYPES:
        for name, ours, theirs, tensors in operator_cases(dtype, layers, maps, matrix):
            arrays = list(map(gpu().imported, tensors))
            plan = plait.plan(ours, *arrays)
            out = plan(*arrays)
            for a, b in zip(tree.leaves(out), tree.leaves(theirs(*tensors)), strict=True):
                error = (torch.from_dlpack(a).float() - b.float()).abs().max() / b.abs().max()
                assert error < (1e-3 if dtype == "float32" else 5e-2), f"{name}: error {error}"
            pair = partial(plan, *arrays, out=out), partial(theirs, *tensors)
            compare(f"{name} | {dtype}", *pair, calls, rounds)


if __name__ == "__main__":
    try:
        if gpu().chip.is_interpreted:
            sys.exit("TRITON_INTERPRET is set, and the interpreter's times mean nothing")
    except plait.DeviceError as error:
        sys.exit(str(error))
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "ieee"
    print(plait.devices()[1])
    print_tables([steps, operators], __doc__)
