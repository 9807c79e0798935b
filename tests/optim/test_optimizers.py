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
        ("AdamW", {}),
        ("AdamW", {"weight_decay": 0.3, "l1": 0.01, "l2": 0.1}),
        ("AdaGrad", {}),
        ("AdaGrad", {"lr_decay": 0.3, "initial": 0.1, "l1": 0.01, "l2": 0.1}),
        ("AdaDelta", {}),
        ("AdaDelta", {"rho": 0.5, "eps": 1e-3, "l1": 0.01, "l2": 0.1}),
    ],
)
def test_updates_follow_pytorch_while_the_rate_changes(name, options, dtype, monkeypatch):
    torch.manual_seed(0)
    theirs, ours = torch.nn.Linear(37, 19).to(getattr(torch, dtype)), nn.Linear(37, 19, dtype=dtype)
    theirs.weight.data[0] = 0
    ours.load_state_dict(theirs.state_dict())
    net = plait.Network(ours, optimizer=getattr(optim, name)(0.1, **options))
    renamed = {"initial": "initial_accumulator_value"}
    shared = {renamed.get(k, k): v for k, v in options.items() if k not in ("l1", "l2")}
    kind = getattr(torch.optim, name, None) or getattr(torch.optim, name.capitalize())
    peer, l1, l2 = (
        kind(theirs.double().parameters(), 0.1, **shared),
        *map(options.get, ["l1", "l2"], [0, 0]),
    )
    for step in range(6):
        x, labels = normal(step, (8, 37), dtype=dtype), (np.arange(8) * (step + 1)) % 19
        net.optimizer.lr = peer.param_groups[0]["lr"] = 0.02 / (step + 1)
        peer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            theirs(torch.tensor(x).double()), torch.tensor(labels)
        )
        sizes = sum(l1 * p.abs().sum() for p in theirs.parameters())
        squares = sum(l2 / 2 * p.square().sum() for p in theirs.parameters())
        (loss + sizes + squares).backward()
        penalties = net.optimizer.penalties(ours)
        assert penalties == pytest.approx((sizes.item(), squares.item()), rel=1e-5)
        peer.step()
        net.step(x, labels)
        monkeypatch.setattr(compiler, "load", lambda *_: pytest.fail("a new plan was made"))
    for key, array in ours.state_dict().items():
        assert_close(array, theirs.state_dict()[key])


def test_groups_schedules_and_freezing_follow_pytorch_and_compile_nothing(monkeypatch):
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Linear(4, 3)).double()
    ours = nn.Sequential(nn.Linear(5, 4, dtype="float64"), nn.Linear(4, 3, dtype="float64"))
    ours.load_state_dict(theirs.state_dict())
    groups = {"0": {"lr": 0.02, "betas": (0.5, 0.9)}, "*.bias": {"weight_decay": 0}}
    optimizer = optim.AdamW(0.1, weight_decay=0.5, groups=groups)
    net = plait.Network(ours, loss=nn.CrossEntropy(), optimizer=optimizer)
    first, last = groups["0"], {"lr": 0.1}
    settings = [first, first | {"weight_decay": 0}, last, last | {"weight_decay": 0}]
    pairs = zip(theirs.parameters(), settings, strict=True)
    peer = torch.optim.AdamW([{"params": [p], **own} for p, own in pairs], weight_decay=0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer, 8)
    for step in range(8):
        is_frozen = step in (1, 2, 5)
        (ours.freeze if is_frozen else ours.unfreeze)("0.weight")
        theirs[0].weight.requires_grad = not is_frozen
        x, target = normal(step, (6, 5), (6, 3), dtype="float64")
        peer.zero_grad()
        torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(target)).backward()
        peer.step(), schedule.step()
        net.optimizer.lr_factor = optim.cosine()(step / 8)
        net.optimizer.set_group("0", lr=0.02)
        net.step(x, target)
        if step == 1:
            monkeypatch.setattr(compiler, "load", lambda *_: pytest.fail("a new plan was made"))
    for key, array in ours.state_dict().items():
        assert_close(array, theirs.state_dict()[key])


def test_a_group_that_matches_nothing_is_refused():
    net = plait.Network(nn.Linear(2, 2), optimizer=optim.SGD(1, groups={"fc": {"lr": 0}}))
    with pytest.raises(plait.InvalidArgument, match="groups: 'fc' matches no parameter"):
        net.step(normal(0, (2, 2)), np.arange(2))


def test_step_decay_and_warmup_follow_pytorchs_schedulers():
    s = torch.optim.lr_scheduler

    def warming(peer):
        parts = [s.LinearLR(peer, 0.1, 1, 4), s.CosineAnnealingLR(peer, 12, 0.2)]
        return s.SequentialLR(peer, parts, [4])

    for ours, theirs in [
        (optim.step_decay((0.25, 0.5), factor=0.3), lambda peer: s.MultiStepLR(peer, [4, 8], 0.3)),
        (optim.warmup(0.25, start=0.1, then=optim.cosine(end=0.2)), warming),
        (optim.warmup(0.5, start=0.5), lambda peer: s.LinearLR(peer, 0.5, 1, 8)),
    ]:
        schedule = theirs(peer := torch.optim.SGD([torch.zeros(1)], 1))
        for step in range(16):
            assert ours(step / 16) == pytest.approx(schedule.get_last_lr()[0])
            peer.step(), schedule.step()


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
        (lambda: setattr(optim.AdaDelta(), "rho", 2), "rho is 2"),
        (lambda: optim.Adam(groups={"fc": {"momentum": 0.9}}), "group 'fc': a setting is 'mom"),
        (lambda: optim.Adam(groups={"fc": {"lr": -1}}), "group 'fc': lr is -1"),
        (lambda: optim.Adam(groups=[{"params": []}]), "it must be like"),
        (lambda: optim.step_decay(30), "it must be fractions"),
        (lambda: optim.warmup(0.1, then=optim.cosine), "cannot take 1 inputs"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        make()
