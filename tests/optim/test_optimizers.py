import numpy as np
import pytest
import torch

import plait
from plait import nn, optim
from plait.backends.cpu.jit import compiler
from tests.support import assert_close, normal


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "l1": 0.01, "l2": 0.1}),
        ("Adam", {}),
        ("Adam", {"betas": (0.0, 0.9), "eps": 1e-3, "l2": 0.1}),
    ],
)
def test_updates_follow_pytorch_while_the_rate_changes(name, options, dtype, monkeypatch):
    torch.manual_seed(0)
    theirs, ours = torch.nn.Linear(37, 19).to(getattr(torch, dtype)), nn.Linear(37, 19, dtype=dtype)
    theirs.weight.data[0] = 0
    ours.load_state_dict(theirs.state_dict())
    net = plait.Network(ours, optimizer=getattr(optim, name)(0.1, **options))
    shared = {key: value for key, value in options.items() if key not in ("l1", "l2")}
    peer = getattr(torch.optim, name)(
        theirs.double().parameters(), 0.1, weight_decay=options.get("l2", 0), **shared
    )
    for step in range(6):
        x, labels = normal(step, (8, 37), dtype=dtype), (np.arange(8) * (step + 1)) % 19
        net.optimizer.lr = peer.param_groups[0]["lr"] = 0.02 / (step + 1)
        peer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            theirs(torch.tensor(x).double()), torch.tensor(labels)
        )
        (loss + options.get("l1", 0) * sum(p.abs().sum() for p in theirs.parameters())).backward()
        peer.step()
        net.step(x, labels)
        monkeypatch.setattr(compiler, "load", lambda *_: pytest.fail("a new plan was made"))
    for key, array in ours.state_dict().items():
        assert_close(array, theirs.state_dict()[key])


def test_one_cycle_rises_and_falls():
    factor = optim.one_cycle(warmup=0.2, start=0.1, end=0.01)
    expected = [0.1, 0.55, 1, 0.505, 0.01]
    assert [factor(done) for done in (0, 0.1, 0.2, 0.6, 1)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(-1), "lr is -1"),
        (lambda: optim.SGD(float("nan")), "must be finite"),
        (lambda: optim.SGD(0.1, nesterov=True), "needs a momentum"),
        (lambda: optim.Adam(betas=(0.9, 1.0)), "two numbers below 1"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        make()
