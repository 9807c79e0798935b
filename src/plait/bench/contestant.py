"""One contestant in its own process. It times a turn of steps whenever it reads a line.

python -m plait.bench.contestant NETWORK {plait,eager,channels_last,compile} PRECISION
"""

import ctypes
import importlib
import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from plait import models, optim
from plait.bench.workloads import LEARNING_RATE, MOMENTUM, WORKLOADS, Workload
from plait.train.step.network import Network

_TURN_SECONDS = 1.0
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def plait_network(workload: Workload, **options: Any) -> Network:
    loss = "cross_entropy" if workload.classes else "mse"
    optimizer = optim.SGD(LEARNING_RATE, momentum=MOMENTUM)
    return Network(models.create(workload.model), loss=loss, optimizer=optimizer, **options)


def plait_step(workload: Workload, precision: str = "float32") -> Callable[[], object]:
    return partial(plait_network(workload, precision=precision).step, *workload.batch())


def keep_freed_memory() -> None:
    """Stops glibc from handing large blocks back, so that a peer pays for no page faults."""
    m_trim_threshold, m_mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, 2**31 - 1)


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def serve(make: Callable[[], Callable[[], object]], foreign_bytes: int = 0) -> None:
    """`make` gives the step. `foreign_bytes` of this process's memory are not the contestant's."""
    start = time.perf_counter()
    (step := make())()
    first = time.perf_counter() - start
    step()
    print(json.dumps(first), flush=True)
    for _ in sys.stdin:
        seconds = [timed(step)]
        while sum(seconds) < _TURN_SECONDS:
            seconds.append(timed(step))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT - foreign_bytes
        print(json.dumps({"seconds": seconds, "peak_bytes": peak}), flush=True)


def contend(name: str, mode: str, precision: str, foreign_bytes: int = 0) -> None:
    if mode == "plait":
        serve(partial(plait_step, WORKLOADS[name], precision))
        return
    keep_freed_memory()
    work = importlib.import_module("plait.bench.twins.steps").TwinWork.of(WORKLOADS[name])
    serve(partial(work.step, mode, precision), foreign_bytes)


if __name__ == "__main__":
    contend(sys.argv[1], sys.argv[2], sys.argv[3])
