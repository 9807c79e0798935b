import copy
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import plait
from plait import nn, ops
from plait.graph.nodes import Type
from plait.stored.recording import recorded
from tests.onnx.peer import run_in_onnxruntime
from tests.support import configured, normal

X = normal(0, (24, 3, 16, 16))


class Residual(nn.Module):
    def __init__(self):
        plait.seed(0)
        self.stem = nn.Sequential(
            nn.Conv(3, 16, 3, padding=1), nn.BatchNorm(16), nn.ReLU(), nn.MaxPool(2)
        )
        self.body = nn.Sequential(
            nn.Conv(16, 16, 3, padding=1, groups=16, bias=False),
            nn.BatchNorm(16),
            nn.ClippedReLU(),
            nn.Conv(16, 32, 1, bias=False),
            nn.BatchNorm(32),
        )
        self.skip, self.last, self.head = nn.Conv(16, 32, 1), nn.Conv(32, 32, 1), nn.Linear(32, 10)
        generator = np.random.default_rng(0)
        own = self.state_dict().items()
        self.load_state_dict(
            {n: x + generator.random(x.shape) if x.ndim == 1 else x for n, x in own}
        )

    def forward(self, x):
        x = self.stem(x)
        x = ops.relu(self.last(self.body(x) + self.skip(x)))
        return self.head(x.mean((2, 3)))


def error(found, exact):
    return np.sqrt(np.mean((found - exact) ** 2)) / exact.std()


@pytest.fixture(scope="module")
def made():
    model = Residual()
    return model, plait.quantize(model, X)


def integer_products(model, x):
    steps = plait.plan(model, x).executable.program.steps
    return [step.task.operands[0].dtype.kind in "iu" for step in steps if step.call.flops]


def test_it_runs_on_integers_at_any_size_and_leaves_the_model_alone(made):
    model, small = made
    np.testing.assert_equal(model.state_dict(), Residual().state_dict())
    assert small.layers == dict.fromkeys(
        ["stem.0", "body.0", "body.3", "skip", "last", "head"], "int8"
    )
    assert small.error == pytest.approx(error(small(X), model(X)))
    for x in normal(1, (1, 3, 16, 16), (5, 3, 20, 14)):
        assert 0 < error(small(x), model(x)) < 0.03
    assert all(integer_products(small, X))
    assert all(x.dtype == np.int8 for x in small.state_dict().values() if x.ndim > 1)
    assert small.parameters() == {}


def test_requantising_sums_and_pooling_store_only_bytes(made):
    steps = plait.plan(made[1], X).executable.program.steps
    tasks = list({id(step.task): step.task for step in steps}.values())
    maps = [t for task in tasks for t in task.epilogue.stores if t.shape[2:] in [(16, 16), (8, 8)]]
    assert [t.dtype.itemsize for t in maps] == [1] * 5 + [4]


def test_the_bits_depend_on_neither_threads_nor_instructions(made):
    found = set()
    for target, threads in ("avx2", 1), ("avx512_vnni", 3), ("neon_dot", 2):
        with configured(target=target, threads=threads):
            found.add(made[1](X[:3]).tobytes())
    assert len(found) == 1


def test_a_copy_gives_the_same(made):
    for other in copy.deepcopy(made[1]), pickle.loads(pickle.dumps(made[1])):
        np.testing.assert_array_equal(other(X), made[1](X))


def test_its_export_is_standard_and_comes_back_on_integers(made, tmp_path):
    small, file = made[1], tmp_path / "m.onnx"
    plait.onnx.save(small, file, X.shape[1:])
    onnx.checker.check_model(file, full_check=True)
    kinds = {node.op_type for node in onnx.load(file).graph.node}
    assert {"QuantizeLinear", "DequantizeLinear", "Conv"} <= kinds
    assert kinds.isdisjoint({"Cast", "BatchNormalization"})
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (plain,) = onnxruntime.InferenceSession(file, options).run(None, {"input": X})
    assert error(plain, small(X)) < small.error / 5
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(file, options)
    fused = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert (fused.count("QLinearConv"), fused.count("QLinearAdd")) == (4, 1)
    loaded = plait.onnx.load(file)
    assert error(loaded(X), small(X)) < small.error / 5
    assert all(integer_products(loaded, X))
    assert recorded(loaded, [Type(X.shape, X.dtype)]).inference
    assert run_in_onnxruntime(file, X[:1])[0].shape == (1, 10)


def with_an_outlier():
    """One channel between the first two layers is 1,000 times as large as the others."""
    plait.seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
    state = model.state_dict()
    state["0.weight"][0] *= 1000
    state["1.weight"][:, 0] /= 1000
    model.load_state_dict(state)
    return model, normal(0, (200, 16))


def test_only_a_layer_that_loses_too_much_stays_in_float():
    model, x = with_an_outlier()
    small = plait.quantize(model, x)
    assert small.layers == {"0": "int8", "1": "float32", "2": "int8", "3": "int8"}
    assert integer_products(small, x) == [True, False, True, True]
    assert error(small(x), model(x)) < 0.05
    assert plait.quantize(model, x, tolerance=None).error > 0.5
    same = plait.quantize(model, x, tolerance=0)
    assert (set(same.layers.values()), same.error) == ({"float32"}, 0)


def test_a_large_output_hides_no_error_in_a_small_one():
    class Both(nn.Module):
        def __init__(self):
            self.large, (self.small, _) = nn.Linear(16, 4), with_an_outlier()

        def forward(self, x):
            return self.large(x) * 1000, self.small(x)

    assert plait.quantize(Both(), with_an_outlier()[1]).layers["small.1"] == "float32"


def test_a_path_that_the_samples_did_not_take_stays_in_float():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.shape[0] > 1 else x * 20)

    model, x = Branching(16, 4), normal(0, (50, 16))
    np.testing.assert_array_equal(plait.quantize(model, x)(x[:1]), model(x[:1]))


def test_a_pytorch_model_with_computed_weights_and_several_inputs():
    class Twin(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(4, 8, 3))
            self.table = torch.nn.Parameter(torch.randn(8, 5))

        def forward(self, a, b):
            a, b = self.conv(a), self.conv(b)
            return a.transpose(1, 2) @ self.table, a @ b.transpose(1, 2)

    torch.manual_seed(0)
    inputs = tuple(torch.randn(30, 4, 9) for _ in range(2))
    model = plait.from_torch(Twin(), inputs)
    small = plait.quantize(model, inputs)
    assert list(small.layers.values()) == ["int8"] * 3
    for ours, exact in zip(small(*inputs), model(*inputs), strict=True):
        assert error(ours, exact) < 0.03


def test_a_channels_last_model_keeps_its_axes():
    build = nn.Builder(layout="nhwc")
    model, x = (
        nn.Sequential(build.Conv(3, 8, 3), nn.ReLU(), build.Conv(8, 2, 1)),
        normal(0, (9, 7, 6, 3)),
    )
    assert error(plait.quantize(model, x)(x), model(x)) < 0.03


def test_dead_layers_and_inputs_give_finite_results():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), np.zeros((4, 8), np.float32)
    model[1].weight.load(np.zeros((2, 8), np.float32))
    np.testing.assert_allclose(plait.quantize(model, x)(x + 1), model(x))


def test_bad_arguments_are_refused(made):
    linear, x = nn.Linear(4, 2), np.ones((3, 4), np.float32)
    python = nn.Sequential(linear, plait.custom_op(lambda x: x, lambda x: x, lambda y, dy, x: dy))
    for attempt, kind, message in [
        (lambda: plait.quantize(torch.nn.Linear(4, 2), x), plait.InvalidArgument, "from_torch"),
        (lambda: plait.quantize(made[1], X), plait.InvalidArgument, "a float nn.Module"),
        (lambda: plait.quantize(linear, x[:0]), plait.InvalidArgument, "not empty"),
        (lambda: plait.quantize(linear, x[:, :3]), plait.InvalidArgument, "input features"),
        (lambda: plait.quantize(linear, x, tolerance=-1), plait.InvalidArgument, "tolerance"),
        (lambda: plait.quantize(linear, x * np.nan), plait.NonFiniteError, "NaN or inf"),
        (lambda: plait.quantize(nn.ReLU(), x), plait.Unsupported, "no float32 convolution"),
        (lambda: plait.quantize(python, x), plait.Unsupported, "Python code"),
    ]:
        with pytest.raises(kind, match=message):
            attempt()
