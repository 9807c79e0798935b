import re

import numpy as np
import pytest
import torch

import plait
from plait import nn, ops, optim
from tests.support import assert_close, normal


def test_a_network_of_every_layer_follows_pytorch_in_float64():
    t, wide = torch.nn, {"dtype": "float64"}
    theirs = t.Sequential(
        t.Conv2d(3, 10, 3, 2, 1), t.BatchNorm2d(10, momentum=0.3), t.LeakyReLU(0.2),
        t.MaxPool2d(3, 2, 1), t.Conv2d(10, 12, (1, 2), groups=2, bias=False), t.ReLU(),
        t.AvgPool2d(2, 1, 1, count_include_pad=False), t.AdaptiveAvgPool2d(1), t.Flatten(),
        t.Linear(12, 4),
    ).double()  # fmt: skip
    ours = nn.Sequential(
        nn.Conv(3, 10, 3, stride=2, padding=1, **wide), nn.BatchNorm(10, momentum=0.3, **wide),
        nn.LeakyReLU(0.2), nn.MaxPool(3, stride=2, padding=1),
        nn.Conv(10, 12, (1, 2), groups=2, bias=False, **wide), nn.ReLU(),
        nn.AvgPool(2, stride=1, padding=1), nn.GlobalAvgPool(), nn.Flatten(),
        nn.Linear(12, 4, **wide),
    )  # fmt: skip
    ours.load_state_dict(theirs.state_dict())
    net = plait.Network(ours, optimizer=optim.SGD(0.1, momentum=0.9))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9)
    for step in range(5):
        x, labels = normal(step, (6, 3, 13, 15), **wide), (np.arange(6) + step) % 4
        optimizer.zero_grad()
        loss = t.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        assert net.step(x, labels) == pytest.approx(loss.item(), rel=1e-12)
    for name, array in ours.state_dict().items():
        assert_close(array, theirs.state_dict()[name], 1e-11)
    assert_close(ours(x), theirs.eval()(torch.tensor(x)).detach(), 1e-11)


def test_a_seed_fixes_the_first_weights_which_have_pytorchs_spread():
    def weights(seed):
        plait.seed(seed)
        return nn.Conv(16, 64, 5).state_dict()["weight"]

    np.testing.assert_array_equal(weights(1), weights(1))
    assert not np.array_equal(weights(1), weights(2))
    assert 0.0499 < np.abs(weights(1)).max() <= 0.05
    assert weights(1).std() == pytest.approx(0.05 / 3**0.5, rel=0.02)


def test_dropout_takes_a_new_mask_each_step_and_none_in_inference():
    class Masked(nn.Module):
        def __init__(self):
            self.weight, self.dropout = nn.Parameter(np.zeros((1, 1000))), nn.Dropout(keep=0.5)

        def forward(self, x):
            return self.dropout(x + self.weight)

    model, ones = Masked(), np.ones((1, 1000))
    net = plait.Network(
        model, loss=lambda y, t: plait.ops.reshape(y @ t, ()), optimizer=optim.SGD(0.5)
    )
    np.testing.assert_array_equal(net.predict(ones), ones)
    net.step(ones, ones.T), net.step(ones, ones.T)
    values, counts = np.unique(model.weight.value, return_counts=True)
    assert values.tolist() == [-2, -1, 0]
    assert np.abs(counts - [250, 500, 250]).max() < 60


def test_stochastic_depth_drops_whole_samples_in_training_and_none_in_inference():
    net, x = plait.Network(nn.StochasticDepth(keep=0.8)), np.ones((500, 2, 3), np.float32)
    first, second = net.forward(x), net.forward(x, input_gradient=True)
    assert np.unique(first.reshape(500, 6), axis=0).tolist() == [[0] * 6, [1.25] * 6]
    assert np.mean(first != 0) == pytest.approx(0.8, abs=0.06)
    assert np.mean(first != second) == pytest.approx(2 * 0.8 * 0.2, abs=0.07)
    np.testing.assert_array_equal(net.backward(x), second)
    np.testing.assert_array_equal(net.predict(x), x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv(3, 0, 3), "out_channels is 0"),
        (lambda: nn.Conv(3, 4, 3, groups=2), "must divide in_channels 3"),
        (lambda: nn.Linear(2.5, 3), "in_features is 2.5"),
        (lambda: nn.BatchNorm(4, momentum=2), "momentum is 2"),
        (lambda: nn.Dropout(keep=0), "keep is 0"),
        (lambda: nn.StochasticDepth(keep=1.5), "StochasticDepth: keep is 1.5"),
        (lambda: nn.Sequential(nn.ReLU), "layer 0 is <class"),
        (lambda: nn.Sequential([nn.ReLU()]), "must be a layer"),
        (lambda: nn.Parameter(np.arange(3)), "must be a float array"),
        (lambda: nn.Residual(nn.Linear(3, 1))(normal(0, (2, 3))), r"gives \(2, 1\) and the short"),
    ],
)
def test_bad_layers_are_refused(make, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        make()


X, LAST = normal(0, (4, 6, 8, 8)), {"layout": "channels_last"}
N, V = np.array([1, 3, 3, 2]), np.array([0.5, 2, -1, 3], np.float32)
LAYERS = [
    *((getattr(nn, name)(), (X,), op, {}) for name, op in [
        ("Identity", "identity"), ("ReLU", "relu"), ("Sigmoid", "sigmoid"), ("Tanh", "tanh"),
        ("SiLU", "silu"), ("FastGELU", "fast_gelu"), ("Absolute", "absolute"), ("Sqrt", "sqrt"),
        ("Exp", "exp"), ("Log", "log"), ("StopGradient", "stop_gradient"),
        ("Negative", "negative"), ("Rsqrt", "rsqrt"), ("Sin", "sin"), ("Cos", "cos"),
        ("Floor", "floor"), ("Erf", "erf"),
        ("GlobalAvgPool", "global_avg_pool"), ("GlobalMaxPool", "global_max_pool"),
    ]),
    *((getattr(nn, op.title())(), (X, X[::-1]), op, {})
      for op in ("add", "subtract", "multiply", "divide", "minimum", "maximum", "matmul")),
    *((getattr(nn, op.title().replace("_", ""))(), (N, N[::-1]), op, {})
      for op in ("floor_divide", "remainder", "equal", "not_equal", "less", "less_equal",
                 "greater", "greater_equal", "logical_and", "logical_or", "logical_xor",
                 "bitwise_and", "bitwise_or", "bitwise_xor")),
    (nn.LogicalNot(), (N,), "logical_not", {}),
    (nn.BitwiseNot(), (N,), "bitwise_not", {}),
    (nn.Power(), (V, V), "power", {}),
    (nn.Where(), (N > 1, V, -V), "where", {}),
    (nn.Take(axis=0), (V, N), "take", {"axis": 0}),
    (nn.Gather(), (V, N), "gather", {}),
    (nn.ScatterAdd(), (V, N, V), "scatter_add", {}),
    (nn.Argmax(axis=0), (V,), "argmax", {"axis": 0}),
    (nn.Argmin(), (V,), "argmin", {}),
    (nn.TopK(1, largest=False), (V,), "top_k", {"k": 1, "largest": False}),
    (nn.Cumsum(), (V,), "cumsum", {}),
    (nn.VectorNorm(order=1), (V,), "vector_norm", {"order": 1}),
    (nn.Roll(1), (V,), "roll", {"shift": 1}),
    (nn.BroadcastTo((2, 4)), (V,), "broadcast_to", {"shape": (2, 4)}),
    (nn.LeakyReLU(0.3), (X,), "leaky_relu", {"slope": 0.3}),
    (nn.ClippedReLU(0.5), (X,), "clipped_relu", {"ceiling": 0.5}),
    (nn.ELU(2), (X,), "elu", {"coefficient": 2}),
    (nn.GELU("tanh"), (X,), "gelu", {"approximate": "tanh"}),
    (nn.Softmax(mode="instance"), (X,), "softmax", {"mode": "instance"}),
    (nn.LRN(3, k=1), (X,), "lrn", {"size": 3, "k": 1}),
    (nn.MaxPool(3, ceil_mode=True), (X,), "max_pool", {"window": 3, "ceil_mode": True}),
    (nn.AvgPool(3, padding=1), (X,), "avg_pool", {"window": 3, "padding": 1}),
    (nn.AdaptiveAvgPool(3), (X,), "adaptive_avg_pool", {"size": 3}),
    (nn.AdaptiveMaxPool(3), (X,), "adaptive_max_pool", {"size": 3}),
    (nn.Resize(11, mode="bilinear"), (X,), "resize", {"size": 11, "mode": "bilinear"}),
    (nn.Reduce("l2", axes=1), (X,), "reduce", {"kind": "l2", "axes": 1}),
    (nn.Reshape((-1, 4)), (X,), "reshape", {"shape": (4, 96, 4)}),
    (nn.Transpose((0, 2, 1, 3)), (X,), "transpose", {"axes": (0, 2, 1, 3)}),
    (nn.Slice(np.s_[:, 1::2]), (X,), "slice", {"index": np.s_[:, 1::2]}),
    (nn.Pad(1, value=2), (X,), "pad", {"padding": 1, "value": 2}),
    (nn.Cast("float16"), (X,), "cast", {"dtype": "float16"}),
    (nn.Split((1, 5)), (X,), "split", {"parts": (1, 5)}),
    (nn.Swap(every=2), (X, -X), "swap", {"every": 2}),
    (nn.SpaceToBatch(3), (X,), "space_to_batch", {"tile": 3}),
    (nn.BatchToSpace((9, 8)), (X,), "batch_to_space", {"shape": (2, 6, 9, 8)}),
    (nn.Apply(ops.to_layout, **LAST), (X,), "to_layout", LAST),
]  # fmt: skip


@pytest.mark.parametrize(("layer", "inputs", "op", "options"), LAYERS, ids=[r[2] for r in LAYERS])
def test_a_plain_layer_is_its_operator(layer, inputs, op, options):
    np.testing.assert_equal(layer(*inputs), getattr(ops, op)(*inputs, **options))


def test_every_forward_operator_has_a_layer():
    held = {"conv", "conv_transpose", "linear", "batch_norm", "prelu", "threshold", "dropout"}
    held |= {"concat", "random_normal", "random_uniform", "attention", "embedding"}
    held |= {"layer_norm", "rms_norm", "group_norm", "instance_norm"}
    losses = {"cross_entropy", "mse", "huber", "binary_cross_entropy", "gan_loss"}
    applied = {"name", "pack", "unpack", "quantize", "dequantize", "reduce_positions"}
    forward = {n for n in ops.__all__ if n.islower() and not re.search("backward|statistics", n)}
    assert forward == {row[2] for row in LAYERS} | held | losses | applied


def test_learned_activations_and_batch_norm_variants_follow_pytorch():
    t, wide = torch.nn, {"dtype": "float64"}
    theirs = t.Sequential(
        t.PReLU(3), t.BatchNorm1d(3, momentum=None), t.PReLU(), t.Flatten(), t.BatchNorm1d(12)
    ).double()
    ours = nn.Sequential(
        nn.PReLU(3, **wide), nn.BatchNorm(3, momentum=None, **wide), nn.PReLU(**wide),
        nn.Identity(), nn.BatchNorm((3, 4), mode="per_activation", **wide), nn.Flatten(),
    )  # fmt: skip
    net = plait.Network(ours, loss="mse", optimizer=optim.SGD(0.3))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.3)
    for step in range(4):
        x, target = normal(step, (5, 3, 4), (5, 12), **wide)
        optimizer.zero_grad()
        t.functional.mse_loss(theirs(torch.tensor(x)), torch.tensor(target)).backward()
        optimizer.step()
        net.step(x, target)
    for name, array in ours.state_dict().items():
        assert_close(array.ravel(), theirs.state_dict()[name].ravel(), 1e-10)


def test_threshold_starts_in_its_ranges_and_learns_all_three():
    layer = nn.Threshold((6, 8, 8))
    before = layer.state_dict()
    for name, low, high in ("p", 1, 3), ("q", -0.2, -0.001), ("t", -2, 2):
        span = before[name].min(), before[name].max()
        assert span == pytest.approx((low, high), abs=(high - low) / 40)
    plait.Network(layer, loss="mse", optimizer=optim.SGD(1)).step(X, X)
    assert all(np.any(array != before[name]) for name, array in layer.state_dict().items())


@pytest.mark.parametrize(
    ("distribution", "reach"), [("normal", (1.5, 3)), ("uniform", (0.8, 0.87))]
)
def test_noise_is_new_in_each_training_pass_and_absent_in_inference(distribution, reach):
    net = plait.Network(nn.Noise(0.5, distribution=distribution))
    x = np.zeros((100, 100), np.float32)
    first, second = net.forward(x), net.forward(x)
    assert (first.mean(), first.std()) == pytest.approx((0, 0.5), abs=0.02)
    assert reach[0] < first.max() < reach[1]
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05
    assert not net.predict(x).any()
