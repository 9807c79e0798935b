"""Masks, and the mean and deviation of an input, are not trained."""

import numpy as np
import pytest

import plait
from plait import nn, optim
from tests.onnx.files import node, saved
from tests.support import normal

X, W, BIAS = normal(0, (4, 4), (4, 4), (4,))
MASK = np.triu(np.full((4, 4), -100, np.float32), 1)
STORED = {"w": W, "mask": MASK, "mean": BIAS, "std": BIAS**2 + 1, "gain": BIAS + 2}
STORED |= {"ones": np.ones(4, np.float32), "white": np.float32(255), "table": W + 1}


def loaded(folder, steps):
    """Each step is an operator and its inputs, of which _ is the result so far."""
    nodes = []
    for n, step in enumerate([*steps.split(", "), "Gemm _ last"]):
        operator, inputs = step.replace("_", f"v{n - 1}").split(maxsplit=1)
        nodes.append(node(operator, inputs, f"v{n}"))
    stored = {name: x for name, x in STORED.items() if name in steps.replace(",", "").split()}
    path = saved(folder, nodes, (4, 4), stored | {"last": W * 2}, outputs=f"v{n}")
    return plait.onnx.load(path), stored


@pytest.mark.parametrize(
    ("steps", "frozen"),
    [
        ("MatMul x w, Add _ mask, Softmax _", "mask"),
        ("Add mask x, Add _ table, Transpose _, Softmax _, Add _ mask, Softmax _", "mask"),
        ("Add x mask, Tanh _", ""),
        ("Sub x mean, Div _ std, Mul _ gain", "mean std"),
        ("Div x white, Sub _ mean, Mul std _", "mean std"),
        ("Tanh x, Sub _ mean, Div _ std", ""),
        ("Mul x ones", ""),
        ("Mul x table", ""),
    ],
)
def test_what_is_frozen(tmp_path, steps, frozen):
    model, stored = loaded(tmp_path, steps)
    assert {name for name, x in model.parameters().items() if x.frozen} == set(frozen.split())
    older = {name: x for name, x in stored.items() if x.ndim} | {"last": W}
    model.load_state_dict(older)
    plait.Network(model, optimizer=optim.AdamW(0.1)).step(X, np.arange(4))
    kept = {name for name, x in model.state_dict().items() if np.array_equal(x, older[name])}
    assert kept == set(frozen.split())


def test_a_weight_that_equals_the_mean_is_trained(tmp_path):
    model, _ = loaded(tmp_path, "Sub x mean, Add _ mean")
    model.load_state_dict({"mean": BIAS + 1, "last": W})
    assert [name for name, x in model.parameters().items() if not x.frozen] == ["last", "mean.use1"]
    np.testing.assert_array_equal(model.state_dict()["mean.use1"], BIAS + 1)


def test_an_exported_preprocessing_is_frozen(tmp_path):
    preprocessing = plait.data.Preprocessing([1, 2, 3], [4, 5, 6])
    plait.onnx.save(nn.Conv(3, 2, 1), tmp_path / "a.onnx", (3, 4, 4), preprocessing=preprocessing)
    parameters = plait.onnx.load(tmp_path / "a.onnx").parameters().values()
    assert [x.shape for x in parameters if not x.frozen] == [(2, 3, 1, 1), (2,)]
