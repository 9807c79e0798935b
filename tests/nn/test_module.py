import copy
import pickle

import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from tests.support import assert_close, normal


class Custom(nn.Module):
    def __init__(self):
        self.gain = nn.Parameter(np.full(4, 2, np.float32))
        self.stages = [nn.Linear(3, 4), {"norm": nn.BatchNorm(4)}]
        self.again = self.stages[0]
        self.shift = 0.0

    def forward(self, x):
        return self.stages[1]["norm"](self.again(x)) * self.gain + self.shift


def test_parts_are_found_in_attributes_lists_and_dicts():
    model = Custom()
    norm = [f"stages.1.norm.{name}" for name in ("weight", "bias")]
    assert list(model.parameters()) == ["gain", "stages.0.weight", "stages.0.bias", *norm]
    assert {"again.weight", "stages.1.norm.running_var"} < set(model.state_dict())


def test_a_direct_call_is_inference_and_follows_every_change():
    model, x = Custom(), normal(0, (5, 3))
    state = model.state_dict()
    y = (x @ state["again.weight"].T + state["again.bias"]) / np.sqrt(1 + 1e-5)
    assert_close(model(x), 2 * y)
    model.load_state_dict(state | {"gain": np.ones(4)})
    assert_close(model(x[:2]), y[:2])
    model.shift = 5.0
    assert_close(model(x), y + 5)
    model.stages[1]["norm"] = nn.ReLU()
    assert_close(model(x), np.maximum(y, 0) * np.sqrt(1 + 1e-5) + 5)


def test_training_is_true_only_while_a_step_is_traced():
    seen = []

    class Spy(nn.Linear):
        def forward(self, x):
            seen.append(self.training)
            return super().forward(x)

    model, x, labels = nn.Sequential(Spy(3, 2)), normal(0, (4, 3)), np.zeros(4, int)
    net = plait.Network(model, optimizer=optim.SGD(0.1))
    for _ in range(2):
        net.step(x, labels), net.predict(x), net.evaluate(x, labels), model(x)
    assert seen == [True, False, False, False]
    assert not model.training


def test_loading_names_every_problem_and_changes_nothing():
    model = Custom()
    before = model.state_dict()
    state = {name: array + 1 for name, array in before.items() if name != "gain"}
    state |= {"extra": np.ones(1), "again.bias": np.ones(5, np.float32)}
    message = r"'extra' is not in the model; 'gain' is missing; 'again.bias' is float32 \(5,\), not"
    with pytest.raises(plait.InvalidArgument, match=message):
        model.load_state_dict(state)
    np.testing.assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_its_own_parameters(duplicate):
    model, x = nn.Sequential(nn.Linear(3, 2)), normal(0, (4, 3))
    before, twin = model(x), duplicate(model)
    plait.Network(twin, optimizer=optim.SGD(1.0)).step(x, np.zeros(4, int))
    np.testing.assert_array_equal(model(x), before)
    assert not np.array_equal(twin(x), before)


def test_a_model_that_does_not_fit_names_the_layer_and_both_shapes():
    model = nn.Sequential(nn.Conv(3, 8, 3), nn.Sequential(ops.relu, nn.Conv(4, 8, 3)))
    message = r"^layer 1\.1 \(Conv\): conv: the input \(2, 8, 6, 6\) .* \(8, 4, 3, 3\)"
    with pytest.raises(plait.InvalidArgument, match=message):
        model(normal(0, (2, 3, 8, 8)))
