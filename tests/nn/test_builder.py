import copy

import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from tests.support import assert_close, normal


def test_its_defaults():
    b = nn.Builder()
    conv, pool, block = b.Conv(1, 2, 3), b.Pool(2), b.Neutral(1, (2,), 3)
    assert (conv.weight.dtype, conv.flip, conv.math) == (np.float32, False, "default")
    assert (type(pool), pool.count_padding) == (nn.AvgPool, False)
    assert type(b.Activation()) is type(block.activation) is nn.LeakyReLU
    assert b.BatchNorm(2).mode == "spatial"


def test_its_settings_reach_every_kind_of_layer_unless_the_layer_is_told_otherwise():
    b = nn.Builder(
        dtype="float64",
        convolution="convolution",
        math="strict",
        pooling="max",
        activation=("clipped_relu", 2),
        batch_norm="per_activation",
    )
    blocks = b.Neutral(1, (2,), 3), b.Decompression(1, (2,), 3)
    convs = [b.ConvTranspose(1, 2, 3), b.Vanilla(1, 2, 3), b.Output(1, 2, 3)]
    for conv in convs + [block.convs[0] for block in blocks]:
        assert (conv.weight.dtype, conv.flip, conv.math) == (np.float64, True, "strict")
    for layer in b.Activation(), convs[1].activation, blocks[0].activation:
        assert (type(layer), layer.ceiling, layer.propagate_nan) == (nn.ClippedReLU, 2, True)
    assert (type(b.Pool(2)), b.Pool(2).propagate_nan) == (nn.MaxPool, True)
    assert b.BatchNorm((2, 3, 3)).weight.shape == (2, 3, 3)
    assert b.PReLU(3).weight.dtype == b.Linear(2, 2).weight.dtype == np.float64
    assert b.Conv(1, 2, 3, math="default").math == "default"
    assert b.Residual(b.Identity()).activation is None
    assert (b.Softmax().mode, b.Cast("float16").dtype) == ("channel", "float16")
    assert nn.Builder(pooling="average_with_padding").Pool(3).count_padding


def test_it_makes_a_class_of_ones_own():
    class Scale(nn.Module):
        def __init__(self, channels, dtype="float32"):
            self.weight = nn.Parameter(np.ones(channels, dtype))

    b = nn.Builder(dtype="float64")
    assert [b.make(Scale, *given).weight.dtype for given in ([2], [2, "f4"])] == ["f8", "f4"]


def test_a_seed_of_its_own_neither_follows_nor_disturbs_the_global_one():
    def draws(global_seed):
        plait.seed(global_seed)
        b = nn.Builder(seed=5)
        made = b.Conv(2, 2, 3).weight.value, b.Dropout(keep=0.5).seed, b.random_normal((4,))
        return made, nn.Conv(2, 2, 3).weight.value

    np.testing.assert_equal(draws(1)[0], draws(2)[0])
    after = draws(1)[1]
    plait.seed(1)
    np.testing.assert_equal(after, nn.Conv(2, 2, 3).weight.value)


def test_tensors_have_its_type_and_layout():
    b, x = nn.Builder(layout="NHWC", dtype="float16"), np.arange(24).reshape(1, 2, 3, 4)
    np.testing.assert_array_equal(b.tensor(x), x.transpose(0, 2, 3, 1))
    made = [b.tensor(x), b.zeros(x.shape), b.random_normal(x.shape), b.random_uniform(x.shape)]
    assert {(t.shape, t.dtype.name, t.flags.c_contiguous) for t in made} == {
        ((1, 3, 4, 2), "float16", True)
    }
    assert not np.array_equal(b.random_normal(x.shape), made[2])
    assert b.parameter(x).spec == plait.spec(x.shape, "float16")


class Segmenter(nn.Module):
    def __init__(self, b):
        self.body = nn.Sequential(b.Vanilla(4, 4, 3, padding=1), nn.BatchNorm(4, dtype="float64"))
        self.classes, self.image = b.Output(8, 4, 1), b.Output(4, 4, 1)

    def forward(self, x):
        y = self.body(x)
        return self.classes(ops.concat([x, y])), self.image(y)


def test_a_channels_last_model_is_its_twin_with_other_axes():
    """Every size is 4, so a wrong axis would not be caught by a shape."""
    nets = [
        plait.Network(
            Segmenter(nn.Builder(layout=layout, dtype="float64", seed=0)),
            loss=("cross_entropy", "mse"),
            optimizer=optim.SGD(0.1),
        )
        for layout in ("nchw", "nhwc")
    ]
    x, image = normal(0, (4, 4, 4, 4), (4, 4, 4, 4), dtype="float64")
    labels = np.random.default_rng(0).integers(4, size=(4, 4, 4))

    def last(array):
        return np.ascontiguousarray(array.transpose(0, 2, 3, 1))

    batches = (x, (labels, image)), (last(x), (labels, last(image)))
    results = []
    for net, batch in zip(nets, batches, strict=True):
        loss = net.step(*batch)
        net.forward(*batch, input_gradient=True)
        dx, scores = net.backward(), net.evaluate(*batch)
        maps = [dx, *net.predict(batch[0]), *net.model(batch[0]), *net.outputs]
        results.append((maps, (loss, scores.loss, scores.accuracy)))
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-12)
    for first, second in zip(results[0][0], results[1][0], strict=True):
        assert_close(second, last(first))
        assert second.flags.c_contiguous


def test_fit_turns_the_images_for_a_channels_last_model():
    data = plait.data.Dataset(plait.data.Split(normal(0, (20, 3, 5, 6)), np.arange(20) % 2))
    losses = []
    for layout in "nchw", "nhwc":
        b = nn.Builder(layout=layout, seed=0)
        model = b.Sequential(b.Vanilla(3, 2, 3), b.Flatten(), b.Linear(24, 2))
        net = plait.Network(copy.deepcopy(model), optimizer=optim.SGD(0.1))
        losses.append(plait.fit(net, data, epochs=2, batch_size=10, progress=False)[-1].loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize(
    "setting",
    ["layout", "dtype", "convolution", "math", "pooling", "activation", "batch_norm", "device"],
)
def test_a_bad_setting_is_refused_at_once(setting):
    with pytest.raises(plait.Error, match=r"Builder.*'wrong'"):
        nn.Builder(**{setting: "wrong"})


def test_it_makes_only_layers():
    assert not any(hasattr(nn.Builder(), name) for name in ("MSE", "Parameter", "Conv2d"))


def test_maps_without_channels_keep_their_axes_in_nhwc():
    b, x = nn.Builder(layout="nhwc"), normal(0, (2, 4, 4, 1))
    model = b.Sequential(lambda y: y[:, 0])
    np.testing.assert_array_equal(model(x), x[..., 0])
    net = plait.Network(b.Identity(), loss=lambda y, target: ops.mse(y[:, 0], target))
    assert net.evaluate(x, x[..., 0]).loss == 0
    with pytest.raises(plait.InvalidArgument, match=r"its arrays are \(N, \.\.\., C\)"):
        plait.Network(b.Identity(), loss="mse").evaluate(x, x.transpose(0, 3, 1, 2))


def test_a_nan_passes_by_default():
    b, x = nn.Builder(activation="relu", pooling="max"), np.full((1, 1, 2, 2), np.nan, np.float32)
    assert np.isnan(b.Sequential(b.Vanilla(1, 1, 1), b.ReLU(), b.Pool(2))(x)).all()
