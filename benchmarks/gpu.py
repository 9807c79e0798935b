"""Training steps and single operators on a GPU, beside PyTorch with cuDNN.

    python -m benchmarks.gpu [bfloat16_steps] [operators] [float32_steps]

Both have their data on the GPU, channels-last. In float32 neither uses TF32. PyTorch has cuDNN's
autotuning, and does not wait for its loss, whereas Plait's step returns it.
"""

import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

import torch

import plait
from benchmarks.gpu_contestant import channels_last, gpu, set_up_pytorch
from benchmarks.timing import print_tables, race
from plait import ops
from plait.bench.workloads import SIX, WORKLOADS, Workload
from plait.core.limits import own_processors
from plait.graph import tree

F, ATEN = torch.nn.functional, torch.ops.aten
# The batches of the CPU's benchmark leave most of a GPU idle, so two large ones come first.
NETWORKS = [
    *(WORKLOADS[name]._replace(shape=(128, 3, 224, 224)) for name in ("resnet50", "resnet18")),
    *(WORKLOADS[name] for name in (*SIX, "resnet50")),
]
TYPES = "float32", "bfloat16"
# The input's (N, C, side), and the filter's (outputs, side, stride, groups).
LAYERS = {
    "conv 3x3": ((64, 128, 28), (128, 3, 1, 1)),
    "conv 1x1": ((64, 256, 56), (64, 1, 1, 1)),
    "conv 7x7, stride 2": ((64, 3, 224), (64, 7, 2, 1)),
    "depthwise 3x3": ((64, 144, 56), (144, 3, 1, 144)),
}
MAPS, MATRIX = (64, 96, 55, 55), 4096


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


def tell(process: subprocess.Popen, line: object) -> None:
    with suppress(BrokenPipeError):  # It has said why it failed, and its answer will be empty.
        os.write(process.stdin.fileno(), f"{line}\n".encode())


def asked(process: subprocess.Popen, line: object) -> dict[str, float]:
    tell(process, line)
    return json.loads(process.stdout.readline() or "{}")


def race_steps(workloads: list[Workload], dtype: str, seconds: float, rounds: int) -> bool:
    """All contestants compile at once. Then they are timed in turn, while the others sleep."""
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "4"}
    with ExitStack() as stack:

        def started(library: str, workload: Workload) -> subprocess.Popen:
            words = ["-m", "benchmarks.gpu_contestant", library, dtype, json.dumps(workload)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
            return stack.enter_context(subprocess.Popen([sys.executable, *words], **pipes))

        pairs = [(started("plait", own), started("pytorch", own)) for own in workloads]
        every = [process for pair in pairs for process in pair]
        for process in every:
            asked(process, "try")
        for process in every:
            tell(process, "compile")
        for process in every:
            process.stdout.readline()
        for workload, pair in zip(workloads, pairs, strict=True):
            turns = [[asked(process, seconds) for process in pair] for _ in range(rounds)]
            figures = row([ours | theirs for ours, theirs in turns]) if all(turns[-1]) else "failed"
            print(f"| {workload.model} | {workload.shape[0]} | {figures} |", flush=True)
    return not any(process.returncode for process in every)


def row(turns: list[dict[str, float]]) -> str:
    own, *peer = (1e3 * statistics.median(turn[mode] for turn in turns) for mode in turns[0])
    return " | ".join(f"{figure:.2f}" for figure in (own, *peer, min(peer) / own))


def groups(workloads: list[Workload], dtype: str) -> Iterator[list[Workload]]:
    """As many as the processors and the GPU hold. ResNet-50 needs the most for each pixel."""
    group, per_value = [], 600 * getattr(torch, dtype).itemsize
    for workload in workloads:
        needed = sum((2 << 30) + per_value * math.prod(own.shape) for own in (*group, workload))
        if group and (needed > gpu().memory()[0] or len(group) == own_processors()):
            yield group
            group = []
        group.append(workload)
    yield group


def steps(dtype: str, workloads=NETWORKS, seconds: float = 0.1, rounds: int = 5) -> None:
    print("| network | batch | Plait, ms | eager | as a graph | compiled graph | best / Plait |")
    print("|---" * 7 + "|")
    if [race_steps(own, dtype, seconds, rounds) for own in groups(workloads, dtype)].count(False):
        sys.exit("a contestant has failed")


def bfloat16_steps() -> None:
    """A step of SGD with momentum, in mixed precision, beside PyTorch's three modes."""
    steps("bfloat16")


def float32_steps() -> None:
    """The same in float32."""
    steps("float32")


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
    print("| operator | type | Plait, ms | PyTorch, ms | PyTorch / Plait |\n" + "|---" * 5 + "|")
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
    set_up_pytorch()
    print(plait.devices()[1])
    print_tables([bfloat16_steps, operators, float32_steps], __doc__)
