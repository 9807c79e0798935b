"""Contestants in processes of their own. They take turns, so that a noisy minute touches all."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from plait.core.errors import DeviceError

TORCH_MODES = "eager", "channels_last", "compile"
# -P keeps the user's own files from standing in for modules.
_CONTESTANT = "-P", "-m", "plait.bench.contestant"


class Standing(NamedTuple):
    milliseconds: float  # The median of all its steps.
    peak_megabytes: float
    first_seconds: float


def race(
    name: str,
    modes: Sequence[str],
    rounds: int,
    threads: int,
    precision: str = "float32",
    *,
    program: Sequence[str] = _CONTESTANT,
    cold: str | None = None,
) -> Mapping[str, Standing]:
    """With a `cold` folder, each contestant gets an empty cache of kernels in it."""
    counts = dict.fromkeys(("PLAIT_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    environment, processes = os.environ | counts, dict[str, subprocess.Popen[str]]()

    def answer(mode: str) -> Any:
        lines = processes[mode].stdout
        if not (line := lines and lines.readline()):
            raise DeviceError(f"bench: the process that runs {name} in mode {mode} has failed")
        return json.loads(line)

    with ExitStack() as stack:
        firsts = {}
        for mode in modes:
            environment |= {"PLAIT_CACHE_DIR": f"{cold}/{name}/{mode}"} if cold else {}
            command, pipe = [sys.executable, *program, name, mode, precision], subprocess.PIPE
            # In a group of its own, so that Ctrl-C reaches only this process.
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, env=environment, text=True, process_group=0
            )
            processes[mode] = stack.enter_context(process)
            stack.callback(process.kill)
            firsts[mode] = answer(mode)
        turns: dict[str, list[Any]] = {mode: [] for mode in modes}
        for _ in range(rounds):
            for mode, process in processes.items():
                time.sleep(0.3)  # The last contestant's threads stop spinning.
                if process.poll() is None:
                    print(file=process.stdin, flush=True)
                turns[mode].append(answer(mode))
    return {
        mode: Standing(
            1e3 * statistics.median(s for turn in taken for s in turn["seconds"]),
            taken[-1]["peak_bytes"] / 2**20,
            firsts[mode],
        )
        for mode, taken in turns.items()
    }
