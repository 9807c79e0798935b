"""A cached plan follows what `forward` reads from outside its arguments."""

import argparse
import configparser
import functools
import random
import types

import numpy as np
import pytest
import torch

import plait
from plait import nn, ops, optim

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def program(source, **names):
    """The globals of a script that has a `Model`, which counts its traces in `traces`."""
    space = {"__name__": "__main__", "np": np, "nn": nn, "ops": ops, "traces": [], **names}
    exec(source, space)
    return space


def with_forward(setup, expression, **names):
    source = f"""
held = None
{setup}
class Model(nn.Module):
    scale = 2.0
    table = np.full(3, 2, np.float32)
    def __init__(self):
        self.own = np.full(3, 2, np.float32)
        self.held = held
    @property
    def twice(self):
        return self.scale
    def forward(self, x):
        traces.append(1)
        return {expression}
"""
    space = program(source, **names)
    space["model"] = space["Model"]()
    return space


TWOS = "A = np.full(3, 2, np.float32)"
SETTINGS = "class Settings:\n    rate = 2\n    def get(self):\n        return self.rate\n"
MASKED = "A = np.ma.array([1, 3], dtype='f', fill_value=3)"
OBJECTS = "A = np.empty(2, object)\nA[0], A[1] = [2], np.full(3, 2, 'f')"
LAYER = "a = torch.nn.Linear(1, 1).requires_grad_(False)\na.bias[:] = 2\n"
# The setup, what forward returns, and a change that turns the factor 2 into 3.
VARIABLES = [
    ("k = 2", "x * k", "k = 3"),
    ("on = False", "x * (3 if on else 2)", "on = True"),
    ("k = 2\ndef helper(x):\n    return x * k", "helper(x)", "k = 3"),
    ("helper = lambda x: x * 2", "helper(x)", "helper = lambda x: x * 3"),
    ("k = [2]\ndef helper(x, k=k):\n    return x * k[0]", "helper(x)", "k[0] = 3"),
    ("k = 2", "[x * k for _ in range(1)][0]", "k = 3"),
    ("", "x * self.scale", "Model.scale = 3"),
    ("", "x * self.scale", "model.scale = 3"),
    ("", "x * type(self).scale", "Model.scale = 3"),
    ("", "x * self.twice", "Model.scale = 3"),
    ("", "x * getattr(self, 'sca' + 'le'.lower())", "Model.scale = 3"),
    ("", "x * getattr(self, 'later', 2)", "Model.later = 3"),
    ("c = {'a': 2, 'b': 2}\nk = 'b'", "x * c[k if k else 'a']", "c['b'] = 3"),
    ("c = {'a': 2, 'b': 2}\nk = 'b'", "x * c.get(k or 'a')", "c['b'] = 3"),
    ("", "x * 2", "Model.forward = lambda self, x: x * 3"),
    ("c = {'a': {'k': 2}}", "x * c['a']['k']", "c['a']['k'] = 3"),
    ("c = {}", "x * c.get('k', 2)", "c['k'] = 3"),
    ("c = {'k': 2}", "x * sum(c.values())", "c['more'] = 1"),
    ("c = argparse.Namespace(k=2)", "x * c.k", "c.k = 3"),
    ("c = types.ModuleType('c')\nc.k = 2", "x * c.k", "c.k = 3"),
    (SETTINGS + "c = Settings()", "x * c.get()", "c.rate = 3"),
    (SETTINGS + "held = Settings()", "x * self.held.get()", "Settings.rate = 3"),
    (SETTINGS, "x * Settings().rate", "Settings.rate = 3"),
    ("class C:\n    __slots__ = ('k',)\nc = C()\nc.k = 2", "x * c.k", "c.k = 3"),
    ("k = 2\nheld = functools.partial(lambda n, x: x * n * k, 1)", "self.held(x)", "k = 3"),
    ("k = 2\nheld = nn.Sequential(lambda x: x * k)", "self.held(x)", "k = 3"),
    ("other = nn.Scaled(nn.Identity(), output=2)", "other(x)", "other.output = 3"),
    ("p = nn.Parameter(np.float32([2]))", "x * float(p.value[0])", "p.load(np.float32([3]))"),
    (
        "def make(k):\n    def put(new):\n        nonlocal k\n        k = new\n"
        "    return lambda x: x * k, put\nheld, put = make(2)",
        "self.held(x)",
        "put(3)",
    ),
    # NumPy works on these while the model is traced.
    (TWOS, "x * (A + 0)", "A[:] = 3"),
    (TWOS, "x * float(A[0])", "A[:] = 3"),
    (TWOS, "x * A.copy()", "A[:] = 3"),
    (TWOS, "x * A / A * (2 if A.max() < 3 else 3)", "A[:] = 3"),
    (TWOS, "x * A / A * float(A.max())", "A[:] = 3"),
    (TWOS + "\nB = A", "x * A / A * B.mean()", "A[:] = 3"),
    (TWOS + "\ndef helper(x, a):\n    return x * a / a * a.max()", "helper(x, A)", "A[:] = 3"),
    (TWOS + "\nheld = nn.Apply(lambda x, a: x * a.max(), a=A)", "self.held(x)", "A[:] = 3"),
    ("", "x * self.own.max()", "model.own = model.own + 1"),
    ("A = np.ones(2)", "x * len(A)", "A = np.ones(3)"),
    ("A = torch.full((3,), 2.0)", "x * A[:]", "A += 1"),
    (TWOS + "\ndef f(v):\n    return v * A", "(f(x) + f(np.ones(3, 'f')) * x) / 2", "A[:] = 3"),
    (
        "c = configparser.ConfigParser()\nc['m'] = {'k': 2}",
        "x * int(c['m']['k'])",
        "c['m']['k'] = '3'",
    ),
    ("held = torch.nn.Linear(1, 1)\nk = 2", "x * k", "k = 3"),
    ("c = argparse.Namespace(k='relu', step=0)\nk = 2", "getattr(ops, c.k)(x * k)", "k = 3"),
    (MASKED, "x * float(A.mean())", "A[0] = np.ma.masked"),
    (MASKED, "x * float(A.mean())", "A = np.ma.array(A, mask=[1, 0])"),
    (MASKED + "\nA[0] = 2", "x * A.filled()[:1]", "A[0] = np.ma.masked"),
    ("A = np.ma.array([1], mask=True, fill_value=2)", "x * int(A.filled()[0])", "A.fill_value = 3"),
    (OBJECTS, "x * A[0][0]", "A[0][0] = 3"),
    (OBJECTS + "\nheld = A", "x * self.held[0][0]", "A[0][0] = 3"),
    (OBJECTS, "x * float(A[1].max())", "A[1][:] = 3"),
    (OBJECTS, "x * A[0][0]", "A = A.copy()\nA[0] = [3]"),
    (LAYER + "c = torch.nn.Sequential(a)", "x * float(c[0].bias)", "a.bias += 1"),
    (
        LAYER + "held = torch.nn.ModuleDict({'a': a})",
        "x * float(self.held['a'].bias)",
        "a.bias += 1",
    ),
    (LAYER + "c = torch.nn.ModuleList([a, a])", "x * len(c)", "c.append(a)"),
    (LAYER + "c = torch.nn.ParameterList([a.bias])", "x * float(c[0])", "a.bias += 1"),
    (LAYER, "x * float(a.state_dict()['bias'])", "a.bias += 1"),
]
INPUTS = [
    (TWOS, "x * A", "A[:] = k"),
    (TWOS, "A * x", "A[:] = k"),
    (TWOS, "x * A", "A = np.full(3, k, np.float32)"),
    (TWOS, "ops.multiply(x, A[None, : A.shape[0]])", "A[:] = k"),
    (TWOS, "x * A.reshape(1, -1)", "A[:] = k"),
    (TWOS + "\nc = {'a': A}", "x * c['a']", "A[:] = k"),
    (TWOS + "\nheld = [A]", "x * self.held[0]", "held[0] = np.full(3, k, np.float32)"),
    (TWOS + "\nheld = (lambda a: lambda x: x * a)(A)", "self.held(x)", "A[:] = k"),
    ("A = torch.ones(3)", "x * A", "A.data = torch.full((3,), float(k))"),
    (TWOS + "\ndef f(x):\n    a = A[:3]\n    return x * a", "f(x)", "A[:] = k"),
    ("", "x * self.table", "Model.table[:] = k"),
    ("", "x * self.own", "model.own[:] = k"),
    ("", "x * self.own", "model.own = np.full(3, k, np.float32)"),
]
LIBRARIES = {x.__name__: x for x in (argparse, configparser, functools, types, torch)}


@pytest.mark.parametrize(("setup", "expression", "change"), VARIABLES)
def test_a_change_is_followed_and_nothing_else_traces_again(setup, expression, change):
    space = with_forward(setup, expression, **LIBRARIES)
    for _ in range(3):
        np.testing.assert_array_equal(space["model"](X), X * 2)
    assert len(space["traces"]) == 1
    exec(change, space)
    np.testing.assert_array_equal(space["model"](X), X * 3)


@pytest.mark.parametrize(("setup", "expression", "change"), INPUTS)
def test_an_array_that_goes_to_an_operator_is_an_input(setup, expression, change):
    space = with_forward(setup, expression, torch=torch)
    for space["k"] in range(2, 6):
        exec(change, space)
        np.testing.assert_array_equal(space["model"](X), X * space["k"])
    assert len(space["traces"]) == 1


def test_steps_scores_and_gradients_follow_the_model_and_the_loss():
    weights, factor = np.ones(3, np.float32), 1

    def loss(y, target):
        return ops.mse(y * weights, target)

    model = nn.Sequential(nn.Linear(3, 3), lambda x: x * factor)
    net = plait.Network(model, loss=loss, optimizer=optim.SGD(0))
    for factor, weights[0] in (1, 1), (2, 1), (2, 5), (1, 5):
        wanted = pytest.approx(np.mean((model[0](X) * factor * weights) ** 2), 1e-5)
        assert (net.step(X, 0 * X), net.evaluate(X, 0 * X).loss) == (wanted, wanted)
        assert net.forward(X, 0 * X) == wanted
        np.testing.assert_allclose(model.gradients(X, X)[1]["0.bias"], X.sum(0) * factor)


def test_retracing_names_the_variable_once_and_a_switch_keeps_its_plans(caplog):
    space = with_forward("warmth = 0", "x * warmth")
    for space["warmth"] in [1, 2] * 5:
        space["model"](X)
    assert (len(space["traces"]), caplog.messages) == (2, [])
    for space["warmth"] in range(3, 12):
        space["model"](X)
    assert ["warmth keeps changing" in line for line in caplog.messages] == [True]
    layer = nn.Sequential(nn.Scaled(nn.Identity()))
    for layer[0].output in range(5):
        layer(X)
    assert "0.output keeps changing" in caplog.messages[1]


def test_what_forward_only_writes_or_does_not_read_costs_no_trace():
    space = program("""
calls, notes, seen, other = 0, {"n": 0}, {}, {"k": 2, "step": 0}
class Model(nn.Module):
    def forward(self, x):
        global calls
        calls += 1
        notes["n"] += 1
        seen["y"] = x * other["k"]
        return seen["y"]
""")
    model = space["Model"]()
    for space["other"]["step"] in range(3):
        model(X), model(X[:1])
    assert space["calls"] == 2


def test_data_that_forward_does_not_read_is_not_compared():
    space = program(
        """
class Data:
    classes, images = 2, np.zeros((9, 3))
    def __getitem__(self, n):
        return self.images[n]
data, args = Data(), argparse.Namespace(activation="relu", step=0)
class Model(nn.Module):
    def __init__(self):
        self.layer0, self.history = nn.Identity(), np.zeros(9)
    def forward(self, x):
        traces.append(1)
        return getattr(ops, args.activation)(getattr(self, f"layer{0}")(x)) * data.classes
""",
        argparse=argparse,
    )
    model = space["Model"]()
    for space["args"].step in range(3):
        model(X)
        model.history[:] = space["data"].images[:] = space["args"].step + 1
    assert len(space["traces"]) == 1


def test_a_counter_that_forward_reads_goes_on_counting():
    space = program("""
step = 0
class Model(nn.Module):
    def forward(self, x):
        global step
        step += 1
        return x * step
""")
    model = space["Model"]()
    assert [model(X)[0, 1] for _ in range(3)] == [1, 2, 3]


def test_a_plan_keeps_its_copy():
    space = with_forward(TWOS + "\nk = 1", "x * A * k")
    plan = plait.plan(space["model"], X)
    exec("A[:] = 3; k = 2", space)
    np.testing.assert_array_equal(plan(X), X * 2)


@pytest.mark.parametrize(
    ("setup", "numbers"),
    [
        ("", "np.random.rand(3).astype('f')"),
        ("", "np.random.normal(size=3)"),
        ("from numpy.random import rand", "rand()"),
        ("", "(np.random.rand() < 2) * 1"),
        ("", "random.random()"),
        ("", "random.Random().random()"),
        ("", "np.random.default_rng().random()"),
        ("seed = None", "np.random.default_rng(seed).random()"),
        ("", "np.random.RandomState().rand()"),
        ("rng = np.random.default_rng(0)", "rng.random()"),
        ("held = np.random.RandomState(0)", "self.held.rand()"),
        ("", "torch.ones(3).normal_()"),
        ("seed = None", "(seed and np.random.seed(seed) or np.random.rand())"),
        ("", "(random.seed(0) or np.random.rand())"),
    ],
)
def test_numbers_that_would_be_drawn_once_are_refused(setup, numbers):
    space = with_forward(setup, f"x + {numbers}", random=random, torch=torch)
    with pytest.raises(plait.InvalidArgument, match=r"draws random numbers .* nn\.Noise"):
        space["model"](X)


@pytest.mark.parametrize(
    "numbers",
    [
        "np.random.default_rng(0).random()",
        "np.random.RandomState(0).rand()",
        "random.Random(0).random()",
        "(np.random.seed(0) or np.random.rand())",
    ],
)
def test_a_generator_that_is_seeded_inside_is_fine(numbers):
    space = with_forward("", f"x + {numbers}", random=random)
    np.testing.assert_allclose(space["model"](X), X + eval(numbers, space), 1e-6)


def test_a_numpy_layer_draws_at_every_call():
    space = program("""
rng = np.random.default_rng(0)
class Jitter(nn.NumpyLayer):
    def forward(self, x):
        return x + rng.random() + np.random.rand()
class Model(nn.Module):
    def __init__(self):
        self.jitter = Jitter()
    def forward(self, x):
        traces.append(1)
        return self.jitter(x)
""")
    model = space["Model"]()
    assert len({model(X)[0, 0] for _ in range(3)}) == 3
    assert len(space["traces"]) == 1
