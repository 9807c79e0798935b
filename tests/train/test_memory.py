"""A budget for a step's workspace, which is met by computing values twice."""

import copy
import random
import re

import numpy as np
import pytest

import plait
from plait import dist, nn, ops, optim
from plait.core import options
from plait.data import Dataset, Split
from plait.runtime import budget
from tests.cli.support import SAMPLE, inside
from tests.dist.launch import on_ranks
from tests.support import full, normal

SHAPE = 4, 8, 12, 12


class Doubling(nn.NumpyLayer):
    calls = 0

    def forward(self, x):
        Doubling.calls += 1
        return 2 * x

    def backward(self, y, dy, x):
        return 2 * dy


class Tangle(nn.Module):
    """Each step takes the latest value and any earlier one."""

    KINDS = "norm", "add", "concat", "dense", "group", "dropout", "gelu", "pool", "softmax"

    def __init__(self, seed, kinds=KINDS, steps=12):
        r, b = random.Random(seed), nn.Builder(seed=seed % 1000)
        self.script = [(r.choice(kinds), r.randint(0, n)) for n in range(steps)]
        widths = [{"concat": 16, "dense": 24}.get(kind, 8) for kind, _ in self.script]
        self.convs = [b.Conv(width, 8, 1) for width in widths]
        self.norms = [b.BatchNorm(8) for _ in widths]
        self.group, self.dropout, self.python = b.GroupNorm(2, 8), b.Dropout(keep=0.8), Doubling()
        self.head = b.Linear(8, 3)

    def forward(self, x):
        made = [x]
        for (kind, earlier), conv, norm in zip(self.script, self.convs, self.norms, strict=True):
            y, other = made[-1], made[earlier]
            if kind in ("concat", "dense"):
                y = ops.concat([ops.tanh(y), ops.relu(other)], axis=1)
            if kind == "dense":
                y = ops.concat([y, ops.max_pool(y, 3, stride=1, padding=1)[:, :8]], axis=1)
            after = {
                "add": lambda y, other=other: ops.relu(y + other),
                "group": self.group,
                "dropout": self.dropout,
                "gelu": ops.gelu,
                "pool": lambda y: ops.max_pool(y, 3, stride=1, padding=1),
                "softmax": lambda y: ops.softmax(y, axis=1),
                "python": self.python,
            }
            made.append(after.get(kind, ops.relu)(norm(conv(y))))
        return self.head(made[-1].mean((2, 3)))


def batch(step, shape=SHAPE):
    return normal(step, shape), np.arange(step, step + shape[0]) % 3


def network(model, **settings):
    return plait.Network(copy.deepcopy(model), optimizer=optim.Adam(0.01), **settings)


def least_for(model, shape=SHAPE, **settings):
    with pytest.raises(plait.DeviceError, match="budget of 1 B is too small") as refusal:
        network(model, memory=1, **settings).plan(*batch(0, shape))
    return int(re.search(r"the least that would do is (\d+) bytes", str(refusal.value))[1])


def assert_same_training(usual, lean, shape=SHAPE, steps=2):
    for step in range(steps):
        assert lean.step(*batch(step, shape)) == usual.step(*batch(step, shape))
    for name, array in lean.state_dict().items():
        assert array.tobytes() == usual.state_dict()[name].tobytes(), name


def check_the_least(model, shape=SHAPE, **settings):
    least = least_for(model, shape, **settings)
    usual, lean = network(model, **settings), network(model, memory=least, **settings)
    plans = [net.plan(*batch(0, shape)) for net in (usual, lean)]
    assert plans[1].workspace_bytes <= least < plans[0].workspace_bytes
    assert "again + " in plans[1].explain()
    assert_same_training(usual, lean, shape)
    return least


@pytest.mark.parametrize("seed", [0, 1, *map(full, range(2, 20))])
def test_the_least_budget_gives_the_same_bits(seed):
    check_the_least(Tangle(seed))


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bfloat16"},
        full({"precision": "float16"}),
        {"accumulate": 2, "clip_norm": 0.1},
    ],
    ids=str,
)
def test_other_kinds_of_step_give_the_same_bits(settings):
    check_the_least(Tangle(1), **settings)


def test_a_gpu_gives_the_same_bits(cuda):
    check_the_least(Tangle(2, ["norm", "add"], steps=6), (2, 8, 8, 8), device="cuda")


def test_a_byte_less_than_the_least_is_refused_and_changes_nothing():
    model = Tangle(1)
    net = network(model, memory=(least := least_for(model)) - 1)
    with pytest.raises(plait.DeviceError, match=f"would do is {least} bytes"):
        net.step(*batch(0))
    for name, array in model.state_dict().items():
        np.testing.assert_array_equal(net.state_dict()[name], array)


def test_a_budget_that_suffices_repeats_nothing():
    model = Tangle(1)
    usual = network(model).plan(*batch(0))
    assert network(model, memory=usual.workspace_bytes).plan(*batch(0)).explain() == usual.explain()


def test_python_code_runs_once():
    model = Tangle(3, ["norm", "norm", "norm", "add", "python"])
    layers, before = sum(kind == "python" for kind, _ in model.script), Doubling.calls
    check_the_least(model)
    assert Doubling.calls - before == 4 * layers > 0


def test_a_step_that_would_not_fit_takes_less_by_default(monkeypatch, caplog):
    model = Tangle(1)
    needed = (usual := network(model)).plan(*batch(0)).workspace_bytes
    monkeypatch.setattr(budget, "_ALWAYS_THERE", 0)
    monkeypatch.setattr(budget, "available_memory", lambda: needed - 1)
    lean = network(model)
    assert lean.plan(*batch(0)).workspace_bytes < 0.9 * needed
    assert "some values are computed twice" in caplog.text
    assert_same_training(usual, lean)
    monkeypatch.setattr(budget, "available_memory", lambda: 0)
    assert network(model).plan(*batch(0)).workspace_bytes <= least_for(model)


def test_fit_names_a_budget_that_does_for_its_short_last_batch_too(monkeypatch):
    model, data = Tangle(1, ["norm"], steps=4), Dataset(Split(*batch(0, (11, *SHAPE[1:]))))
    compiled = budget.Budget.compiled

    def dearer_when_short(own, who, job, change):
        if job.inputs[0].shape[0] == 3 and own.nbytes < 10**8:
            refusal = budget.OverBudgetError("it takes 100 MB")
            refusal.least = 10**8
            raise refusal
        return compiled(own, who, job, change)

    monkeypatch.setattr(budget.Budget, "compiled", dearer_when_short)
    for memory in 1, 10**7:
        net = network(model, memory=memory)
        with pytest.raises(plait.DeviceError, match="it takes 100 MB"):
            plait.fit(net, data, epochs=1, batch_size=4, progress=False)
        assert net.state_dict()["norms.0.num_batches_tracked"] == 0


def ranks_with_budgets_of_their_own():
    mesh, model = dist.Mesh(), Tangle(4, ["norm", "add", "gelu"])
    needed = (usual := network(model, mesh=mesh)).plan(*batch(0)).workspace_bytes
    lean = network(model, mesh=mesh, memory=needed * (0.7, 0.85)[mesh.world.rank])
    assert "again + " in lean.plan(*batch(0)).explain()
    assert_same_training(usual, lean)


def test_ranks_give_the_same_bits():
    on_ranks(2, ranks_with_budgets_of_their_own)


@pytest.mark.full
def test_resnet50_trains_in_half_its_workspace():
    model, shape = plait.models.create("resnet50", classes=3), (8, 3, 224, 224)
    half = (usual := network(model)).plan(*batch(0, shape)).workspace_bytes // 2
    lean = network(model, memory=half)
    assert lean.plan(*batch(0, shape)).workspace_bytes <= half
    assert_same_training(usual, lean, shape)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("2GB", 2e9),
        (" 1.5 gib ", 3 << 29),
        ("512M", 512e6),
        ("64KiB", 65536),
        ("77", 77),
        (4e9, 4e9),
    ],
)
def test_a_size_may_have_a_unit(given, expected):
    assert options.byte_count("Network", "memory", given) == expected


@pytest.mark.parametrize(
    "given", ["", "lots", "-1GB", "1,5GB", "2 GBs", "9" * 400, 0, 0.5, True, [1]]
)
def test_a_bad_size_is_refused(given):
    with pytest.raises(plait.InvalidArgument, match="Network: memory is"):
        plait.Network(nn.Linear(2, 2), memory=given)


def test_the_command_names_the_least_budget(tmp_path):
    with pytest.raises(plait.DeviceError, match="the least that would do is"):
        inside("train", SAMPLE, "--memory", "1kB", "--epochs", 1, "--out", tmp_path)
