"""The GPU back end's own choices. The operators are tested in tests/ops."""

import numpy as np
import pytest

import plait
from plait import ops
from plait.backends.gpu.kernels import blocking, builder, stream
from plait.backends.gpu.kernels.tiles import Site, load, store
from plait.backends.gpu.runners import BoundLaunch
from plait.graph.tensors import Tensor
from plait.runtime import compiling, devices
from tests.reference import windows
from tests.support import assert_close, laid_out, normal, run, small_integers, with_gradients

pytestmark = pytest.mark.usefixtures("cuda")
SAME = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}


@pytest.fixture
def patch(monkeypatch):
    """For limits that only huge tensors would reach."""
    compiling._compiled.clear()
    yield monkeypatch.setattr
    compiling._compiled.clear()


def check_conv(x, w, tolerance=None, data=normal, **options):
    geometry = SAME | {"groups": x.shape[1] // w.shape[1]}
    dy = np.reshape(data(1, y := windows.conv(x, w, **geometry).shape, dtype=x.dtype), y)
    function = with_gradients(lambda x, w: ops.conv(x, w, **geometry, **options))
    arrays = [laid_out(x, "channels_last"), w, laid_out(dy, "channels_last")]
    for actual, exact in zip(
        run(function, *arrays), windows.conv(x, w, dy, **geometry), strict=True
    ):
        assert_close(actual, exact, tolerance)
    return plait.plan(function, *arrays).explain()


@pytest.mark.parametrize(
    ("dtype", "math", "unit", "tolerance"),
    [
        ("float32", "default", "ieee", None),
        ("float32", "tensor_op", "tf32", 2e-3),
        ("float32", "allow_conversion", "bfloat16", 1.6e-2),
        ("bfloat16", "default", "bfloat16", None),
        ("float16", "default", "float16", None),
        ("float16", "strict", "ieee", None),
        ("float64", "allow_conversion", "ieee", None),
    ],
)
def test_the_math_mode_selects_the_instructions(dtype, math, unit, tolerance):
    explained = check_conv(
        *normal(0, (2, 16, 4, 4), (20, 16, 3, 3), dtype=dtype), tolerance, math=math
    )
    assert explained.count(f"product on {unit}") == 3


@pytest.mark.parametrize("groups", [1, 8])
def test_a_filter_gradient_is_split_and_summed_exactly(groups):
    x, w = small_integers(0, (4, 8, 23, 24), (8, 8 // groups, 3, 3), dtype="float16")
    explained = check_conv(x, w, 0, small_integers)
    assert f"[8x{8 // groups}x3x3]: sum of" in explained
    assert "filter copy" in explained


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 64), (6, 3)])
def test_ragged_channels_are_padded_for_the_matrix_units(inputs, outputs):
    x, w = small_integers(0, (1, inputs, 33, 32), (outputs, inputs, 3, 3), dtype="float16")
    explained = check_conv(x, w, 0, small_integers)
    assert explained.count("padded copy") == 2 + (outputs == 3)


def test_the_padding_is_zero_beside_channels_that_are_broadcast():
    grey = np.ones((1, 1, 33, 32), np.float16)
    grey[0, 0, 5, 5] = np.inf
    y = ops.conv(np.broadcast_to(grey, (1, 3, 33, 32)), np.ones((16, 3, 1, 1), np.float16))
    np.testing.assert_array_equal(y, np.broadcast_to(3 * grey, y.shape))


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("shape", [(2, 64, 8, 8), (3, 24, 5, 9), (1, 70, 3, 43)])
def test_every_way_to_hold_a_tile_gives_the_same_sums(patch, is_turned, shape):
    """The shapes fill their blocks, go on into the next tap, and do neither."""
    tile = blocking.Tile(64, 64, 64, 4, 3, 1, is_turned, reads_early=is_turned)
    patch(blocking, "tile_for", lambda *_: tile)
    x, z, w = small_integers(0, shape, shape, (shape[1], shape[1], 3, 3), dtype="float16")
    check_conv(x, w, 0, small_integers)

    def function(x, w, z):
        return ops.batch_norm_statistics(ops.conv(x, w, padding=1) + z)

    found = run(function, laid_out(x, "channels_last"), w, laid_out(z, "channels_last"))
    exact = windows.conv(x, w, **SAME, groups=1) + z
    assert_close(found[0], exact.mean((0, 2, 3)))
    assert_close(found[1], exact.var((0, 2, 3)))


@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
def test_a_program_adds_up_several_tiles(patch, layout):
    patch(stream, "_BUSY", 2)
    (x,) = small_integers(0, (11, 5, 40, 37))
    x, function = laid_out(x, layout), lambda x: ops.reduce(x, "sum", axes=(0, 2, 3))
    np.testing.assert_array_equal(run(function, x), x.sum((0, 2, 3)))
    assert "tl.range" in plait.plan(function, x).executable.program.launches[0].kernel.source


def test_division_by_an_argument_is_exact_up_to_the_largest_index():
    gpu, random = devices.resolve("test", "cuda"), np.random.default_rng(0)
    table = Tensor.dense((256,), np.dtype(np.int32))
    for size in 1, 2, 3, 7, 56, 641, 2**16, 2**16 + 1, 2**30 + 1, 2**31 - 2**17:

        def emit(k, size=size):
            site = Site((256, 1), [k.arange(256, 0)], ())
            store(k, site, table, load(k, site, table) // k.argument(size))

        multiples = random.integers((2**31 - 1) // size, size=127, endpoint=True) * size
        x = np.array([0, 2**31 - 1, *multiples, *np.abs(multiples - 1)], np.int32)
        with gpu.working():
            there = plait.to_device(x)
            gpu.runner.launch(
                BoundLaunch(builder.launch(gpu.chip, emit, 1, "division"), [(there, 0)])
            )
        np.testing.assert_array_equal(there.numpy(), x // size)


def test_a_long_sum_goes_in_runs(patch):
    patch(blocking, "_RUN", 32)
    patch(blocking, "_RUNS", 3)
    a, b = small_integers(0, (5, 300), (300, 7))
    np.testing.assert_array_equal(run(ops.matmul, a, b), a @ b)
    (launch, _) = plait.plan(ops.matmul, a, b).executable.program.launches
    assert launch.kernel.source.count("tl.range") == 2


def test_kernels_are_right_with_64_bit_indices(patch):
    patch(builder, "_NARROW", 2)

    def function(x, w, scale):
        y = ops.batch_norm(ops.conv(x, w, stride=2, padding=1), scale, scale)[0]
        y = ops.resize(ops.lrn(ops.max_pool(y, 2, stride=1)), 3, mode="bilinear")
        return ops.dropout(y, keep=0.5, seed=3)

    arrays = normal(0, (2, 3, 6, 5), (4, 3, 3, 3), (4,), (2, 4, 3, 3), dtype="float64")
    with devices.using("cpu"):
        expected = run(with_gradients(function), *arrays)
    for actual, exact in zip(run(with_gradients(function), *arrays), expected, strict=True):
        assert_close(actual, exact)
    launches = plait.plan(function, *arrays[:3]).executable.program.launches
    assert sum(".to(tl.int64)\n" in launch.kernel.source for launch in launches) > 5


@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
@pytest.mark.parametrize(("mean", "spread"), [(1e4, 0.1), (0, 1e25), (0, 1e-25)])
def test_moments_over_many_tiles_keep_their_accuracy(layout, mean, spread):
    x = laid_out((normal(0, (9, 3, 30, 31)) * spread + mean).astype(np.float32), layout)
    x[0, 0, 0, 0] = mean + 1000 * spread
    reduce = plait.graph.kinds.Reduce(("moments",), (0, 2, 3))
    found = run(lambda x: plait.graph.trace.record_all(reduce, x), x)
    exact = x.astype(np.float64)
    assert np.abs(found[0] - exact.mean((0, 2, 3))).max() < 1e-6 * spread
    np.testing.assert_allclose(found[1], exact.var((0, 2, 3)), rtol=1e-5)


def test_dropout_masks_and_random_numbers_equal_those_of_the_cpu():
    def draw():
        x = np.ones((3, 700), np.float32)
        return ops.dropout(x, keep=0.7, seed=5, offset=2**40), ops.random_uniform((2100,), seed=9)

    with devices.using("cpu"):
        expected = draw()
    assert [x.tobytes() for x in draw()] == [x.tobytes() for x in expected]


def test_layers_of_other_sizes_share_their_kernels():
    def kernels(images, side, channels):
        x = laid_out(np.empty((images, channels, side, side), np.float16), "channels_last")
        w = np.empty((3, 3, channels, channels), np.float16).transpose(3, 2, 0, 1)
        plan = plait.plan(lambda x, w: ops.relu(ops.conv(x, w, padding=1)), x, w)
        return [launch.kernel for launch in plan.executable.program.launches]

    assert kernels(32, 56, 128) == kernels(50, 27, 256)
