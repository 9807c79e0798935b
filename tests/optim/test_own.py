"""Optimisers written in operators, and lower rates for earlier layers."""

import numpy as np
import pytest
import torch

import plait
from plait import nn, ops, optim
from tests.support import assert_close, normal
from tests.train.test_own_figures import DATA, QUIET, StopAt

X, LABELS = normal(0, (6, 3, 8, 8)), np.arange(6) % 3


class Heavy(optim.Optimizer):
    def __init__(self, lr, momentum, **options):
        self.momentum = momentum
        super().__init__(lr, **options)

    def update(self, w, g, lr, memory):
        memory[0] = self.momentum * memory[0] + g
        return w - lr * memory[0]


def network(optimizer):
    plait.seed(0)
    layers = nn.Conv(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 200), nn.Linear(200, 3)
    return plait.Network(nn.Sequential(*layers), optimizer=optimizer)


def test_one_of_your_own_has_groups_penalties_and_settings_that_can_change():
    options = {"l2": 0.1, "groups": {"3.*": {"momentum": 0.5, "lr": 0.02}}}
    nets = network(Heavy(0.01, 0.9, **options)), network(optim.SGD(0.01, momentum=0.9, **options))
    for net in nets:
        for step in range(4):
            net.optimizer.momentum = 0.9 if step < 2 else 0.3
            net.step(X, LABELS)
    for ours, theirs in zip(*(net.state_dict().values() for net in nets), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (lambda self, w, g, lr, memory: None, "its result is None"),
        (lambda self, w, g, lr, memory: memory.__setitem__(0, g.sum()), r"memory\[0\] is"),
        (lambda self, w, g: w, "update"),
    ],
)
def test_an_update_that_does_not_fit_is_refused(update, cause):
    with pytest.raises(plait.InvalidArgument, match=cause):
        network(type("Odd", (optim.Optimizer,), {"update": update})(0.1)).step(X, LABELS)


def test_muon_follows_pytorchs_for_matrices_and_adamw_for_the_rest():
    net = network(optim.Muon(0.01, weight_decay=0.1, groups={"4.*": {"orthogonal": False}}))
    start = net.state_dict()
    theirs = {name: torch.tensor(x.reshape(len(x), -1)) for name, x in start.items()}
    matrices = [theirs["0.weight"], theirs["3.weight"]]
    others = [x for name, x in theirs.items() if name not in ("0.weight", "3.weight")]
    peers = (
        torch.optim.Muon(matrices, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.01, weight_decay=0.1),
    )
    for step in range(3):
        net.forward(normal(step, (200, 3, 8, 8)), np.arange(200) % 3), net.backward()
        for name, gradient in net.gradients().items():
            theirs[name].grad = torch.tensor(gradient).reshape(theirs[name].shape)
        net.update(), peers[0].step(), peers[1].step()
    for name in "0.weight", "0.bias", "3.bias", "4.weight":
        ours = net.state_dict()[name] - start[name]
        wanted = theirs[name].numpy().reshape(ours.shape) - start[name]
        # PyTorch iterates in bfloat16.
        assert np.linalg.norm(ours - wanted) < (
            0.05 if name == "0.weight" else 1e-4
        ) * np.linalg.norm(wanted)


def test_a_run_with_muon_learns_and_resumes_exactly(tmp_path):
    def run(name, **options):
        net = network(optim.Muon(0.01))
        return plait.fit(net, DATA, epochs=3, out=tmp_path / name, **QUIET, **options)

    assert run("whole")[-1].validation.accuracy == 1
    run("cut", observers=[StopAt(6)]), run("cut", resume=True)
    last = [(tmp_path / name / "last.safetensors").read_bytes() for name in ("whole", "cut")]
    assert last[0] == last[1]


class Backwards(nn.Module):
    def __init__(self):
        self.last, self.norm = nn.Linear(5, 3), nn.BatchNorm(5)
        self.middle, self.first = nn.Linear(5, 5), nn.Linear(4, 5)

    def forward(self, x):
        x = self.norm(self.first(x))
        return self.last(x + ops.tanh(self.middle(x)))


def test_tapered_rates_follow_the_order_of_the_layers():
    net, x = plait.Network(Backwards(), optimizer=optim.SGD(0.5)), normal(0, (6, 4))
    net.optimizer.taper(net.model, x, first=0.01)
    before = net.state_dict()
    net.forward(x, LABELS), net.backward()
    gradients = net.gradients()
    net.update()
    for name, gradient in gradients.items():
        share = {"middle": 0.1, "last": 1}.get(name.split(".")[0], 0.01)
        assert_close(net.state_dict()[name], before[name] - 0.5 * share * gradient, 1e-6)
