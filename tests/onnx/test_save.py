import json

import numpy as np
import onnx
import pytest

import plait
from plait import nn, ops
from plait.data import Preprocessing
from plait.graph import tree
from tests.onnx.peer import run_in_onnxruntime
from tests.support import assert_close, normal


def disturbed(model):
    """With statistics and slopes that are not the ones that they start with."""
    random = np.random.default_rng(0)
    state = model.state_dict()
    for name, array in state.items():
        if array.ndim and array.min() == array.max():
            state[name] = array + random.uniform(0, 0.3, array.shape).astype(array.dtype)
    model.load_state_dict(state)
    return model


def check(model, path, *shapes, batches=(3,), tolerance=1e-5):
    """onnxruntime and our own import both give the model's outputs."""
    plait.onnx.save(disturbed(model), path, shapes)
    onnx.checker.check_model(path, full_check=True)
    again = plait.onnx.load(path)
    for batch in batches:
        inputs = [normal(n, (batch, *shape)) for n, shape in enumerate(shapes)]
        ours, theirs = tree.leaves(model(*inputs)), run_in_onnxruntime(path, *inputs)
        for a, b, c in zip(ours, theirs, tree.leaves(again(*inputs)), strict=True):
            assert_close(b, a, tolerance)
            assert_close(c, a, tolerance)
    return again


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("small", "resnet9") else pytest.param(name, marks=pytest.mark.full)
        for name in plait.models.names()
    ],
)
def test_every_ready_made_network(name, tmp_path):
    side = {"alexnet": 67, "small": 12, "resnet9": 8}.get(name, 37)
    model = plait.models.create(name, classes=5, channels=3, size=side)
    again = check(model, tmp_path / "m.onnx", (3, side, side), batches=(1, 4), tolerance=1e-4)
    assert set(again.parameters()) == set(model.parameters())


LAYERS = {
    "activations": lambda: nn.Parallel(
        nn.ReLU(), nn.LeakyReLU(0.2), nn.ClippedReLU(0.5), nn.ELU(), nn.GELU(), nn.FastGELU(),
        lambda x: ops.gelu(x, approximate="tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh(),
        nn.Identity(), nn.PReLU(4), nn.Dropout(keep=0.5), nn.StopGradient(),
        nn.Softmax(), lambda x: ops.softmax(x, mode="instance", algorithm="log"),
    ),
    "convolutions": lambda: nn.Parallel(
        nn.Conv(4, 6, (3, 2), stride=(2, 1), padding=((1, 0), (2, 1)), groups=2, flip=True),
        nn.ConvTranspose(4, 2, 3, stride=2, padding=1, output_padding=1),
        nn.ConvTranspose(4, 2, 2, stride=3, output_padding=2, bias=False, flip=True),
        nn.ConvTranspose(4, 2, 2, dilation=2, output_padding=1),
        nn.Compression(4, (2, 3), 3), nn.Linear(7, 3),
        lambda x: ops.conv(x, np.ones((2, 4, 1, 1), "f4"), activation="silu"),
    ),
    "normalising": lambda: nn.Parallel(
        nn.BatchNorm(4), nn.BatchNorm((4, 6, 7), mode="per_activation"),
        nn.LRN(3, alpha=0.5), nn.LRN(2, alpha=0.5),
    ),
    "pooling": lambda: nn.Parallel(
        nn.MaxPool(3, stride=2, padding=1, ceil_mode=True), nn.AvgPool(2, ceil_mode=True),
        nn.AvgPool(3, stride=2, padding=1, ceil_mode=True, count_padding=True),
        nn.GlobalAvgPool(), nn.GlobalMaxPool(), nn.AdaptiveAvgPool((4, 3)),
        nn.AdaptiveAvgPool((3, 1)), nn.AdaptiveMaxPool((4, 3)),
    ),
    "resizing": lambda: nn.Parallel(
        nn.Resize((12, 21)), nn.Resize((5, 10)), nn.Resize((9, 4), mode="bilinear"),
        nn.Resize((9, 4), mode="bilinear", align_corners=True),
    ),
    "shapes": lambda: nn.Parallel(
        nn.Flatten(), nn.Split((1, 3)), nn.Pad(((1, 0), (0, 2)), value=2.0),
        lambda x: x[:, ::-1, 1, None, 2:6:3], lambda x: ops.transpose(x, (1, 3, 0, 2)),
        lambda x: ops.reshape(x, (-1, 14)), lambda x: ops.concat([x, x * 2], axis=0),
    ),
    "arithmetic": lambda: nn.Parallel(
        lambda x: ops.log(ops.sqrt(ops.absolute(x)) + 1) - ops.exp(x) / 3,
        lambda x: ops.minimum(x**2, ops.maximum(x, 0.3)),
        lambda x: x @ ops.transpose(x, (0, 1, 3, 2)),
        lambda x: ops.reshape(x, (-1, 168)) @ ops.transpose(ops.reshape(x, (-1, 168))),
        lambda x: tuple(ops.reduce(x, kind, axes=(1, 3)) for kind in ("sum", "min", "abs_max")),
        lambda x: x - ops.reduce(x, "mean", axes=0, keepdims=True),
    ),
}  # fmt: skip


@pytest.mark.parametrize("family", LAYERS)
def test_each_family_of_layers(family, tmp_path):
    check(LAYERS[family](), tmp_path / "m.onnx", (4, 6, 7))


def test_a_threshold_and_other_reductions(tmp_path):
    kinds = "l1", "l2", "product", "nonzero_product"
    reductions = (nn.Sequential(nn.ReLU(), nn.Reduce(kind, axes=1)) for kind in kinds)
    check(nn.Parallel(nn.Threshold(3), *reductions), tmp_path / "m.onnx", (3, 5))


class Encoder(nn.Module):
    def __init__(self):
        self.table, self.first = nn.Embedding(9, 8, padding_index=0), nn.RMSNorm(8)
        self.attend = nn.MultiheadAttention(8, 2, keep=0.5)
        self.skip, self.last = nn.StochasticDepth(keep=0.5), nn.LayerNorm(8)

    def forward(self, words, is_real):
        x = self.table(words)
        return self.last(x + self.skip(self.attend(self.first(x), mask=is_real[:, None, None])))


def test_inputs_of_other_types(tmp_path):
    model, path = disturbed(Encoder()), tmp_path / "m.onnx"
    plait.onnx.save(model, path, [(5,), (5,)], dtype=["int32", "bool"])
    words = np.arange(15, dtype=np.int32).reshape(3, 5) % 9
    inputs = words, np.arange(5) < np.array([[5], [0], [2]])
    assert_close(run_in_onnxruntime(path, *inputs)[0], model(*inputs), 1e-5)
    assert_close(plait.onnx.load(path)(*inputs), model(*inputs), 1e-5)
    with pytest.raises(plait.InvalidArgument, match="one type, or one for each of the 2 inputs"):
        plait.onnx.save(model, path, [(5,), (5,)], dtype=["int32"])


def test_several_inputs_and_other_ranks(tmp_path):
    line = nn.Sequential(nn.Conv(2, 3, (3,)), nn.Resize((9,), mode="bilinear"), nn.LRN(3))
    volume = nn.Sequential(nn.Decompression(2, (2, 2), (2, 2, 2)), nn.MaxPool(2))
    check(nn.Parallel(line, volume), tmp_path / "m.onnx", (2, 8), (2, 3, 3, 3))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_the_file_standardises_pixels_and_names_the_classes(layout, tmp_path):
    b, prepare = nn.Builder(layout=layout), Preprocessing((90, 120, 100), (50, 60, 70), size=6)
    model, pixels = b.Conv(3, 2, 3), np.abs(normal(0, (2, 3, 6, 6))) * 80
    axes = (0, 2, 3, 1) if layout == "nhwc" else (0, 1, 2, 3)
    given, path = pixels.transpose(axes), tmp_path / "m.onnx"
    plait.onnx.save(model, path, given.shape[1:], classes=["é", "b"], preprocessing=prepare)
    assert_close(run_in_onnxruntime(path, given)[0], model(prepare(pixels).transpose(axes)))
    saved = onnx.load(path)
    notes = {note.key: json.loads(note.value) for note in saved.metadata_props}
    assert notes["classes"] == ["é", "b"]
    assert (notes["preprocessing"]["size"], notes["preprocessing"]["white"]) == ([6, 6], 255)
    assert saved.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert set(plait.onnx.load(path).parameters()) == {"weight", "bias"}


class Sine(nn.NumpyLayer):
    def forward(self, x):
        return np.sin(x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Sine(), "the operator Sine cannot be exported"),
        (nn.Apply(lambda x: x / x.shape[0]), "a constant in the model depends on the batch size"),
        (nn.Apply(lambda x: x[:1]), "a slice of the batch depends"),
        (nn.Apply(lambda x: ops.reshape(x, (1, 4, 4))), "whether the model fits together depends"),
        (nn.Linear(4, 2, dtype="float64"), "is float64; only float32"),
    ],
)
def test_what_cannot_be_exported_is_named_and_nothing_is_written(model, message, tmp_path):
    with pytest.raises(plait.Unsupported, match=message):
        plait.onnx.save(model, tmp_path / "m.onnx", (4, 4))
    assert not list(tmp_path.iterdir())
