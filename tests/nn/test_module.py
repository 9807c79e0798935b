import copy
import dataclasses
import pickle
import types

import numpy as np
import pytest
import torch

import plait
from plait import nn, ops, optim
from plait.nn.versions import Versions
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


def test_any_layer_blends_its_output_and_its_gradients_into_earlier_values():
    block = nn.Sequential(nn.Vanilla(2, 2, 3, padding=1), nn.BatchNorm(2))
    x, dy, earlier = normal(0, *[(3, 2, 5, 5)] * 3)
    state, (dx, grads) = block.state_dict(), block.gradients(x, dy, training=True)
    np.testing.assert_equal(block.state_dict(), state)
    peer = torch.nn.Sequential(
        torch.nn.Conv2d(2, 2, 3, padding=1), torch.nn.LeakyReLU(), torch.nn.BatchNorm2d(2)
    )
    peer[0].load_state_dict({k: torch.tensor(v) for k, v in block[0].state_dict().items()})
    peer(leaf := torch.tensor(x, requires_grad=True)).backward(torch.tensor(dy))
    for ours, theirs in zip([dx, *grads.values()], [leaf, *peer.parameters()], strict=True):
        assert_close(ours, theirs.grad)

    out, sums = earlier.copy(), {name: np.ones_like(grad) for name, grad in grads.items()}
    assert block(x, out=out, blend=(2, 3)) is out
    assert_close(out, 2 * block(x) + 3 * earlier)
    assert_close(plait.plan(lambda x, y: block(x, out=y, blend=(2, 3)), x, x)(x, earlier), out)
    out[...] = earlier
    block.gradients(
        x, dy, training=True, out=out, blend=(-1, 1), parameter_out=sums, parameter_blend=(0.5, 2)
    )
    assert_close(out, earlier - dx)
    for name, grad in grads.items():
        assert_close(sums[name], grad / 2 + 2)


def test_a_bad_place_leaves_the_others_alone():
    layer, x = nn.Linear(2, 2), normal(0, (3, 2))
    out, sums = np.zeros_like(x), {"weight": np.zeros((2, 2)), "bias": np.zeros(3)}
    with pytest.raises(plait.InvalidArgument, match=r"out is float64 \(3,\); .* of \(2,\)"):
        layer.gradients(x, x, out=out, parameter_out=sums)
    assert not out.any()
    assert not sums["weight"].any()


def test_patterns_freeze_modules_and_parameters():
    model = plait.models.create("resnet18")

    def trained():
        return [name for name, p in model.parameters().items() if not p.frozen]

    model.freeze()
    model.unfreeze("fc", "layer4.1.bn?.bias")
    assert trained() == ["layer4.1.bn1.bias", "layer4.1.bn2.bias", "fc.weight", "fc.bias"]
    with pytest.raises(
        plait.InvalidArgument, match=r"'layer5' matches no parameter; .* conv1, bn1"
    ):
        model.freeze("fc", "layer5")
    model.freeze("*.bias")
    assert trained() == ["fc.weight"]


def test_attributes_in_slots_are_parts_too():
    @dataclasses.dataclass(slots=True, eq=False)
    class Slotted(nn.Module):
        layer: nn.Module
        factor: float = 1.0

        def forward(self, x):
            return self.layer(x) * self.factor

    model, x = Slotted(nn.Linear(3, 2)), normal(0, (4, 3))
    before, model.factor = model(x), 2.0
    np.testing.assert_array_equal(model(x), 2 * before)
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]


def test_a_dict_of_outs_goes_by_its_keys():
    x, out = np.zeros(2, np.float32), {key: np.empty(2, np.float32) for key in "ba"}
    nn.Apply(lambda x: {"a": x + 1, "b": x + 2})(x, out=out)
    assert (out["a"][0], out["b"][0]) == (1, 2)


@pytest.mark.parametrize("mode", [{}, {"training": True}])
def test_gradients_are_those_of_what_the_call_computes(mode):
    b = nn.Builder(dtype="float64", seed=0)
    model = b.Sequential(b.Linear(3, 4), b.BatchNorm(4), b.Dropout(keep=0.5), b.Tanh())
    x, step, dy = normal(0, (5, 3), (5, 3), (5, 4), dtype="float64")
    before = model.state_dict()
    slope = np.sum((model(x + 1e-6 * step, **mode) - model(x - 1e-6 * step, **mode)) * dy) / 2e-6
    assert np.sum(model.gradients(x, dy, **mode)[0] * step) == pytest.approx(slope, 1e-6)
    assert (model(x, **mode) == 0).any() == bool(mode)
    np.testing.assert_equal(model.state_dict(), before)


def test_a_part_may_run_in_another_mode_than_its_model():
    class Teacher(nn.Module):
        def __init__(self):
            self.kept, self.learning = nn.BatchNorm(3), nn.BatchNorm(3)

        def forward(self, x):
            return self.kept(x, training=False) + self.learning(x)

    model, x = Teacher(), normal(0, (5, 3))
    plait.Network(model, loss="mse", optimizer=optim.SGD(0.1)).step(x, x)
    assert [own.running_mean.value.any() for own in (model.kept, model.learning)] == [False, True]


def test_deep_nesting_works_up_to_a_stated_limit():
    model, x = nn.Linear(3, 3), normal(0, (2, 3))
    for depth in range(600):
        model = nn.Scaled(model) if depth % 50 == 0 else nn.Sequential(model)
        if depth == 490:
            model = copy.deepcopy(model)
            net = plait.Network(model, loss="mse", optimizer=optim.SGD(0.1))
            assert net.step(x, x) > net.evaluate(x, x).loss
    with pytest.raises(plait.InvalidArgument, match="more than 500 modules"):
        model(x)


def test_a_forward_that_takes_the_keyword_training_gets_it():
    class Own(nn.Module):
        def forward(self, x, **options):
            return x * (1 + options.get("training", False))

    x, own = normal(0, (2, 3)), Own()
    for call in nn.Apply(own, training=True), lambda x: own(x, training=True):
        np.testing.assert_array_equal(call(x), 2 * x)


@pytest.mark.parametrize("other", [1, np.nan])
@pytest.mark.parametrize("name", ["0.bias", "1.bias"])
def test_two_values_for_one_tied_parameter_are_refused(name, other):
    model = nn.Sequential(layer := nn.Linear(2, 2), layer)
    with pytest.raises(plait.InvalidArgument, match=r"'0\.bias' and '1\.bias' differ"):
        model.load_state_dict(model.state_dict() | {name: np.full(2, other, np.float32)})


def test_integer_and_bool_results_go_into_out_but_are_not_blended():
    layer, x = nn.Apply(lambda x: (x > 0, x.argmax(1), -x)), normal(0, (3, 4))
    out = np.zeros((3, 4), bool), np.zeros(3, np.int64), np.zeros((3, 4), np.float32)
    with pytest.raises(plait.InvalidArgument, match="a result is bool; only floats can be blended"):
        layer(x, out=out, blend=(1, 1))
    with pytest.raises(plait.InvalidArgument, match=r"out is float64 \(3,\); it must be int64"):
        layer(x, out=(out[0], np.zeros(3), out[2]))
    assert not any(map(np.any, out))
    layer(x, out=out)
    np.testing.assert_equal(out, (x > 0, x.argmax(1), -x))


def test_a_parameter_is_compared_with_data_by_its_elements():
    weight, other = (nn.Parameter(np.array([0.0, 2.0])) for _ in range(2))
    layer = nn.Apply(lambda x: (x * (weight != 0), weight == np.array([0.0, 1.0]), weight == x))
    np.testing.assert_equal(layer(np.array([3.0, 2.0])), ([0, 2], [True, False], [False, True]))
    assert [other, weight].index(weight) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.body[0], "weight", nn.Parameter(np.ones((2, 2), np.float32))),
        lambda m: m.body.layers.append(nn.ReLU()),
        lambda m: m.body.layers.reverse(),
        lambda m: m.freeze(),
        lambda m: m.table.update(a=2),
        lambda m: m.table.update(b=m.table.pop("a")),
        lambda m: m.pair[0].append(m.pair[1].pop()),
        lambda m: setattr(m.config, "gain", 2.0),
        lambda m: m.mask.resize((2, 2), refcheck=False),
        lambda m: delattr(m, "mask"),
    ],
)
def test_the_key_of_a_models_plans_changes_with_each_of_its_parts(change):
    model, versions = nn.Module(), Versions()
    model.body, model.table = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), {"a": 1}
    model.pair, model.mask = ([1], [1]), np.zeros(4)
    model.config = types.SimpleNamespace(gain=1.0)
    before = versions.of(model)
    assert versions.of(model) is before
    model.config.gain = float("1")
    assert versions.of(model) == before
    change(model)
    assert versions.of(model) != before
