import numpy as np
import pytest
import torch

import plait
from plait import nn, optim
from tests.support import assert_close, normal


def test_a_network_of_every_layer_follows_pytorch_in_float64():
    t, wide = torch.nn, {"dtype": "float64"}
    theirs = t.Sequential(
        t.Conv2d(3, 10, 3, 2, 1), t.BatchNorm2d(10, momentum=0.3), t.LeakyReLU(0.2),
        t.MaxPool2d(3, 2, 1), t.Conv2d(10, 12, (1, 2), groups=2, bias=False), t.ReLU(),
        t.AvgPool2d(2, 1, 1, count_include_pad=False), t.AdaptiveAvgPool2d(1), t.Flatten(),
        t.Linear(12, 4),
    ).double()  # fmt: skip
    ours = nn.Sequential(
        nn.Conv(3, 10, 3, stride=2, padding=1, **wide), nn.BatchNorm(10, momentum=0.3, **wide),
        nn.LeakyReLU(0.2), nn.MaxPool(3, stride=2, padding=1),
        nn.Conv(10, 12, (1, 2), groups=2, bias=False, **wide), nn.ReLU(),
        nn.AvgPool(2, stride=1, padding=1), nn.GlobalAvgPool(), nn.Flatten(),
        nn.Linear(12, 4, **wide),
    )  # fmt: skip
    ours.load_state_dict(theirs.state_dict())
    net = plait.Network(ours, optimizer=optim.SGD(0.1, momentum=0.9))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9)
    for step in range(5):
        x, labels = normal(step, (6, 3, 13, 15), **wide), (np.arange(6) + step) % 4
        optimizer.zero_grad()
        loss = t.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        assert net.step(x, labels) == pytest.approx(loss.item(), rel=1e-12)
    for name, array in ours.state_dict().items():
        assert_close(array, theirs.state_dict()[name], 1e-11)
    assert_close(ours(x), theirs.eval()(torch.tensor(x)).detach(), 1e-11)


def test_a_seed_fixes_the_first_weights_which_have_pytorchs_spread():
    def weights(seed):
        plait.seed(seed)
        return nn.Conv(16, 64, 5).state_dict()["weight"]

    np.testing.assert_array_equal(weights(1), weights(1))
    assert not np.array_equal(weights(1), weights(2))
    assert 0.0499 < np.abs(weights(1)).max() <= 0.05
    assert weights(1).std() == pytest.approx(0.05 / 3**0.5, rel=0.02)


def test_dropout_takes_a_new_mask_each_step_and_none_in_inference():
    class Masked(nn.Module):
        def __init__(self):
            self.weight, self.dropout = nn.Parameter(np.zeros((1, 1000))), nn.Dropout(keep=0.5)

        def forward(self, x):
            return self.dropout(x + self.weight)

    model, ones = Masked(), np.ones((1, 1000))
    net = plait.Network(
        model, loss=lambda y, t: plait.ops.reshape(y @ t, ()), optimizer=optim.SGD(0.5)
    )
    np.testing.assert_array_equal(net.predict(ones), ones)
    net.step(ones, ones.T), net.step(ones, ones.T)
    values, counts = np.unique(model.weight.value, return_counts=True)
    assert values.tolist() == [-2, -1, 0]
    assert np.abs(counts - [250, 500, 250]).max() < 60


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv(3, 0, 3), "out_channels is 0"),
        (lambda: nn.Conv(3, 4, 3, groups=2), "must divide in_channels 3"),
        (lambda: nn.Linear(2.5, 3), "in_features is 2.5"),
        (lambda: nn.BatchNorm(4, momentum=2), "momentum is 2"),
        (lambda: nn.Dropout(keep=0), "keep is 0"),
        (lambda: nn.Sequential(nn.ReLU), "layer 0 is <class"),
        (lambda: nn.Sequential([nn.ReLU()]), "must be a layer"),
        (lambda: nn.Parameter(np.arange(3)), "must be a float array"),
        (lambda: nn.Residual(nn.Linear(3, 1))(normal(0, (2, 3))), r"gives \(2, 1\) and the short"),
    ],
)
def test_bad_layers_are_refused(make, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        make()
