"""Layer, RMS, group and instance norm."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given

import plait
from plait import ops
from tests.reference import norms
from tests.support import (
    assert_close,
    configured,
    float_types,
    laid_out,
    layouts,
    normal,
    parameter_type,
    run,
    seeds,
    with_gradients,
)

F = torch.nn.functional


def check(name, x, option, eps=1e-5):
    """`option` is the axes, or the number of groups."""
    is_grouped = name == "group_norm"
    shape = x.shape[1:2] if is_grouped else [x.shape[axis] for axis in option]
    parameters = normal(1, shape, shape, dtype=parameter_type(x))[: 1 + (name != "rms_norm")]
    dy, options = np.empty_like(x), {"groups" if is_grouped else "axis": option, "eps": eps}
    dy[...] = normal(2, x.shape)
    found = run(with_gradients(lambda *x: getattr(ops, name)(*x, **options)), x, *parameters, dy)
    for ours, exact in zip(
        found, getattr(norms, name)(x, *parameters, dy, option, eps), strict=True
    ):
        assert_close(ours, exact)


@pytest.mark.full
@given(seed=seeds, dtype=float_types, layout=layouts)
def test_both_passes_match_the_oracle(target, seed, dtype, layout):
    r = random.Random(seed)
    name, groups = r.choice(["layer_norm", "rms_norm", "group_norm"]), r.choice([1, 2, 6])
    sides = [1, 3, 18] if target == "cuda" else [1, 3, 18, 50]
    shape = [r.choice([1, 5]), groups * r.choice([3, 7, 16]), *r.choices(sides, k=r.randint(0, 2))]
    axes = tuple(sorted({1, *r.choices(range(len(shape)), k=r.randint(0, 1))}))
    if name != "group_norm" and r.random() < 0.5:
        shape, axes = [*shape[:3], r.choice([7, 96, 600])], (min(len(shape), 3),)
    x = laid_out(normal(seed, shape, dtype=dtype), layout)
    check(name, x, groups if name == "group_norm" else axes)


@pytest.mark.parametrize(
    ("name", "shape", "layout", "option", "dtype"),
    [
        ("layer_norm", (3, 13, 100), "row_major", (2,), "float32"),
        ("layer_norm", (2, 24, 9, 9), "row_major", (1,), "float16"),
        ("rms_norm", (70, 3, 7), "row_major", (1, 2), "float64"),
        ("group_norm", (3, 24, 9, 9), "channels_last", 4, "float32"),
        ("group_norm", (3, 6, 40), "row_major", 3, "bfloat16"),
    ],
)
def test_a_case_of_each(name, shape, layout, option, dtype):
    check(name, laid_out(normal(0, shape, dtype=dtype), layout), option)


@pytest.mark.large
@pytest.mark.parametrize(("name", "option"), [("layer_norm", (1, 2)), ("group_norm", 2)])
def test_rows_that_fit_no_cache(name, option):
    check(name, normal(0, (2, 4, 700_001)) + 3, option)


@pytest.mark.cpu_only
def test_the_oracles_are_pytorchs_norms():
    x, dy, scale, bias = normal(0, (3, 6, 6), (3, 6, 6), 6, 6, dtype="float64")
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, scale, bias)]
    tx, *affine = leaves
    for y, exact in [
        (F.layer_norm(tx, [6], *affine), norms.layer_norm(x, scale, bias, dy, (2,), 1e-5)),
        (F.rms_norm(tx, [6], affine[0], 0.1), norms.rms_norm(x, scale, dy, (2,), 0.1)),
        (F.group_norm(tx, 2, *affine), norms.group_norm(x, scale, bias, dy, 2, 1e-5)),
        (F.instance_norm(tx, None, None, *affine), norms.group_norm(x, scale, bias, dy, 6, 1e-5)),
    ]:
        theirs = y, *torch.autograd.grad(y, leaves[: len(exact) - 1], torch.tensor(dy))
        for ours, own in zip(exact, theirs, strict=True):
            assert_close(ours, own.detach())


@pytest.mark.slow_in_triton
def test_backward_operators_defaults_and_blends():
    x, dy, scale = normal(0, (3, 6, 6), (3, 6, 6), 6)
    ones, zeros, out = np.ones(6), np.zeros(6), (dy.copy(), scale.copy(), scale.copy())
    ops.layer_norm_backward(x, dy, scale, out=out, blend=(1, 1), parameter_blend=(2, 1))
    _, dx, dscale, _ = norms.layer_norm(x, scale, zeros, dy, (2,), 1e-5)
    assert_close(out[0], dx + dy)
    assert_close(out[1], 2 * dscale + scale)
    y, dx, *_ = norms.group_norm(x, ones, zeros, dy, 6, 1e-5)
    assert_close(ops.instance_norm(x), y)
    assert_close(*ops.instance_norm_backward(x, dy), dx)
    tiny = x * np.float32(3e-4)
    assert_close(ops.rms_norm(tiny), F.rms_norm(torch.tensor(tiny), [6]))


@pytest.mark.slow_in_triton
def test_a_mean_far_larger_than_the_spread_costs_no_accuracy():
    x = normal(0, (4, 6, 50)) + np.float32(1e6)
    check("layer_norm", x, (2,))
    check("group_norm", x, 2)
    assert not ops.layer_norm(np.full_like(x, 1e6 / 3)).any()


@pytest.mark.cpu_only
def test_the_bits_do_not_depend_on_the_threads():
    x, dy, scale = normal(0, (8, 96, 96), (8, 96, 96), 96)
    found = set()
    for threads in 1, 3:
        with configured(threads=threads):
            both = (
                *ops.layer_norm_backward(x, dy, scale),
                *ops.group_norm_backward(x, dy, scale, groups=8),
            )
        found.add(b"".join(part.tobytes() for part in both))
    assert len(found) == 1


@pytest.mark.cpu_only
def test_empty_tensors_and_bad_arguments():
    x = normal(0, (2, 6, 5))
    assert ops.layer_norm(x[:0]).shape == ops.group_norm(x[:0], groups=2).shape == (0, 6, 5)
    assert not ops.layer_norm_backward(x[:0], x[:0], x[0, 0])[1].any()
    assert not ops.group_norm_backward(x[..., :0], x[..., :0], x[0, :, 0], groups=2)[1].any()
    for message, call in [
        (r"scale has shape \(6,\); it must be \(5,\)", lambda: ops.layer_norm(x, x[0, :, 0])),
        ("an axis is 3", lambda: ops.rms_norm(x, axis=3)),
        ("it needs an axis", lambda: ops.layer_norm(x, axis=())),
        ("groups must divide C", lambda: ops.group_norm(x, groups=4)),
        ("bias is float64", lambda: ops.group_norm(x, None, np.ones(6), groups=2)),
        ("more than one position", lambda: ops.instance_norm(x[..., :1])),
        ("x is int64", lambda: ops.layer_norm(np.arange(3))),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            call()
