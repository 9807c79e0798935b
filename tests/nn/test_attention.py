import numpy as np
import pytest
import torch

import plait
from plait import nn
from tests.nn.twins import WIDE, assert_twins
from tests.support import assert_close, full, normal

X, KEY, VALUE = normal(0, (2, 3, 8), (2, 5, 8), (2, 5, 8), **WIDE)
IS_REAL = np.arange(5) < np.array([[5], [2]])


@pytest.mark.parametrize(
    ("options", "inputs", "masks"),
    [
        ({}, (X,), dict),
        ({}, (X, KEY, VALUE, IS_REAL[:, None, None]), lambda m: {"key_padding_mask": ~m[:, 0, 0]}),
        full({"bias": False}, (X,), dict),
        full({"bias": False}, (X, KEY), dict),
        full({}, (X[0], KEY[0]), dict),
        full({"causal": True}, (X, KEY), lambda: {"attn_mask": ~torch.ones(3, 5).tril().bool()}),
        full({}, (X, None, None, np.eye(3) < 1), lambda m: {"attn_mask": ~m}),
        full({}, (X, KEY, None, normal(1, (3, 5), **WIDE)), lambda m: {"attn_mask": m}),
        full(
            {},
            (X, KEY, None, normal(1, (2, 2, 3, 5), **WIDE)),
            lambda m: {"attn_mask": m.flatten(0, 1)},
        ),
    ],
)
def test_multihead_attention_follows_pytorch(options, inputs, masks):
    ours = nn.MultiheadAttention(8, 2, **options, **WIDE)
    theirs = torch.nn.MultiheadAttention(8, 2, bias=options.get("bias", True), batch_first=True)

    def call(x, key=None, value=None, *mask):
        key = x if key is None else key
        return theirs(x, key, key if value is None else value, **masks(*mask))[0]

    assert_twins(ours, theirs, *inputs, call=call)


@pytest.mark.full
def test_attention_follows_pytorch():
    def call(q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=0.7)

    ours = nn.Attention(scale=0.7, keep=0.5)
    assert_twins(ours, torch.nn.Identity(), X, KEY, VALUE, IS_REAL[:, None], call=call)


def test_the_first_weights_have_pytorchs_spread():
    ours, theirs = nn.MultiheadAttention(96, 2), torch.nn.MultiheadAttention(96, 2)
    for name, array in ours.state_dict().items():
        bound = theirs.state_dict()[name].abs().max().item()
        assert np.abs(array).max() == pytest.approx(bound, rel=0.01)


@pytest.mark.full
def test_weights_are_dropped_anew_in_each_training_pass_and_the_gradient_agrees():
    net, (q, k) = plait.Network(nn.Attention(keep=0.75)), normal(0, (40, 4), (50, 4), **WIDE)
    inputs = q, k, np.eye(50)  # With these values, the output is the weights.
    weights, first = net.predict(inputs), net.forward(inputs)
    second = net.forward(inputs, input_gradient=True)
    for dropped in first, second:
        assert np.mean(dropped != 0) == pytest.approx(0.75, abs=0.04)
        assert_close(dropped, np.where(dropped != 0, weights / 0.75, 0))
    assert np.mean((first != 0) != (second != 0)) > 0.3
    assert_close(net.backward(weights)[2], second.T @ weights)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Attention(keep=0), "Attention: keep is 0"),
        (lambda: nn.Attention(causal=None), "Attention: causal is None"),
        (lambda: nn.MultiheadAttention(8, 3), "heads is 3; it must divide features 8"),
        (lambda: nn.MultiheadAttention(4, 2)(X), r"x has shape \(2, 3, 8\); .* \(N, length, 4\)"),
        (lambda: nn.MultiheadAttention(8, 2)(X, X[0, 0]), r"key has shape \(8,\)"),
        (lambda: nn.MultiheadAttention(8, 2)(X, KEY, X), "their lengths must be equal"),
        (lambda: nn.MultiheadAttention(8, 2)(X, KEY, KEY, IS_REAL[:, None]), r"mask\[:, None\]"),
        (lambda: nn.MultiheadAttention(8, 2, **WIDE)(X, KEY, KEY, IS_REAL), "must broadcast"),
    ],
)
def test_bad_attention_is_refused(make, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        make()
