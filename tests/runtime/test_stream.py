import threading

import numpy as np
import pytest

import plait
from plait import ops
from tests.support import normal

# Only a broken stream would wait this long.
PATIENCE = 60


@pytest.fixture(scope="module")
def double_and_add_one():
    return plait.plan(lambda x: x * 2 + 1, plait.spec((1000,)))


def test_work_keeps_its_order_and_the_caller_does_not_wait(double_and_add_one):
    x, gate = np.zeros(1000, np.float32), threading.Event()
    with plait.Stream() as stream:
        stream.call(gate.wait, PATIENCE)
        for _ in range(3):
            double_and_add_one(x, out=x, stream=stream)
            stream.call(ops.multiply, x, x, out=x)
        y, event = double_and_add_one(x, stream=stream), stream.record()
        assert not x.any()
        assert not event.done
        gate.set()
    assert event.done
    assert (y == 2 * 19**2 + 1).all()


def test_a_stream_waits_for_another_streams_event(double_and_add_one):
    x, gate, first, second = (
        np.zeros(1000, np.float32),
        threading.Event(),
        plait.Stream(),
        plait.Stream(),
    )
    first.call(gate.wait, PATIENCE)
    double_and_add_one(x, out=x, stream=first)
    reached = threading.Event()
    second.call(reached.set)
    second.wait(first.record())
    y = double_and_add_one(x, stream=second)
    assert reached.wait(PATIENCE)
    assert not second.record().done
    gate.set()
    second.synchronize()
    assert (y == 3).all()


def test_an_error_is_raised_at_synchronize_and_stops_the_work_behind_it(double_and_add_one):
    logits, labels, x = normal(0, (2, 3)), np.array([0, 1]), np.zeros(1000, np.float32)
    loss, stream, other = (
        plait.plan(ops.cross_entropy, logits, labels),
        plait.Stream(),
        plait.Stream(),
    )
    stream.call(labels.fill, 7)
    loss(logits, labels, stream=stream)
    double_and_add_one(x, out=x, stream=stream)
    other.wait(stream.record())
    double_and_add_one(x, out=x, stream=other)
    for failed in other, stream:
        with pytest.raises(plait.InvalidArgument, match="sample 0 has label 7"):
            failed.synchronize()
    assert not x.any()
    double_and_add_one(x, out=x, stream=stream)
    stream.synchronize()
    assert (x == 1).all()


def test_misuse_is_refused_and_never_hangs(double_and_add_one):
    stream = plait.Stream()
    with pytest.raises(plait.InvalidArgument, match="input 0 is"):
        double_and_add_one(np.zeros(3, np.float32), stream=stream)
    with pytest.raises(plait.InvalidArgument, match=r"expected a plait\.Stream"):
        double_and_add_one(np.zeros(1000, np.float32), stream=0)
    with pytest.raises(plait.InvalidArgument, match="must be aligned"):
        double_and_add_one(np.zeros(4001, np.uint8)[1:].view(np.float32), stream=stream)
    stream.call(stream.synchronize)
    with pytest.raises(plait.InvalidArgument, match="cannot wait for that same stream"):
        stream.synchronize()
