"""An index out of range stops a call before it has changed anything."""

import numpy as np
import pytest

import plait
from plait import nn, optim
from tests.support import full

GOOD, LABELS = np.array([[0, 4, 1], [2, 3, 0]]), np.array([0, 1])
BAD = np.array([[0, 4, 1], [2, 5, 0]])
MESSAGE = r"embedding: indices\[1, 1\] is 5; the table has 5 rows"


class Late(nn.Module):
    """Layers with state come before the look-up, and do not depend on it."""

    def __init__(self):
        self.early = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm(2), nn.Dropout(keep=0.8))
        self.table = nn.Embedding(5, 2)

    def forward(self, indices):
        return self.early(indices.astype("float32")) + self.table(indices).sum(1)


def by_step(net, indices):
    net.step(indices, LABELS)


def by_phases(net, indices):
    net.forward(indices, LABELS)
    net.backward()
    net.update()


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (by_step, {}),
        full(by_step, {"accumulate": 3}),
        full(by_step, {"precision": "float16", "clip_norm": 1}),
        full(by_step, {"debug": True}),
        full(by_phases, {}),
    ],
)
def test_training_goes_on_as_if_the_bad_batches_had_not_come(train, options):
    def trained(*, is_disturbed):
        plait.seed(0)
        net = plait.Network(Late(), optimizer=optim.Adam(0.1), **options)
        for _ in range(6):
            if is_disturbed:
                with pytest.raises(plait.InvalidArgument, match=MESSAGE):
                    train(net, BAD)
            train(net, GOOD)
        return net.state_dict(), net.loss_scale

    np.testing.assert_equal(trained(is_disturbed=True), trained(is_disturbed=False))


@pytest.mark.full
def test_a_refused_forward_leaves_no_pass_and_keeps_the_waiting_gradients():
    net = plait.Network(Late(), optimizer=optim.SGD(0.1))
    net.forward(GOOD, LABELS), net.backward(), net.forward(GOOD, LABELS)
    before = net.gradients()
    for call in net.forward, net.evaluate, lambda x, _: net.predict(x):
        with pytest.raises(plait.InvalidArgument, match=MESSAGE):
            call(BAD, LABELS)
    with pytest.raises(plait.InvalidArgument, match="no forward pass is waiting"):
        net.backward()
    np.testing.assert_equal(net.gradients(), before)
