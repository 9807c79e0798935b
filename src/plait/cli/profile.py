"""`plait profile`."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from plait import ops, optim
from plait.cli.choices import PRECISIONS
from plait.cli.reading import OverwriteOption
from plait.cli.summary import ModelArgument, SideOption, blank_batch, named_model
from plait.cli.timings import listing, summary
from plait.cli.train import DeviceOption, PrecisionOption
from plait.core import options
from plait.core.notices import printable
from plait.core.outputs import OutputFile, json_object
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
    kernels: Annotated[bool, typer.Option("--kernels", help="Also list every kernel.")] = False,
    trace: Annotated[Path | None, typer.Option(help="Also write a Chrome trace there.")] = None,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "cpu",
) -> None:
    """Show where an SGD step on random images spends its time, beside this machine's peaks."""
    options.integer("profile", "--batch-size", batch_size)
    options.integer("profile", "--repeats", repeats)
    file = trace and OutputFile(trace, "profile", overwrite=overwrite)
    network = named_model("profile", model, size)
    x, labels, loss = blank_batch(network, batch_size)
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
            network,
            loss=loss,
            optimizer=optim.SGD(1e-4, momentum=0.9),
            precision=precision,
            device=device,
        )
        planned = net.plan(*inputs)
    timings = timing.profile(planned, inputs, repeats)
    print(f"{printable(model)} on {'x'.join(map(str, x.shape))}")
    print(summary(timings, planned.workspace_bytes, on_the_cpu=planned.device == "cpu"))
    if kernels:
        print(f"\n{listing(timings)}")
    if file:
        _write_trace(file, timings)


def _write_trace(file: OutputFile, timings: Sequence[timing.Timing]) -> None:
    starts = itertools.accumulate((t.seconds for t in timings), initial=0.0)
    events = [
        {"name": t.name, "ph": "X", "pid": 0, "tid": 0, "ts": 1e6 * start, "dur": 1e6 * t.seconds}
        | {"args": {"items": t.items, "flops": t.flops, "bytes": t.nbytes}}
        for t, start in zip(timings, starts, strict=False)
    ]
    file.write(json.dumps({"traceEvents": events}).encode(), json_object)
