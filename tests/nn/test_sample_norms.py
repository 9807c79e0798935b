import numpy as np
import pytest
import torch

import plait
from plait import nn
from tests.nn.twins import WIDE, assert_twins
from tests.support import assert_close, full, normal

X, t = 3 + normal(0, (2, 6, 4, 5), **WIDE), torch.nn


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.LayerNorm((4, 5), eps=0.1, **WIDE), t.LayerNorm((4, 5), 0.1)),
        (nn.RMSNorm(5, **WIDE), t.RMSNorm(5)),
        (nn.GroupNorm(2, 6, eps=0.1, **WIDE), t.GroupNorm(2, 6, 0.1)),
        (nn.InstanceNorm(6, **WIDE), t.InstanceNorm2d(6)),
        full(nn.LayerNorm(5, bias=False, **WIDE), t.LayerNorm(5, bias=False)),
        full(nn.LayerNorm(5, affine=False), t.LayerNorm(5, elementwise_affine=False)),
        full(nn.RMSNorm((4, 5), eps=0.1, **WIDE), t.RMSNorm((4, 5), 0.1)),
        full(nn.RMSNorm(5, affine=False), t.RMSNorm(5, elementwise_affine=False)),
        full(nn.GroupNorm(1, 6, **WIDE), t.GroupNorm(1, 6)),
        full(nn.GroupNorm(6, 6, affine=False), t.GroupNorm(6, 6, affine=False)),
        full(
            nn.InstanceNorm(6, eps=0.1, affine=True, **WIDE), t.InstanceNorm2d(6, 0.1, affine=True)
        ),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_norm_follows_pytorch(ours, theirs):
    assert_twins(ours, theirs, X)


@pytest.mark.full
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_a_norm_over_the_channels_follows_pytorchs_over_the_last_axis(name):
    ours, theirs = getattr(nn, name)(6, axis=1, **WIDE), getattr(t, name)(6)
    assert_twins(ours, theirs, X, call=lambda x: theirs(x.movedim(1, -1)).movedim(-1, 1))


@pytest.mark.full
@pytest.mark.parametrize("shape", [(3, 6, 7), (1, 6, 2, 3, 4)])
def test_maps_may_have_one_axis_or_three(shape):
    x, kind = normal(0, shape, **WIDE), getattr(t, f"InstanceNorm{len(shape) - 2}d")
    assert_twins(nn.GroupNorm(3, 6, **WIDE), t.GroupNorm(3, 6), x)
    assert_twins(nn.InstanceNorm(6, affine=True, **WIDE), kind(6, affine=True), x)


@pytest.mark.full
def test_a_builder_gives_its_layout_and_keeps_the_parameters_of_16_bit_norms_wide():
    b = nn.Builder(layout="nhwc", dtype="float16")
    layer, x = b.GroupNorm(2, 6), b.tensor(X)
    assert layer.weight.dtype == np.float32
    exact = t.functional.group_norm(torch.tensor(x).double().movedim(-1, 1), 2)
    assert_close(layer(x), exact.movedim(1, -1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LayerNorm(0), "LayerNorm: size is 0"),
        (lambda: nn.LayerNorm(()), r"LayerNorm: size is \(\)"),
        (lambda: nn.LayerNorm(5, eps=-1), "LayerNorm: eps is -1"),
        (lambda: nn.LayerNorm(6)(X), r"its axes \(3,\) must be \(6,\)"),
        (lambda: nn.LayerNorm(5, axis=4)(X), "LayerNorm: an axis is 4"),
        (lambda: nn.RMSNorm(5, affine=1), "RMSNorm: affine is 1"),
        (lambda: nn.RMSNorm(5, dtype="int32"), "RMSNorm: dtype is int32"),
        (lambda: nn.GroupNorm(4, 6), "groups is 4; it must divide channels 6"),
        (lambda: nn.GroupNorm(2, 4, affine=False)(X), r"its axes \(1,\) must be \(4,\)"),
        (lambda: nn.InstanceNorm(5)(X), r"InstanceNorm: x has shape \(2, 6, 4, 5\)"),
        (lambda: nn.InstanceNorm(6)(X[:, :, 0, 0]), r"x has shape \(2, 6\)"),
    ],
)
def test_bad_norms_are_refused(make, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        make()
