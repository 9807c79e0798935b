"""`plait bench`."""

import importlib.util
import sys
from typing import Annotated

import typer

from plait.backends.cpu.settings import MAX_THREADS
from plait.bench.race import TORCH_MODES, race
from plait.bench.workloads import SIX, WORKLOADS
from plait.core import options
from plait.core.extras import missing
from plait.runtime.devices import cpu

_ROW = "{:<17}{:>14}{:>9}{:>11}{:>11}{:>13}{:>8}  {}"


def bench(
    networks: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(WORKLOADS)}. By default the first six."),
    ] = None,
    threads: Annotated[
        str | None, typer.Option(help="Counts such as 1,8. By default 1, 4, 16 and so on, and all.")
    ] = None,
    rounds: Annotated[int, typer.Option(help="Turns of about a second for each contestant.")] = 3,
    precision: Annotated[str, typer.Option(help="float32 or bfloat16.")] = "float32",
    compiled: Annotated[
        bool, typer.Option("--compile", help="Also try torch.compile, which takes minutes.")
    ] = False,
) -> None:
    """Time training steps on this machine's processor, beside PyTorch if it is installed."""
    names = [options.choice("bench", "a network", name, WORKLOADS) for name in networks or SIX]
    options.integer("bench", "--rounds", rounds)
    options.choice("bench", "--precision", precision, ("float32", "bfloat16"))
    device = cpu()
    counts = _thread_counts(threads, device.threads)
    modes = [mode for mode in TORCH_MODES if compiled or mode != "compile"]
    if not importlib.util.find_spec("torch"):
        if compiled:
            raise missing("torch", "torch")
        modes = []
        print("PyTorch is not installed, so Plait runs alone", file=sys.stderr)
    print(f"{device.description}, {device.target}, {precision}")
    heads = ("PyTorch, ms", "ratio", "PyTorch's best mode") if modes else ("",) * 3
    print(_ROW.format("network", "batch", "threads", "Plait, ms", "speed-up", *heads).rstrip())
    for name in names:
        first = None
        for count in counts:
            ours, *others = race(name, ["plait", *modes], rounds, count, precision).items()
            time, peer = ours[1].milliseconds, ("",) * 3
            first = first or time
            if others:
                mode, best = min(others, key=lambda other: other[1].milliseconds)
                peer = f"{best.milliseconds:.1f}", f"{best.milliseconds / time:.2f}", mode
            own = "x".join(map(str, WORKLOADS[name].shape)), count, f"{time:.1f}"
            print(_ROW.format(name, *own, f"{first / time:.2f}", *peer).rstrip(), flush=True)


def _thread_counts(text: str | None, every: int) -> list[int]:
    if text is None:
        return [*(4**n for n in range(every.bit_length()) if 4**n < every), every]
    words = text.replace(",", " ").split() or [text]
    counts = (int(word) if word.isdecimal() and len(word) < 9 else word for word in words)
    return sorted({options.integer("bench", "--threads", n, 1, MAX_THREADS) for n in counts})
