"""Initializers with several uses, and names in the branches of an If."""

import copy
import pickle

import numpy as np
import pytest
import torch

import plait
from plait import nn, ops, optim
from tests.onnx.files import by_batch, graph, node, saved
from tests.onnx.peer import run_in_onnxruntime
from tests.support import assert_close, normal

X, W, V = normal(0, (6, 4), (4, 4), (4, 4))
LABELS, ONES, ZEROS = np.arange(6) % 4, np.ones(4, np.float32), np.zeros(4, np.float32)
# As PyTorch's exporter writes two fresh layers with batch norms.
MERGED = [
    node("Gemm", "x w zeros", "a"),
    node("BatchNormalization", "a ones zeros zeros ones", "b"),
    node("Tanh", "b", "c"),
    node("Gemm", "c v zeros", "d"),
    node("BatchNormalization", "d ones zeros zeros ones", "y"),
]
STORED = {"w": W, "v": V, "ones": ONES, "zeros": ZEROS}
TWICE = {
    "directly": [node("MatMul", "x w", "a"), node("MatMul", "a w", "y")],
    "by a second name": [
        node("Identity", "w", "again"),
        node("MatMul", "x w", "a"),
        node("MatMul", "a again", "y"),
    ],
    "after one transpose": [
        node("Transpose", "w", "t"),
        node("Transpose", "t", "u"),
        node("MatMul", "x u", "a"),
        node("MatMul", "a u", "y"),
    ],
    "in and after a branch": [
        *by_batch(*[graph([node("MatMul", "x w", "z")], {}, "z", {})] * 2, "a"),
        node("MatMul", "a w", "y"),
    ],
}


def loaded(folder, nodes, stored, **options):
    return plait.onnx.load(saved(folder, nodes, ("N", 4), stored), **options)


def network(model):
    return plait.Network(model, optimizer=optim.SGD(0.1))


def test_merged_fresh_layers_train_as_pytorchs_do(tmp_path):
    f, ours = torch.nn, loaded(tmp_path, MERGED, STORED)
    theirs = f.Sequential(
        f.Linear(4, 4), f.BatchNorm1d(4), f.Tanh(), f.Linear(4, 4), f.BatchNorm1d(4)
    )
    for layer, w in (theirs[0], W), (theirs[3], V):
        layer.load_state_dict({"weight": torch.tensor(w.T), "bias": torch.zeros(4)})
    net, optimizer = network(ours), torch.optim.SGD(theirs.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss = f.functional.cross_entropy(theirs(torch.tensor(X)), torch.tensor(LABELS))
        loss.backward()
        optimizer.step()
        assert net.step(X, LABELS) == pytest.approx(loss.item(), 1e-5)
    assert_close(ours(X), theirs.eval()(torch.tensor(X)).detach(), 1e-5)
    assert ours.state_dict().keys() - ours.parameters().keys() == {
        "zeros.running_mean", "zeros.running_mean2", "ones.running_var", "ones.running_var2",
    }  # fmt: skip
    assert ours.parameters().keys() - STORED.keys() == {
        "ones.use2", "zeros.use2", "zeros.use3", "zeros.use4",
    }  # fmt: skip
    ours.freeze("w", "v", "ones", "zeros")
    assert all(parameter.frozen for parameter in ours.parameters().values())


class InInference(nn.Module):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x):
        return self.inner(x, training=False)


@pytest.mark.parametrize("how", TWICE)
def test_a_weight_that_may_be_tied_trains_only_when_that_is_decided(how, tmp_path):
    model = loaded(tmp_path, TWICE[how], {"w": W})
    assert_close(model(X), X @ W @ W)
    net = network(copy.deepcopy(model))
    inner = network(InInference(model))
    for train in net.step, net.forward, inner.step:
        with pytest.raises(plait.InvalidArgument, match=r"share 'w'.*tied=True.*tied=\['w'\]"):
            train(X, LABELS)
    apart = [X.T @ X @ W.T, (X @ W).T @ X]
    for tied, expected in (True, [sum(apart)]), (["w"], [sum(apart)]), (False, apart), ([], apart):
        _, found = loaded(tmp_path, TWICE[how], {"w": W}, tied=tied).gradients(X, X)
        assert_close(np.array(list(found.values())), expected)


def test_a_pass_that_does_not_train_the_weight_is_not_refused(tmp_path):
    nodes = [node("Gemm", "x w b", "a"), node("MatMul", "a w", "y")]
    net = network(model := loaded(tmp_path, nodes, {"w": W, "b": ZEROS}))
    net.forward(X, input_gradient=True, parameter_gradients=False)
    assert_close(net.backward(X), X @ W.T @ W.T)
    model.freeze("w")
    net.step(X, LABELS)
    assert model.state_dict()["b"].any()
    model.unfreeze()
    with pytest.raises(plait.InvalidArgument, match="share 'w'"):
        net.step(X, LABELS)


def test_names_tie_those_and_split_the_rest(tmp_path):
    nodes = [node("Gemm", f"{a} {w} b", c) for a, w, c in ("xwp", "pwq", "qvr", "rvy")]
    stored = {"w": W, "v": V, "b": ZEROS}
    assert list(loaded(tmp_path, nodes, stored, tied={"w", "b"}).parameters()) == [
        *stored,
        "v.use2",
    ]
    assert len(loaded(tmp_path, nodes, stored, tied=True).parameters()) == 6
    with pytest.raises(plait.InvalidArgument, match=r"tied names 'u'; .* are 'w', 'b', 'v'"):
        loaded(tmp_path, nodes, stored, tied=["w", "u"])
    for wrong in "w", 1, [1], {"w": False}:
        with pytest.raises(plait.InvalidArgument, match="it must be True, False or a list"):
            loaded(tmp_path, nodes, stored, tied=wrong)


def test_a_batch_norm_that_is_called_twice_keeps_statistics_for_each_call(tmp_path):
    nodes = [node("BatchNormalization", f"{a} s b m v", c) for a, c in ("xa", "ay")]
    model = loaded(tmp_path, nodes, dict(zip("sbmv", abs(W), strict=True)), tied=True)
    network(model).step(X, LABELS)
    assert list(model.parameters()) == ["s", "b"]
    state = model.state_dict()
    assert_close(state["m"], 0.9 * abs(W[2]) + 0.1 * X.mean(0))
    assert_close(state["m.running_mean2"], 0.9 * abs(W[2]) + 0.1 * abs(W[1]))


def test_numbers_and_scales_stay_fixed_where_a_weight_equals_them(tmp_path):
    nodes = [
        node("Resize", "x - ones", "a"),
        node("BatchNormalization", "a ones zeros zeros ones", "b"),
        node("Mul", "b quarter", "c"),
        node("PRelu", "c quarter", "d"),
        node("Mul", "d half", "e"),
        node("Add", "e half", "y"),
    ]
    stored = {"ones": ONES, "zeros": ZEROS, "quarter": np.float32([0.25]), "half": np.float32(0.5)}
    model = plait.onnx.load(saved(tmp_path, nodes, ("N", 4, 1, 1), stored))
    assert set(model.parameters()) == {"ones.use1", "zeros", "quarter.use2"}
    model.load_state_dict({"zeros": ONES, "quarter": np.float32([2])})
    x = X[..., None, None]
    assert_close(model(x), np.where(x > 0, x, 2 * x) + 0.5, 1e-4)


def test_a_copy_never_takes_a_name_of_the_file(tmp_path):
    nodes = [node("Add", "x b", "a"), node("Add", "a b", "c"), node("Mul", "c b.use2", "y")]
    model = loaded(tmp_path, nodes, {"b": ONES, "b.use2": W[0]})
    assert list(model.parameters()) == ["b", "b.use2", "b.use2_"]
    assert_close(model(X), (X + 2) * W[0])


@pytest.mark.parametrize("owner", ["model", "network", "part", "pickled"])
def test_a_state_dict_with_only_the_shared_names_fills_every_copy(owner, tmp_path):
    old, model = STORED | {"ones": abs(W[0]), "zeros": W[1]}, loaded(tmp_path, MERGED, STORED)
    model = pickle.loads(pickle.dumps(model)) if owner == "pickled" else model
    whole = {"network": network(model), "part": nn.Sequential(model)}.get(owner, model)
    prefix = "0." * (owner == "part")
    whole.load_state_dict({prefix + name: array for name, array in old.items()})
    assert_close(model(X), run_in_onnxruntime(saved(tmp_path, MERGED, X.shape, old), X)[0])
    new = whole.state_dict()
    del new[f"{prefix}zeros.use2"]
    with pytest.raises(plait.InvalidArgument, match=r"zeros\.use2' is missing"):
        whole.load_state_dict(new)


def test_a_run_that_trained_the_shared_weight_resumes_with_copies(tmp_path):
    nodes = [node("Flatten", "x", "a"), node("Gemm", "a w b", "c"), node("Gemm", "c v b", "y")]
    path = saved(tmp_path, nodes, ("N", 1, 2, 2), {"w": W, "v": V, "b": ZEROS})
    np.savez(tmp_path / "d.npz", x=normal(0, (40, 1, 2, 2)), y=np.arange(40) % 4)
    for epochs, tied in (1, ["b"]), (2, None):
        net = plait.Network(plait.onnx.load(path, tied=tied), optimizer=optim.Adam(0.01))
        data, options = plait.data.load(tmp_path / "d.npz"), {"resume": True, "progress": False}
        (record,) = plait.fit(net, data, epochs=epochs, out=tmp_path / "run", **options)
        assert record.epoch == epochs
    state = net.state_dict()
    assert state["b.use2"].any()
    assert not np.array_equal(state["b"], state["b.use2"])


class Tied(nn.Module):
    def __init__(self):
        self.twice, self.w = nn.Linear(4, 4), nn.Parameter(W)
        self.twice.bias.load(ZEROS)

    def forward(self, x):
        turned = ops.transpose(self.w)
        return self.twice(self.twice(x) @ turned) @ turned


def test_plaits_own_tied_weights_come_back_tied(tmp_path):
    plait.onnx.save(model := Tied(), tmp_path / "m.onnx", (4,))
    again = plait.onnx.load(tmp_path / "m.onnx")
    for own in model, again:
        network(own).step(X, LABELS)
    assert again.parameters().keys() == model.parameters().keys()
    assert_close(again(X), model(X))
    assert len(plait.onnx.load(tmp_path / "m.onnx", tied=False).parameters()) == 6


def test_saving_does_not_decide_what_was_open(tmp_path):
    plait.onnx.save(loaded(tmp_path, TWICE["directly"], {"w": W}), tmp_path / "again.onnx", (4,))
    with pytest.raises(plait.InvalidArgument, match="share 'w'"):
        network(plait.onnx.load(tmp_path / "again.onnx")).step(X, LABELS)


def product(stored):
    return graph([node("MatMul", "x w", "z")], {}, "z", stored)


def test_two_branches_are_one_use(tmp_path):
    model = loaded(tmp_path, by_batch(product({}), product({})), {"w": W})
    assert_close(model.gradients(X, X)[1]["w"], X.T @ X)
    assert list(model.parameters()) == ["w"]


def test_each_branch_has_its_own_initializers(tmp_path):
    model = loaded(tmp_path, by_batch(product({"w": W}), product({"w": V[:, :2]})), {})
    assert list(model.parameters()) == ["w.then_branch", "w"]
    model.load_state_dict({"w": V[:, 2:]})
    assert_close(model(X[:1]), X[:1] @ W)
    assert_close(model(X), X @ V[:, 2:])


def test_a_name_in_a_branch_hides_the_outer_one_only_there(tmp_path):
    inner = graph([node("Neg", "a", "x"), node("MatMul", "x w", "a")], {}, "a", {"w": V})
    nodes = [node("MatMul", "x w", "a"), *by_batch(graph([], {}, "x", {}), inner, "b")]
    model = loaded(tmp_path, [*nodes, node("Sum", "a b x", "y")], {"w": W})
    assert_close(model(X), X @ W - X @ W @ V + X)
    assert_close(model(X[:1]), X[:1] @ W + 2 * X[:1])


def test_a_name_may_be_a_constant_in_one_branch_and_data_in_the_other(tmp_path):
    fixed = [node("Constant", "", "c", value_float=2.0), node("Neg", "c", "d")]
    computed = [node("Relu", "x", "c"), node("Neg", "c", "d")]
    both = (graph([*own, node("Mul", "x d", "z")], {}, "z", {}) for own in (fixed, computed))
    model = loaded(tmp_path, by_batch(*both), {})
    assert_close(model(X[:1]), -2 * X[:1])
    assert_close(model(X), -X * np.maximum(X, 0))


def test_a_branch_cannot_see_into_the_other(tmp_path):
    with pytest.raises(plait.DataError, match=r"nothing before node 'z' .* makes w"):
        loaded(tmp_path, by_batch(product({}), product({"w": W})), {})


def test_dropout_drops_in_each_branch(tmp_path):
    dropping = graph([node("Dropout", "x", "z")], {}, "z", {})
    net = plait.Network(plait.onnx.load(saved(tmp_path, by_batch(dropping, dropping), ("N", 400))))
    for count in 1, 2:
        assert 0.4 < np.mean(net.forward(np.ones((count, 400), np.float32)) == 0) < 0.6
