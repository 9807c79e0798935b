"""Ctrl-C at any moment, more threads than processors, and many steps."""

import pytest

from tests.support import python

NETWORK = """
import hashlib, numpy as np, plait
from plait import nn, optim

def network(*extra, **options):
    plait.seed(0)
    layers = nn.Conv(8, 16, 3), nn.BatchNorm(16), nn.ReLU(), *extra, nn.Dropout(keep=0.9)
    model = nn.Sequential(*layers, nn.MaxPool(2), nn.Flatten(), nn.Linear(256, 3))
    return plait.Network(model, optimizer=optim.Adam(), **options)

def digest(net):
    return hashlib.sha256(b"".join(x.tobytes() for x in net.state_dict().values())).hexdigest()

x, labels = plait.ops.random_normal((32, 8, 10, 10), seed=0), np.arange(32) % 3
"""

INTERRUPTED = """
import random, signal, time

class Halved(nn.NumpyLayer):
    def forward(self, x):
        return x / 2
    def backward(self, y, dy, x):
        return dy / 2

def stop(*_):
    signal.raise_signal(signal.SIGINT)

def interrupted(work, seconds):
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while True:
            work()
    except KeyboardInterrupt:
        pass

signal.signal(signal.SIGALRM, stop)
r, net, twin = random.Random(0), network({options}), network({options})
steps = lambda net: int(net.state_dict()["1.num_batches_tracked"])
window = 0.2
for n in range({count}):
    if n == 5:  # The first few come while it plans and compiles.
        for _ in range(3):
            start = time.perf_counter()
            net.step(x, labels)
        window = 3 * (time.perf_counter() - start)  # Every part of a step, on any machine.
    interrupted(lambda: net.step(x, labels), r.uniform(1e-5, window))
    while steps(twin) < steps(net):
        twin.step(x, labels)
    assert digest(net) == digest(twin), f"interrupt {{n}} left part of a step"
    assert net.predict(x).tobytes() == twin.predict(x).tobytes(), f"stale after interrupt {{n}}"
print(steps(net))
"""


@pytest.mark.parametrize("count", [150, pytest.param(2000, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "options", ["", "Halved()", "accumulate=3", "precision='float16'", "clip_norm=1, debug=True"]
)
def test_ctrl_c_leaves_a_whole_number_of_steps(options, count):
    code = NETWORK + INTERRUPTED.format(options=options, count=count)
    assert int(python(code, timeout=300)) > 10


def test_ctrl_c_at_the_end_of_a_trace_leaves_no_trace_open():
    """The moment is too short for a timer to find, so a profiler's hook makes it."""
    code = """
import sys
def stop(frame, event, _):
    generator = getattr(frame.f_locals.get("self"), "gen", None)
    if frame.f_code.co_name == "__exit__" and getattr(generator, "__name__", "") == "tracing":
        raise KeyboardInterrupt
net = network()
try:
    sys.setprofile(stop)
    net.step(x, labels)
except KeyboardInterrupt as error:
    print(net.predict(x).shape)
"""
    assert python(NETWORK + code) == "(32, 3)\n"


@pytest.mark.parametrize("steps", [100, pytest.param(3000, marks=pytest.mark.full)])
def test_far_more_threads_than_processors_give_the_same_bits(steps):
    code = f"""
import os, threading
from concurrent.futures import ThreadPoolExecutor
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
x, labels = np.tile(x, (8, 1, 1, 1)), np.tile(labels, 8)

def trained(net):
    for _ in range({steps}):
        net.step(x, labels)
    return digest(net)

with ThreadPoolExecutor(3) as pool:
    print(*set(pool.map(trained, [network() for _ in range(3)])))
print(sum(thread.name == "plait-worker" for thread in threading.enumerate()))
"""
    one, many = (python(NETWORK + code, PLAIT_THREADS=n).split() for n in ("1", "64"))
    assert one[:-1] == many[:-1]
    assert len(one) == 2
    assert int(many[-1]) >= 8


@pytest.mark.parametrize("steps", [3000, pytest.param(20_000, marks=pytest.mark.full)])
def test_memory_is_flat_over_a_long_run(steps, tmp_path):
    """With all that `fit` does: batches, augmentation, a schedule, validation, logs and saves."""
    code = f"""
import gc, psutil, sys
from plait.data import Augmentation, Dataset, Split
many = Split(np.tile(x, (25, 1, 1, 1)), np.tile(labels, 25))
data = Dataset(many, validation=Split(x, labels))
seen = []

def measure(epoch, log):
    gc.collect()
    process = psutil.Process()
    handles = process.num_fds() + process.num_threads()
    seen.append((process.memory_info().rss, sys.getallocatedblocks(), handles))

plait.fit(
    network(), data, epochs={steps} // 100, batch_size=8, schedule=optim.cosine(), progress=False,
    augmentation=Augmentation(crop=0.2, flip=True), out={str(tmp_path)!r}, after_epoch=measure,
)
fifth = len(seen) // 5
print(*np.min(seen[-fifth:], 0) - np.max(seen[fifth : 2 * fifth], 0))
"""
    resident, objects, handles = map(int, python(NETWORK + code, timeout=600).split())
    assert resident < 2 << 20
    assert objects < steps // 4
    assert handles <= 0
