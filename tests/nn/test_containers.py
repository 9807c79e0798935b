import numpy as np
import pytest

import plait
from plait import nn, ops
from tests.support import assert_close, normal


def test_tuples_flow_from_split_through_parallel_into_concat():
    x = normal(0, (2, 7, 3))
    model = nn.Sequential(nn.Split(2), nn.Parallel(nn.ReLU(), ops.tanh), nn.Concat())
    assert_close(model(x), np.concatenate([np.maximum(x[:, :3], 0), np.tanh(x[:, 3:])], 1))
    assert_close(nn.Concat(nn.Identity(), nn.Absolute())(x), np.concatenate([x, abs(x)], 1))
    assert_close(
        nn.Sequential(nn.Parallel(ops.exp, nn.Identity()), nn.Multiply())(x), np.exp(x) * x
    )
    assert_close(nn.Sequential(nn.Subtract(), nn.ReLU())(x, -x), np.maximum(2 * x, 0))


def test_scaled_multiplies_the_output_and_each_kind_of_gradient():
    layer, (x, dy) = nn.Linear(3, 3), normal(0, (4, 3), (4, 3))
    scaled = nn.Scaled(layer, output=2, input_gradient=-1, parameter_gradients=0.25)
    (dx, grads), (scaled_dx, scaled_grads) = layer.gradients(x, dy), scaled.gradients(x, dy)
    assert_close(scaled(x), 2 * layer(x))
    assert_close(scaled_dx, -2 * dx)
    for name, grad in grads.items():
        assert_close(scaled_grads[f"layer.{name}"], grad / 2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            nn.Sequential(nn.Conv(3, 4, 3), nn.Sequential(nn.ReLU(), nn.Neutral(5, (2, 2), 3))),
            r"layer 1\.1\.convs\.0 \(Conv\): .*\(2, 4, 6, 6\).*\(2, 5, 3, 3\)",
        ),
        (
            nn.Sequential(nn.Concat(nn.Conv(3, 4, 3), nn.Conv(3, 4, 1))),
            r"layer 0 \(Concat\): .*\(2, 4, 8, 8\).*\(2, 4, 6, 6\)",
        ),
        (
            nn.Sequential(nn.Residual(nn.Conv(3, 4, 1))),
            r"layer 0 \(Residual\): .*\(2, 4, 8, 8\).*\(2, 3, 8, 8\)",
        ),
        (
            nn.Sequential(nn.ReLU(), nn.BatchNorm(4)),
            r"layer 1 \(BatchNorm\): .*\(4,\).*\(2, 3, 8, 8\)",
        ),
        (
            nn.Sequential(nn.Split(2), ops.add, lambda x: x + x[:, :, :5]),
            r"layer 2 \(<lambda>\): .*\(2, 2, 8, 8\) and \(2, 2, 5, 8\)",
        ),
        (
            nn.Sequential(nn.Split(3), nn.Parallel(nn.ReLU(), nn.ReLU())),
            r"layer 1 \(Parallel\): .*got 3 inputs, of shapes \(\(2, 1, 8, 8\)",
        ),
        (nn.Sequential(nn.Split(2), nn.Conv(1, 1, 1)), r"layer 1 \(Conv\): .*cannot take 2 inputs"),
        (nn.Conv(3, 4, 3), r"mse: .*\(2, 3, 8, 8\).*\(2, 4, 6, 6\)"),
    ],
)
def test_a_model_that_does_not_fit_together_is_refused_before_any_step(model, message):
    x, before = normal(0, (2, 3, 8, 8)), model.state_dict()
    net = plait.Network(model, loss="mse", optimizer=plait.optim.SGD(0.1))
    with pytest.raises(plait.InvalidArgument, match=message):
        net.step(x, x)
    np.testing.assert_equal(model.state_dict(), before)
