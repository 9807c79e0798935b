import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import parser

import plait
from plait import optim
from tests.onnx.files import node, saved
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
        (7, 'y = Upsample<scales=[1.0,1.0,2.0,1.5], mode="linear">(x)'),
        (7, "a, i = TopK<k=2, axis=2>(x) b = Cast<to=1>(i) y = Add(a, b)"),
        (7, "a = Unsqueeze<axes=[0,3]>(x) b = Dropout(a) y = Squeeze<axes=[3,0]>(b)"),
        (7, "y = Pad<pads=[0,0,1,2,0,0,2,0], value=1.5>(x)"),
        (8, "a = ReduceL2<axes=[1]>(x) b = Greater(x, a) c = Not(b) y = Cast<to=1>(c)"),
        (9, "y = Softmax<axis=2>(x)"),
        (11, "y = LogSoftmax(x)"),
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
        (17, "a = Tan(x) y = Softplus(a)", "support the operator Tan, the operator Softplus"),
        (17, "y = Size(x)", "the operator Size on data"),
        (17, "y = com.example.Relu(x)", "the operator com.example.Relu"),
        (17, "y = Relu<steep=1>(x)", "the attribute steep of Relu"),
        (17, 's = Shape(x) y = Resize<mode="area">(x, , , s)', "mode='area' in Resize"),
        (17, "s = Relu(x) y = Reshape(x, s)", "input 1 of Reshape that is computed from data"),
        (6, "y = Relu(x)", "its opset is 6"),
    ],
)
def test_what_is_not_supported_is_named(opset, body, message, tmp_path):
    with pytest.raises(plait.Unsupported, match=rf"m\.onnx: .*{message}"):
        plait.onnx.load(written(tmp_path, body, opset))


def test_batch_norm_for_each_element_of_a_sample(tmp_path):
    x, arrays = normal(0, (5, 2, 3)), normal(1, *[(2, 3)] * 4)
    stored = dict(zip("sbmv", np.abs(arrays), strict=True))
    nodes = [node("BatchNormalization", "x s b m v", "y", spatial=0, momentum=0.0)]
    model = plait.onnx.load(path := saved(tmp_path, nodes, ("N", 2, 3), stored, opset=7))
    assert_close(model(x), run_in_onnxruntime(path, x)[0])
    plait.Network(model).forward(x)
    assert_close(model.state_dict()["v"], x.var(0, ddof=1))


def test_group_norm_has_a_scale_for_each_group_in_opset_18(tmp_path):
    x, scale, bias = normal(0, (3, 4, 5), (2,), (2,))
    nodes = [node("GroupNormalization", "x s b", "y", num_groups=2)]
    model = plait.onnx.load(saved(tmp_path, nodes, x.shape, {"s": scale, "b": bias}, opset=18))
    per_channel = torch.tensor(np.repeat([scale, bias], 2, 1))
    assert_close(model(x), torch.group_norm(torch.tensor(x), 2, *per_channel))


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "ScatterElements"])
def test_a_bad_index_is_named(operator, tmp_path):
    others = ", x" * operator.startswith("Scatter")
    x, bad = normal(0, (2, 3)), np.array([[0, -3, 2], [1, -4, 0]])
    message = rf"node 'y' \({operator}\): .*indices\[1, 1\] is -4; .* from -3 to 2"
    body = f"y = {operator}<axis=1>(x, i{others})"
    signature = "(float[2,3] x, int64[2,3] i) => (float[] y)"
    with pytest.raises(plait.InvalidArgument, match=message):
        plait.onnx.load(written(tmp_path, body, 17, signature))(x, bad)
    body = f"i = Constant<value=int64[2,3]{{0,-3,2,1,-4,0}}>() {body}"
    with pytest.raises(plait.InvalidArgument, match=message):
        plait.onnx.load(written(tmp_path, body, 17, "(float[2,3] x) => (float[] y)"))(x)


@pytest.mark.full
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_reach_a_corner_and_pass_gradients(reduction, tmp_path):
    x, updates, dy = normal(0, (2, 5, 3), (1, 2, 2), (2, 5, 3))
    indices = np.array([[[4, 0], [-2 if reduction == "none" else -1, 1]]])
    nodes = [node("ScatterElements", "x i u", "y", axis=1, reduction=reduction)]
    model = plait.onnx.load(saved(tmp_path, nodes, {"x": x.shape, "u": (1, 2, 2)}, {"i": indices}))
    a, b = (torch.tensor(own, requires_grad=True) for own in (x, updates))
    given = 1, torch.tensor(indices % 5), b
    kind = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.get(reduction)
    expected = a.scatter_reduce(*given, kind) if kind else a.scatter(*given)
    expected.backward(torch.tensor(dy))
    y, pullback = plait.vjp(model, x, updates)
    for ours, theirs in zip((y, *pullback(dy)), (expected, a.grad, b.grad), strict=True):
        assert_close(ours, theirs.detach())


def test_masks_and_thresholds_are_not_trained(tmp_path):
    nodes = [node("Less", "x t", "c"), node("Where", "c w x", "a"), node("Add", "a m", "b")]
    nodes += [node("Cast", "f", "i", to=onnx.TensorProto.INT64), node("Gather", "b i", "y", axis=1)]
    stored = {"t": [1, 2], "f": [1, 0], "w": [3, 4], "m": [0, -np.inf]}
    path = saved(tmp_path, nodes, ("N", 2), {name: np.float32(x) for name, x in stored.items()})
    assert list(plait.onnx.load(path).parameters()) == ["w"]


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
        (
            "i = Cast<to=7>(x) p = Constant<value=int64[8]{0,0,0,1,0,0,0,0}>() "
            "v = Constant<value=int64{9007199254740993}>() y = Pad(i, p, v)",
            "only with what a float64 holds",
        ),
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


def test_a_tensor_of_many_axes_is_tiled(tmp_path):
    body = "r = Constant<value = int64[5] {1, 2, 3, 1, 2}>() y = Tile(x, r)"
    path = written(tmp_path, body, signature="(float[N,2,1,3,2] x) => (float[] y)")
    x = normal(0, (2, 2, 1, 3, 2))
    np.testing.assert_array_equal(plait.onnx.load(path)(x), np.tile(x, (1, 2, 3, 1, 2)))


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
