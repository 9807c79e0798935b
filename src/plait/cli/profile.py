"""`plait profile`."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from plait import ops, optim
from plait.backends.cpu import peaks, settings
from plait.cli.choices import PRECISIONS
from plait.cli.reading import OverwriteOption
from plait.cli.summary import ModelArgument, SideOption, blank_batch, named_model
from plait.cli.train import DeviceOption, PrecisionOption
from plait.core import options
from plait.core.arrays import format_bytes
from plait.core.outputs import OutputFile, json_object
from plait.core.tables import table
from plait.graph.nodes import Value
from plait.graph.trace import current
from plait.runtime import profile as timing
from plait.runtime.plan import plan
from plait.train.step.network import Network
from plait.train.step.objective import mixed_precision


def profile(
    model: ModelArgument,
    batch_size: Annotated[int, typer.Option(help="Images in each step.")] = 16,
    size: SideOption = None,
    inference: Annotated[bool, typer.Option("--inference", help="Not a training step.")] = False,
    precision: PrecisionOption = "float32",
    repeats: Annotated[int, typer.Option(help="Runs to take the median of.")] = 5,
    trace: Annotated[Path | None, typer.Option(help="Also write a Chrome trace there.")] = None,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "cpu",
) -> None:
    """Time each kernel of an SGD step on random images, beside this machine's peaks."""
    options.integer("profile", "--batch-size", batch_size)
    options.integer("profile", "--repeats", repeats)
    file = trace and OutputFile(trace, "profile", overwrite=overwrite)
    network = named_model("profile", model, size)
    x, labels = blank_batch(network, batch_size)
    inputs = [ops.random_normal(x.shape, seed=0)]
    mixed = mixed_precision(options.choice("profile", "--precision", precision, PRECISIONS))

    def infer(images: Value) -> Any:
        with current().converting(mixed):
            return network(images)

    if inference:
        planned = plan(infer, *inputs, device=device)
    else:
        inputs.append(labels)
        net = Network(
            network, optimizer=optim.SGD(1e-4, momentum=0.9), precision=precision, device=device
        )
        planned = net.plan(*inputs)
    timings = timing.profile(planned, inputs, repeats)
    _print(timings, planned.workspace_bytes)
    if planned.device == "cpu":
        _print_peaks()
    if file:
        _write_trace(file, timings)


def _print(timings: Sequence[timing.Timing], workspace_bytes: int) -> None:
    total = sum(t.seconds for t in timings)
    rows = [["ms", "share", "GFLOP/s", "GB/s", "items"]]
    for t in timings:
        flops = f"{t.flops / t.seconds / 1e9:.0f}" if t.flops else ""
        time, rate = f"{1e3 * t.seconds:.3f}", f"{t.nbytes / t.seconds / 1e9:.1f}"
        rows.append([time, f"{t.seconds / total:.1%}", flops, rate, str(t.items)])
    names = ["kernel", *(t.name for t in timings)]
    for figures, name in zip(table(rows, left=0).splitlines(), names, strict=True):
        print(figures, name, sep="  ")
    print(
        f"total {1e3 * total:.1f} ms in {len(timings)} kernels, "
        f"{sum(t.flops for t in timings) / total / 1e9:.0f} GFLOP/s, "
        f"workspace {format_bytes(workspace_bytes)}"
    )


def _print_peaks() -> None:
    now = settings.current()
    print(
        f"peaks ({now.machine.target.name}, threads: {now.threads}): "
        f"{peaks.peak_flops(now) / 1e9:.0f} GFLOP/s in float32, "
        f"{peaks.peak_bandwidth(now) / 1e9:.1f} GB/s\n"
        "Winograd counts the direct algorithm's operations, and data in cache counts as moved, "
        "so both can pass the peaks."
    )


def _write_trace(file: OutputFile, timings: Sequence[timing.Timing]) -> None:
    starts = itertools.accumulate((t.seconds for t in timings), initial=0.0)
    events = [
        {"name": t.name, "ph": "X", "pid": 0, "tid": 0, "ts": 1e6 * start, "dur": 1e6 * t.seconds}
        | {"args": {"items": t.items, "flops": t.flops, "bytes": t.nbytes}}
        for t, start in zip(timings, starts, strict=False)
    ]
    file.write(json.dumps({"traceEvents": events}).encode(), json_object)
