import dataclasses
import random
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from plait.backends.cpu.kernels import choices, nests, tilings, winograd_ways
from plait.backends.cpu.kernels import conv as lowering
from tests.reference import operators, windows
from tests.support import (
    WINOGRAD_TOLERANCE,
    assert_close,
    check_gradients,
    configured,
    float_types,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
    small_integers,
    with_gradients,
)

SAME = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}


def problem(seed, rank=None, channels=(1, 2, 3, 7, 8, 9, 16, 17, 33)):
    """Shapes and options, with sizes below, at and above the tiles'."""
    r = random.Random(seed)
    rank = rank or r.choice([1, 2, 2, 3])
    groups, taps = r.choice([1, 1, 2, 3]), [r.randint(1, 5 - rank) for _ in range(rank)]
    options = {
        "stride": [r.choice([1, 1, 2, 3][: 5 - rank]) for _ in range(rank)],
        "padding": [(r.randint(0, 3), r.randint(0, 3)) for _ in range(rank)],
        "dilation": [r.choice([1, 1, 2, 3]) for _ in range(rank)],
        "groups": groups,
        "flip": r.random() < 0.5,
    }
    spans = zip(taps, options["dilation"], options["padding"], strict=True)
    sizes = [max((k - 1) * d + 1 - sum(p), 1) + r.randint(0, 18 // rank) for k, d, p in spans]
    inputs, outputs = r.choice(channels), r.choice(channels)
    return (r.randint(1, 4), groups * inputs, *sizes), (groups * outputs, inputs, *taps), options


def check(x, w, options, *, math, tolerance=None, layout="channels_last", data=normal):
    dy = data(1, windows.conv(x, w, **options).shape, dtype=x.dtype)
    dy = dy[0] if isinstance(dy, list) else dy
    function = with_gradients(lambda x, w: ops.conv(x, w, math=math, **options))
    results = run(function, *(laid_out(a, layout) for a in (x, w, dy)))
    for actual, exact in zip(results, windows.conv(x, w, dy, **options), strict=True):
        assert_close(actual, exact, tolerance)


@pytest.fixture
def any_scheme(monkeypatch):
    """Makes the planner draw its blocking, sharing and splitting, however slow they would be."""
    r = random.Random(0)

    def draw(schemes):
        return r.choice(list(choices.choices(r.choice(list(schemes)))))

    def direct(nest, target, dtype, _):
        return draw(nests.direct_schemes(nest, target, dtype))

    def tiles(kind, channels, images, lines, target, unit, most_growth):
        every = tilings.Tiles.all_of(images, lines, most_growth)
        return every and [r.choice(every)]

    def transformed(kind, channels, tiling, target, unit, _):
        choice = draw(kind.schemes(channels, tiling, target, unit))
        return dataclasses.replace(choice, cycles=-1e18 * unit.terms)

    monkeypatch.setattr(nests, "_best_direct", direct)
    monkeypatch.setattr(winograd_ways, "_finalists", tiles)
    monkeypatch.setattr(winograd_ways, "_best_blocks", transformed)


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_direct_passes_match_the_oracle(target, seed, dtype, layout):
    x, w, options = problem(seed)
    check(*normal(seed, x, w, dtype=dtype), options, math="strict", layout=layout)


@pytest.mark.cpu_only
@given(seed=seeds, layout=layouts)
def test_every_direct_blocking_is_exact_on_integers(target, any_scheme, seed, layout):
    x, w, options = problem(seed + 1, channels=(3, 20, 70))
    x, w = small_integers(seed, x, w)
    check(x, w, options, math="strict", tolerance=0, layout=layout, data=small_integers)


def mirrored_if_possible(ways_for, *sizes):
    def only(planned):
        ways = ways_for(planned)
        return next({n: ways[n]} for n in ("vectors across inputs", "direct") if n in ways)

    return nests.cheapest_calls(only, *sizes)


@pytest.mark.cpu_only
@given(seed=seeds, layout=layouts)
def test_a_filter_gradient_with_few_outputs_is_exact_when_mirrored(target, seed, layout):
    (n, _, *sizes), (_, _, *taps), options = problem(seed)
    groups, options = options["groups"], options | {"stride": [1] * len(taps)}
    x, w = small_integers(seed, (n, groups * 40, *sizes), (groups * (1 + seed % 3), 40, *taps))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering, "cheapest_calls", mirrored_if_possible)
        check(x, w, options, math="default", tolerance=0, layout=layout, data=small_integers)


@pytest.mark.cpu_only
def test_a_filter_gradient_with_few_outputs_has_its_vectors_along_the_inputs():
    shapes = (8, 48, 33, 33), (8, 3, 33, 33)
    plan = plait.plan(
        lambda x, dy: ops.conv_backward_filter(x, dy, (3, 48, 3, 3), padding=1),
        *map(plait.spec, shapes),
    )
    assert re.search(r"direct, blocks of 27x\d+x48", plan.explain())


@pytest.mark.cpu_only
@given(seed=seeds, layout=layouts)
def test_every_winograd_blocking_matches_the_oracle(target, any_scheme, seed, layout):
    r = random.Random(seed)
    groups, (inputs, outputs) = r.choice([1, 1, 2]), r.choices([8, 13, 41, 53, 150], k=2)
    padding = [(r.randint(0, 3), r.randint(0, 3)) for _ in range(2)]
    x = (r.randint(1, 5), groups * inputs, r.randint(3, 19), r.randint(3, 19))
    options = SAME | {"padding": padding, "groups": groups, "flip": r.random() < 0.5}
    x, w = normal(seed, x, (groups * outputs, inputs, 3, 3))
    check(x, w, options, math="default", tolerance=WINOGRAD_TOLERANCE, layout=layout)


@pytest.mark.cpu_only
@given(seed=seeds, layout=layouts)
def test_winograd_takes_any_filter_stride_dilation_and_rank(any_scheme, seed, layout):
    r = random.Random(seed)
    rank, groups = r.choice([1, 2, 2, 3]), r.choice([1, 1, 2])
    taps = [r.choice([1, 2, 3, 3, 4, 5, 7][: 9 - rank * 3 // 2]) for _ in range(rank)]
    options = {
        "stride": [r.choice([1, 1, 2, 3]) for _ in taps],
        "dilation": [r.choice([1, 1, 2, 3]) for _ in taps],
        "padding": [(r.randint(0, n), r.randint(0, n)) for n in taps],
        "groups": groups,
        "flip": r.random() < 0.5,
    }
    sizes = [
        n * d + r.randint(0, 30 // rank) for n, d in zip(taps, options["dilation"], strict=True)
    ]
    inputs, outputs = r.choice([8, 13, 53]), r.choice([3, 8, 50, 70])
    x, w = normal(
        seed, (r.randint(1, 3), groups * inputs, *sizes), (groups * outputs, inputs, *taps)
    )
    check(x, w, options, math="default", tolerance=WINOGRAD_TOLERANCE, layout=layout)


@pytest.mark.cpu_only
@given(seed=seeds, layout=layouts)
def test_a_stride_is_folded_into_few_channels(target, any_scheme, seed, layout):
    r = random.Random(seed)
    stride = [r.choice([2, 2, 3, 4]) for _ in range(2)]
    taps = [r.randint(s + 1, 3 * s) for s in stride]
    padding = [(r.randint(0, n - 1), r.randint(0, n - 1)) for n in taps]
    options = SAME | {"stride": stride, "padding": padding, "flip": r.random() < 0.5}
    x = (r.randint(1, 3), r.choice([2, 3, 7]), *(n + r.randint(12, 30) for n in taps))
    x, w = normal(seed, x, (r.choice([5, 16, 40]), x[1], *taps))
    assert "folding" in plait.plan(lambda x, w: ops.conv(x, w, **options), x, w).explain()
    check(x, w, options, math="default", tolerance=WINOGRAD_TOLERANCE, layout=layout)


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["avx2", "avx512_bf16", "neon_bf16"])
def test_16_bit_data_is_widened_when_it_is_folded(any_scheme, name, dtype):
    x, w = normal(0, (2, 3, 20, 20), (16, 3, 7, 7), dtype=dtype)
    options = SAME | {"stride": (2, 2)}
    with configured(target=name):
        assert "folding" in plait.plan(lambda x, w: ops.conv(x, w, **options), x, w).explain()
        check(x, w, options, math="default")


@pytest.mark.large
@pytest.mark.parametrize(
    ("x", "outputs"),
    [
        ((128, 1, 28, 28), 32),
        ((128, 32, 14, 14), 64),
        ((64, 512, 4, 4), 512),
    ],
)
def test_real_layers_keep_their_accuracy(x, outputs):
    w = (outputs, x[1], 3, 3)
    activations, weights = normal(0, x, w)
    tolerance = WINOGRAD_TOLERANCE if x[1] >= 8 else None
    check(np.maximum(activations, 0), weights, SAME, math="default", tolerance=tolerance)
    check(*small_integers(0, x, w), SAME, math="strict", tolerance=0, data=small_integers)


@pytest.mark.cpu_only
def test_winograd_is_used_unless_math_is_strict():
    specs = plait.spec((8, 64, 16, 16)), plait.spec((64, 64, 3, 3))
    for math in "default", "strict":
        plan = plait.plan(lambda x, w: ops.conv(x, w, padding=1, math=math), *specs)  # noqa: B023
        assert ("Winograd" in plan.explain()) == (math == "default")


@pytest.mark.slow_in_triton
@given(seed=seeds)
def test_public_passes_match_pytorch(seed):
    x, w, options = problem(seed)
    del options["flip"]
    options["padding"] = [max(pair) for pair in options["padding"]]
    arrays = normal(seed, x, w, w[:1], dtype="float64")
    tensors = [torch.tensor(a, requires_grad=True) for a in arrays]
    y = getattr(torch.nn.functional, f"conv{len(x) - 2}d")(*tensors, **options)
    dy = normal(seed, y.shape, dtype="float64")
    dx, dw, dbias = torch.autograd.grad(y, tensors, torch.tensor(dy))
    assert_close(ops.conv(*arrays, **options), y.detach())
    assert_close(ops.conv_backward_data(arrays[1], dy, x, **options), dx)
    assert_close(ops.conv_backward_filter(arrays[0], dy, w, **options), dw)
    assert_close(ops.conv_backward_bias(dy), dbias)


@pytest.mark.slow_in_triton
def test_gradients_pass_finite_differences():
    x, w, bias, dy = normal(0, (2, 4, 7, 6), (6, 2, 3, 2), (6,), (2, 6, 4, 6), dtype="float64")
    options = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}
    check_gradients(lambda *a: ops.conv(*a, **options), x, w, bias)
    check_gradients(lambda w, dy: ops.conv_backward_data(w, dy, x.shape, **options), w, dy)
    check_gradients(lambda x, dy: ops.conv_backward_filter(x, dy, w.shape, **options), x, dy)


@given(seed=seeds, dtype=float_types, layout=layouts, rank=st.integers(1, 3))
def test_linear(target, seed, dtype, layout, rank):
    r = random.Random(seed)
    leading = [r.randint(1, 14) for _ in range(rank - 1)]
    inputs, outputs = r.choice([1, 5, 64, 301]), r.choice([1, 10, 33, 100])
    shapes = (*leading, inputs), (outputs, inputs), (outputs,), (*leading, outputs)
    arrays = normal(seed, *shapes, dtype=dtype)
    results = run(with_gradients(ops.linear), *(laid_out(a, layout) for a in arrays))
    x, w, bias, dy = (a.astype(np.float64) for a in arrays)
    rows = dy.reshape(-1, outputs)
    exact = x @ w.T + bias, dy @ w, rows.T @ x.reshape(-1, inputs), rows.sum(0)
    for actual, expected in zip(results, exact, strict=True):
        assert_close(actual, expected)


def test_padding_wider_than_the_input():
    x, w = np.ones((1, 1, 2, 2), np.float32), np.ones((1, 1, 3, 3), np.float32)
    y, pullback = plait.vjp(lambda x, w: ops.conv(x, w, padding=4), x, w)
    dx, dw = pullback(np.ones((1, 1, 8, 8), np.float32))
    assert y.shape == (1, 1, 8, 8)
    assert (dx == 9).all()
    assert (dw == 4).all()


@pytest.mark.parametrize("spike", [1e10, np.inf])
def test_strict_math_keeps_a_spike_inside_its_windows(spike):
    x = np.zeros((1, 16, 12, 12), np.float32)
    x[0, 3, 5, 6] = spike
    y = ops.conv(x, np.ones((16, 16, 3, 3), np.float32), padding=1, math="strict")
    expected = np.zeros_like(y)
    expected[:, :, 4:7, 5:8] = spike
    np.testing.assert_array_equal(y, expected)


def test_an_empty_batch_has_a_zero_filter_gradient():
    x, w, dy = normal(0, (0, 8, 5, 5), (8, 8, 3, 3), (0, 8, 3, 3))
    y, dx, dw = run(with_gradients(ops.conv), x, w, dy)
    assert (y.shape, dx.shape) == (dy.shape, x.shape)
    assert dw.tobytes() == np.zeros_like(w).tobytes()


def test_a_huge_dilation_and_stride_need_no_huge_patch():
    x, w = normal(0, (1, 2, 3, 3), (2, 2, 2, 2))
    y = ops.conv(x, w, padding=10**6, dilation=10**6, stride=10**6)
    assert_close(y[0, :, 1, 1], w[:, :, 0, 0].astype(np.float64) @ x[0, :, 0, 0])


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((2, 3, 8, 8), (4, 2, 3, 3), {}, r"has 3 channels, but the filter \(4, 2, 3, 3\) .* 2"),
        ((2, 3, 2, 8), (4, 3, 3, 3), {}, r"filter spans \(3, 3\).* only \(2, 8\)"),
        ((2, 3), (4, 3), {}, "1 to 3 spatial axes"),
        ((2, 3, 8, 8), (4, 3, 3), {}, "with 2 spatial axes"),
        ((2, 3, 8, 8), (4, 3, 0, 3), {}, "none empty"),
        ((2, 4, 8, 8), (3, 2, 3, 3), {"groups": 2}, "3 outputs, which groups=2 must divide"),
        ((2, 3, 8, 8), (4, 3, 3, 3), {"stride": 0}, "stride is 0; it must be at least 1"),
        ((2, 3, 8, 8), (4, 3, 3, 3), {"stride": 1.5}, "stride is 1.5; it must be an integer"),
        ((2, 3, 8, 8), (4, 3, 3, 3), {"padding": -1}, "padding is -1"),
        ((2, 3, 8, 8), (4, 3, 3, 3), {"padding": (1, 1, 1)}, "each of the 2 spatial axes"),
        ((2, 3, 8, 8), (4, 3, 3, 3), {"padding": 2**40}, r"2\*\*56 elements"),
        ((2, 3, 8, 8), (4, 3, 3, 3), {"math": "fast"}, "math is 'fast'; it must be one of"),
    ],
)
def test_bad_shapes_and_options_are_refused(x, w, options, message):
    with pytest.raises(plait.InvalidArgument, match=f"conv: .*{message}"):
        ops.conv(*normal(0, x, w), **options)


def test_bad_types_and_partners_are_refused():
    x, w = normal(0, (2, 3, 8, 8), (4, 3, 3, 3))
    with pytest.raises(plait.InvalidArgument, match="w is float64 but x is float32"):
        ops.conv(x, w.astype(np.float64))
    with pytest.raises(plait.InvalidArgument, match=r"bias has shape \(3,\); it must be \(4,\)"):
        ops.conv(x, w, np.ones(3, np.float32))
    with pytest.raises(plait.InvalidArgument, match=r"dy has shape \(2, 3, 8, 8\); it must be"):
        ops.conv_backward_filter(x, x, w.shape)
    with pytest.raises(plait.InvalidArgument, match=r"linear: x has shape \(2, 3, 8, 8\)"):
        ops.linear(x, w[:, :, 0, 0])


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_depthwise_passes_match_the_oracle(target, seed, dtype, layout):
    x, w, options = problem(seed, channels=[1])
    groups, multiplier = random.Random(seed).choice([5, 16, 24, 37, 100]), 1 + (seed % 4 == 0)
    shapes = (x[0], groups, *x[2:]), (groups * multiplier, *w[1:])
    check(
        *normal(seed, *shapes, dtype=dtype),
        options | {"groups": groups},
        math="default",
        layout=layout,
    )


@pytest.mark.cpu_only
@given(seed=seeds, dtype=st.sampled_from(["float32", "float64", "bfloat16"]), layout=layouts)
def test_a_sliding_depthwise_filter_is_exact_on_integers(target, seed, dtype, layout):
    r = random.Random(seed)
    groups, taps = r.choice([5, 16, 37, 100]), [r.randint(1, 7) for _ in range(2)]
    options = SAME | {"groups": groups, "flip": r.random() < 0.5}
    options["stride"] = [r.randint(1, 2) for _ in taps]
    options["padding"] = [(r.randrange(n), r.randrange(n)) for n in taps]
    shape = r.randint(1, 3), groups, *(n + r.choice([0, 1, 5, 9, 61]) for n in taps)
    x, w = small_integers(seed, shape, (groups, 1, *taps), dtype=dtype)
    plan = plait.plan(lambda x, w: ops.conv(x, w, **options), x, w)
    assert "depthwise, sliding" in plan.explain()
    assert_close(
        run(lambda x, w: ops.conv(x, w, **options), laid_out(x, layout), w),
        windows.conv(x, w, **options),
        0,
    )


@pytest.mark.cpu_only
@given(seed=seeds, layout=layouts)
def test_a_strided_depthwise_data_gradient_slides_all_phases_in_one_kernel(target, seed, layout):
    r = random.Random(seed)
    groups, taps = r.choice([16, 37, 100]), [r.randint(2, 7) for _ in range(2)]
    options = SAME | {"groups": groups, "flip": r.random() < 0.5}
    options["stride"] = r.choice([(2, 2), (2, 2), (1, 2), (2, 1)])
    options["padding"] = [(n // 2, n // 2) for n in taps]
    shape = r.randint(1, 3), groups, *(n + r.choice([0, 1, 5, 10, 61]) for n in taps)
    x, w = small_integers(seed, shape, (groups, 1, *taps))
    dy, _ = small_integers(seed, windows.conv(x, w, **options).shape, ())

    def gradient(dy, w):
        dx = ops.conv_backward_data(w, dy, shape, **options)
        return dx, ops.conv_backward_bias(dx)

    assert plait.plan(gradient, dy, w).explain().count("depthwise, sliding") == 1
    dx, sums = run(gradient, laid_out(dy, layout), w)
    assert_close(dx, windows.conv(x, w, dy, **options)[1], 0)
    assert_close(sums, dx.sum((0, 2, 3)), 0)


@pytest.mark.parametrize("stride", [(3, 4), (5, 1), (1, 5)])
def test_a_depthwise_filter_with_a_wide_stride(stride):
    x, w = small_integers(0, (2, 16, 21, 22), (16, 1, 5, 5))
    options = SAME | {"stride": stride, "groups": 16}
    check(x, w, options, math="default", tolerance=0, data=small_integers)


@pytest.mark.parametrize(
    "channels",
    [
        c if c in (1, 7, 24, 33, 65) else pytest.param(c, marks=pytest.mark.full)
        for c in range(1, 66)
    ],
)
def test_a_strided_depthwise_filter_gradient(channels):
    x, dy = np.ones((1, channels, 6, 6), np.float32), np.ones((1, channels, 3, 3), np.float32)
    options = {"stride": 2, "padding": 1, "groups": channels}
    dw = run(lambda x, dy: ops.conv_backward_filter(x, dy, (channels, 1, 3, 3), **options), x, dy)
    assert dw.tolist() == [[[[4, 6, 6], [6, 9, 9], [6, 9, 9]]]] * channels


def test_depthwise_filters_have_vectors_across_their_groups():
    specs = plait.spec((4, 96, 14, 14)), plait.spec((96, 1, 3, 3)), plait.spec((4, 96, 12, 12))
    plan = plait.plan(with_gradients(lambda x, w: ops.conv(x, w, groups=96)), *specs)
    assert plan.explain().count("depthwise") == 3


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_a_transposed_convolution_is_the_adjoint(target, seed, dtype, layout):
    big, w, options = problem(seed + 2)
    dy, w = normal(seed, big, w, dtype=dtype)
    x = normal(seed + 1, windows.conv(dy, w, **options).shape, dtype=dtype)
    axes = zip(
        big[2:],
        w.shape[2:],
        options["stride"],
        options["dilation"],
        options["padding"],
        strict=True,
    )
    extra = [(n + sum(pair) - (k - 1) * d - 1) % s for n, k, s, d, pair in axes]
    function = with_gradients(
        lambda x, w: ops.conv_transpose(x, w, output_padding=extra, math="strict", **options)
    )
    dx, y, dw = windows.conv(dy, w, x, **options)
    for actual, exact in zip(run(function, laid_out(x, layout), w, dy), (y, dx, dw), strict=True):
        assert_close(actual, exact)


@pytest.mark.slow_in_triton
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("stride", "dilation", "output_padding"), [(2, 1, 1), (1, 3, 2), (3, 2, 0)]
)
def test_transposed_passes_match_pytorch(rank, stride, dilation, output_padding):
    options = {
        "stride": stride,
        "dilation": dilation,
        "output_padding": output_padding,
        "padding": 1,
        "groups": 2,
    }
    x, w, bias = arrays = normal(0, (2, 4, *[4] * rank), (4, 3, *[3] * rank), 6, dtype="float64")
    tensors = [torch.tensor(a, requires_grad=True) for a in arrays]
    y = getattr(torch.nn.functional, f"conv_transpose{rank}d")(*tensors, **options)
    dy = normal(1, y.shape, dtype="float64")
    dx, dw, _ = torch.autograd.grad(y, tensors, torch.tensor(dy))
    assert_close(ops.conv_transpose(x, w, bias, **options), y.detach())
    assert_close(ops.conv_transpose_backward_data(w, dy, **options), dx)
    assert_close(ops.conv_transpose_backward_filter(x, dy, w.shape, **options), dw)


def test_a_dilated_transposed_filter_lands_on_the_even_positions():
    x, w = (
        np.zeros((1, 1, 3, 3), np.float32),
        np.arange(1, 10, dtype=np.float32).reshape(1, 1, 3, 3),
    )
    x[0, 0, 1, 1] = 1
    expected = np.zeros((1, 1, 5, 5))
    expected[..., ::2, ::2] = w
    np.testing.assert_array_equal(
        ops.conv_transpose(x, w, stride=2, dilation=2, padding=2), expected
    )


def test_the_data_gradient_of_a_strided_transposed_1x1_filter():
    x, w = np.ones((1, 1, 1, 2), np.float32), np.full((1, 1, 1, 1), 3, np.float32)
    _, pullback = plait.vjp(lambda x: ops.conv_transpose(x, w, stride=2), x)
    assert_close(pullback(np.array([[[[1.5, 0, 0.7]]]], np.float32))[0].ravel(), [4.5, 2.1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_bias_activation_and_blend_round_once(dtype):
    x, w, earlier = small_integers(0, (2, 40, 6, 6), (9, 40, 3, 3), (2, 9, 4, 4), dtype=dtype)
    x, bias = x * x.dtype.type(37), np.arange(9, dtype=np.float32) + 0.25
    options = {"activation": ("leaky_relu", 0.25), "math": "strict"}
    inner = windows.conv(x, w, **SAME | {"padding": ((0, 0), (0, 0))}) + bias[:, None, None]
    exact = operators.activation("leaky_relu", inner, slope=0.25)[0]
    assert_close(ops.conv(x, w, bias, **options), exact.astype(dtype), 0)
    assert_close(ops.conv(x, w, bias, out=np.empty(exact.shape, np.float32), **options), exact, 0)
    blended = (3 * exact + earlier.astype(np.float64)).astype(dtype)
    assert_close(ops.conv(x, w, bias, out=earlier, blend=(3, 1), **options), blended, 0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("math", ["default", "tensor_op", "allow_conversion"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_permissive_math_mode_keeps_the_accuracy(math, dtype):
    x, w = normal(0, (4, 32, 12, 12), (32, 32, 3, 3), dtype=dtype)
    check(x, w, SAME, math=math, tolerance=WINOGRAD_TOLERANCE if dtype == "float32" else None)
