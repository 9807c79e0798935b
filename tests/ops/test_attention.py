import random

import numpy as np
import pytest
import torch
from hypothesis import given
from ml_dtypes import finfo

import plait
from plait import ops
from tests.reference import attention as reference
from tests.support import (
    assert_close,
    configured,
    float_types,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
    with_gradients,
)


def check(q, k, v, mask=None, **options):
    """Both passes against the oracle."""
    batch = np.broadcast_shapes(q.shape[:-2], (*k.shape[:-3], 1)[: k.ndim - 2])
    dy = normal(9, (*batch, q.shape[-2], v.shape[-1]), dtype=q.dtype)
    inputs = [q, k, v] + [mask] * (mask is not None)
    found = run(with_gradients(lambda *x: ops.attention(*x, **options)), *inputs, dy)
    if keep := options.pop("keep", None):
        ones = np.ones((*dy.shape[:-1], k.shape[-2]))
        options["factors"] = ops.dropout(ones, keep=keep, seed=options.pop("seed"))
    exact = reference.attention(q, k, v, dy, mask, **options)
    for ours, theirs in zip([x for x in found if x is not None], exact, strict=True):
        if np.abs(theirs).max() < 1e-12:  # With one key, the gradient cancels to nothing.
            assert np.abs(ours.astype(float)).max() < 1e3 * float(finfo(ours.dtype).eps)
        else:
            assert_close(ours, theirs)


def drawn(seed, dtype, layout, lengths, widths):
    r = random.Random(seed)
    queries, keys, features, outputs = *r.choices(lengths, k=2), *r.choices(widths, k=2)
    heads, shared = r.choice([((), ()), ((2,), (2,)), ((2, 4), (2, 2)), ((2, 3), (1, 1))])
    shapes = (*heads, queries, features), (*shared, keys, features), (*shared, keys, outputs)
    tensors = [laid_out(x, layout) for x in normal(seed, *shapes, dtype=dtype)]
    options = {"causal": r.random() < 0.3, "scale": r.choice([None, 0.3 / features**0.5])}
    if r.random() < 0.3:
        options |= {"keep": 0.7, "seed": seed}
    shape = [r.choice([1, size, size]) for size in (*heads, queries, keys)][r.randint(0, 1) :]
    mask = laid_out(normal(seed + 1, shape, dtype=dtype), r.choice([layout, "row_major"]))
    return [*tensors, r.choice([None, mask, mask, mask > -0.5])], options


@pytest.mark.full
@given(seed=seeds, dtype=float_types, layout=layouts)
def test_both_passes_match_the_oracle(target, seed, dtype, layout):
    lengths = [1, 5, 33, 70] if target == "cuda" else [1, 5, 16, 33, 70, 197, 300]
    tensors, options = drawn(seed, dtype, layout, lengths, [1, 3, 16, 24, 64, 80])
    check(*tensors, **options)


@pytest.mark.cpu_only
def test_several_blocks_of_causal_attention_with_a_mask(target):
    q, k, v, mask = normal(0, (2, 150, 20), (2, 270, 20), (2, 270, 9), (150, 270))
    check(q, k, v, mask, causal=True)


def test_grouped_heads_with_dropout_and_a_mask_of_keys():
    q, k, v, mask = normal(0, (4, 35, 8), (2, 66, 8), (2, 66, 5), 66, dtype="bfloat16")
    check(q, k, v, mask, keep=0.8, seed=3)


@pytest.mark.slow_in_triton
def test_wide_features_in_any_layout():
    q, k, v = normal(0, (2, 5, 70), (1, 7, 70), (1, 7, 40), dtype="float64")
    check(laid_out(q, "reversed_axes"), laid_out(k, "gaps"), v, normal(1, (2, 5, 7)) > 0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("case", ["causal", "bool", "added"])
def test_the_oracle_is_pytorchs_attention(case):
    shapes = (2, 4, 6, 3), (2, 2, 9, 3), (2, 2, 9, 5), (4, 1, 9), (2, 4, 6, 5)
    q, k, v, mask, dy = normal(0, *shapes, dtype="float64")
    mask = {"causal": None, "bool": mask > 0, "added": mask}[case]
    leaves = [
        torch.tensor(x, requires_grad=x.dtype != bool) for x in (q, k, v, mask) if x is not None
    ]
    y = torch.nn.functional.scaled_dot_product_attention(
        *leaves, is_causal=case == "causal", enable_gqa=True
    )
    theirs = y, *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], torch.tensor(dy))
    for ours, own in zip(
        reference.attention(q, k, v, dy, mask, causal=case == "causal"), theirs, strict=True
    ):
        assert_close(ours, own.detach())


def test_masked_rows_give_zeros_and_extreme_scores_stay_exact():
    q, k, v, dy = normal(0, *[(4, 8)] * 4)
    mask = np.zeros((4, 4), np.float32)
    mask[0], mask[1], mask[2, :2] = -np.inf, np.finfo(np.float32).min, 1e30
    y, dq, dk, dv, dmask = run(with_gradients(ops.attention), q, k, v, mask, dy)
    assert not np.any([y[0], dq[0]])
    assert not dmask[0].any()
    assert_close(y[1:3], [v.mean(0), v[:2].mean(0)])
    assert_close(dv, reference.attention(q, k, v, dy, mask)[3])
    assert np.isfinite(dk).all()
    q[3, 0] = np.nan
    assert np.isnan(ops.attention(q, k, v, mask)).all(1).tolist() == [False, False, False, True]


@pytest.mark.cpu_only
def test_the_backward_operator_blends_and_has_the_same_bits_at_any_thread_count():
    q, k, v, dy, mask = normal(0, *[(2, 200, 8)] * 4, (200, 200))
    with configured(threads=1):
        alone = ops.attention_backward(q, k, v, dy, mask)
    with configured(threads=3):
        shared = ops.attention_backward(q, k, v, dy, mask)
    assert [x.tobytes() for x in alone] == [x.tobytes() for x in shared]
    exact = reference.attention(q, k, v, dy, mask)
    assert_close(alone[3], exact[4])
    assert_close(ops.attention(q, k, v, mask, out=dy.copy(), blend=(2, 1)), 2 * exact[0] + dy)


@pytest.mark.cpu_only
def test_memory_grows_with_the_length_and_not_its_square():
    def needed(length):
        x, bias = plait.spec((1, 2, length, 16)), plait.spec((length,))
        function = with_gradients(lambda *x: ops.attention(*x, keep=0.9, seed=1))
        return plait.plan(function, x, x, x, bias, x).workspace_bytes

    assert needed(16384) <= 4.2 * needed(4096) < 16384**2


def test_empty_tensors():
    q, k, v = normal(0, (2, 3, 4), (2, 0, 4), (2, 0, 5))
    assert ops.attention(q, k, v).tolist() == np.zeros((2, 3, 5)).tolist()
    assert ops.attention(k, q, q).shape == (2, 0, 4)


@pytest.mark.cpu_only
def test_bad_arguments_are_refused():
    x = normal(0, (2, 6, 5, 4))
    for message, arguments, options in [
        (r"\(\.\.\., keys, features\)", (x, x[..., :3], x), {}),
        ("q has 6 heads, k 4 and v 4", (x, x[:, :4], x[:, :4]), {}),
        (r"must broadcast to the scores, \(2, 6, 5, 5\)", (x, x, x, x), {}),
        ("the mask is int64; it must be bool", (x, x, x, np.ones(5, int)), {}),
        ("k is float64", (x, x.astype(float), x), {}),
        ("dropout needs a seed", (x, x, x), {"keep": 0.5}),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            ops.attention(*arguments, **options)
