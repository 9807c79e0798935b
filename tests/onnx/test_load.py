import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import parser

import plait
from plait import optim
from tests.onnx.peer import run_in_onnxruntime
from tests.support import assert_close, normal, python


def written(folder, body, opset=17, signature="(float[N,2,4,4] x) => (float[] y)"):
    text = f'<ir_version: 8, opset_import: ["" : {opset}]> model {signature} {{ {body} }}'
    onnx.save(parser.parse_model(text), folder / "m.onnx")
    return folder / "m.onnx"


class Theirs(torch.nn.Module):
    """Its reshapes and its resize export as arithmetic on shapes."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect")
        self.norm, self.slope = torch.nn.BatchNorm2d(4), torch.nn.PReLU(4)
        self.up, self.fc = torch.nn.ConvTranspose2d(4, 4, 2, 2), torch.nn.Linear(4, 3)

    def forward(self, x):
        f = torch.nn.functional
        y = self.slope(self.norm(f.gelu(self.conv(x))))
        n, c, h, w = y.shape
        y = y.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)
        z = f.max_pool2d(self.up(y), 2, 2, 1, dilation=2)
        y = f.hardswish(y + f.interpolate(z, (h, w), mode="bilinear")) + 2
        return self.fc(y.pow(1.5).mean((2, 3)))


def exported(model, path, x, opset):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (torch.tensor(x),), path, input_names=["x"], opset_version=opset,
            dynamic_axes={"x": {0: "N"}}, do_constant_folding=False, dynamo=False,
        )  # fmt: skip
    return plait.onnx.load(path)


@pytest.mark.parametrize("opset", [11, 20])
def test_an_imported_model_trains_as_the_original_does(opset, tmp_path):
    torch.manual_seed(0)
    theirs, x, labels = Theirs(), normal(0, (5, 2, 6, 6)), np.arange(5) % 3
    ours = exported(theirs, tmp_path / "m.onnx", x[:2], opset)
    assert set(ours.parameters()) == set(dict(theirs.named_parameters()))
    net = plait.Network(ours, optimizer=optim.SGD(0.1))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        assert net.step(x, labels) == pytest.approx(loss.item(), 1e-4)
    for name, array in ours.state_dict().items():
        assert_close(array, theirs.state_dict()[name], 1e-4)
    assert_close(ours(x), theirs.eval()(torch.tensor(x)).detach(), 1e-4)
    plait.onnx.save(ours, tmp_path / "again.onnx", x.shape[1:])
    assert_close(run_in_onnxruntime(tmp_path / "again.onnx", x)[0], ours(x), 1e-4)


def test_a_branch_on_a_shape_is_taken_while_tracing(tmp_path):
    theirs, x = torch.nn.LocalResponseNorm(3, alpha=1), normal(0, (2, 5, 4, 4))
    ours = exported(theirs, tmp_path / "m.onnx", x, 17)
    assert "If" in [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert_close(ours(x), theirs(torch.tensor(x)))


def test_dropout_drops_in_training_alone(tmp_path):
    model = plait.onnx.load(written(tmp_path, "y = Dropout<ratio=0.25>(x)", 9))
    net, x = plait.Network(model), np.ones((50, 2, 4, 4), np.float32)
    first, second = net.forward(x), net.forward(x)
    assert 0.2 < np.mean(first == 0) < 0.3
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(model(x), x)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Softmax<axis=2>(x)"),
        (9, "y = Slice<starts=[1], ends=[-1], axes=[3]>(x)"),
        (9, 'y = Pad<pads=[0,0,1,2,0,0,2,0], mode="edge">(x)'),
        (9, "y = Clip<min=-0.5, max=0.25>(x)"),
        (9, "a, y = Split<axis=2, split=[1,3]>(x)"),
        (10, 's = Constant<value=float[4]{1,1,0.6,1.7}>() y = Resize<mode="nearest">(x, s)'),
        (10, 's = Constant<value=float[4]{1,1,2,1.5}>() y = Resize<mode="linear">(x, s)'),
        (13, "s = Constant<value=float[4]{1,2,2,1}>() y = Resize(x, , s)"),
        (13, "p = Constant<value=int64[8]{0,1,-1,0,0,0,2,-1}>() y = Pad(x, p)"),
    ],
)
def test_older_and_rarer_forms_match_onnxruntime(opset, body, tmp_path):
    path = written(tmp_path, body, opset, "(float[N,2,4,4] x) => (float[A,B,C,D] y)")
    x = normal(0, (3, 2, 4, 4))
    assert_close(plait.onnx.load(path)(x), run_in_onnxruntime(path, x)[0])


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (17, "a = Sin(x) y = Softplus(a)", "support the operator Sin, the operator Softplus"),
        (17, "y = Floor(x)", "the operator Floor on data"),
        (17, "y = com.example.Relu(x)", "the operator com.example.Relu"),
        (17, "y = Relu<steep=1>(x)", "the attribute steep of Relu"),
        (17, 's = Shape(x) y = Resize<mode="cubic">(x, , , s)', "mode='cubic' in Resize"),
        (17, "s = Relu(x) y = Reshape(x, s)", "input 1 of Reshape that is computed from data"),
        (8, "y = Relu(x)", "its opset is 8"),
    ],
)
def test_what_is_not_supported_is_named(opset, body, message, tmp_path):
    with pytest.raises(plait.Unsupported, match=rf"m\.onnx: .*{message}"):
        plait.onnx.load(written(tmp_path, body, opset))


def test_damaged_files_are_named(tmp_path):
    with pytest.raises(plait.DataError, match=r"nothing before node 'y' .* makes z"):
        plait.onnx.load(written(tmp_path, "y = Add(x, z)"))
    path = written(tmp_path, "y = Relu(x)")
    for content in path.read_bytes()[:30], b"", b"<html>":
        path.write_bytes(content)
        with pytest.raises(plait.DataError, match=r"m\.onnx: it is damaged"):
            plait.onnx.load(path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MaxPool<kernel_shape=[9,9]>(x)", r"node 'y' \(MaxPool\): the window \[9, 9\]"),
        ("y = MaxPool(x)", "kernel_shape"),
        ("s = Constant<value=int64[2]{99999,99999}>() y = ConstantOfShape(s)", "at most 268"),
    ],
)
def test_a_node_that_cannot_run_is_named(body, message, tmp_path):
    with pytest.raises(plait.InvalidArgument, match=message):
        plait.onnx.load(written(tmp_path, body))(normal(0, (1, 2, 4, 4)))


def test_wrong_inputs_are_refused(tmp_path):
    model = plait.onnx.load(written(tmp_path, "y = Relu(x)"))
    with pytest.raises(plait.InvalidArgument, match=r"float32 \(4, 4\); .* \(N, 2, 4, 4\)"):
        model(normal(0, (4, 4)))
    with pytest.raises(plait.InvalidArgument, match="got 0 inputs; it takes 1: x"):
        model()


def test_a_missing_extra_is_one_line_with_the_command():
    code = """
        import sys, plait
        sys.modules["onnx"] = None
        try:
            plait.onnx.load("m.onnx")
        except plait.Unsupported as error:
            print(error)
    """
    assert python(code).strip().endswith("pip install '.[onnx]'")


def test_constants_are_unsqueezed_by_the_axes_of_the_result(tmp_path):
    body = """c = Constant<value = float[2] {1, 2}>()
              d = Unsqueeze<axes = [3, 0, 2]>(c)
              y = Mul(x, d)"""
    model, x = onnx.load(written(tmp_path, body, opset=11)), normal(0, (1, 2, 4, 4))
    model.graph.node[0].domain = "ai.onnx"
    onnx.save(model, tmp_path / "m.onnx")
    assert_close(plait.onnx.load(tmp_path / "m.onnx")(x), x * np.float32([1, 2])[:, None, None])


def test_weights_in_a_file_of_their_own(tmp_path):
    model, x = onnx.load(written(tmp_path, "y = Mul(x, w)")), np.ones((1, 2, 4, 4), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(3 * x, "w"))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    assert_close(plait.onnx.load(tmp_path / "m.onnx")(x), 3 * x)
    (tmp_path / "w").unlink()
    with pytest.raises(plait.DataError, match="its weights must be in files beside it"):
        plait.onnx.load(tmp_path / "m.onnx")
