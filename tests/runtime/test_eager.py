import inspect
import re

import numpy as np
import pytest
import torch

import plait
from plait import ops
from plait.backends.cpu.jit import compiler
from tests.support import LAYOUTS, assert_close, laid_out, normal, python


@pytest.mark.parametrize("layout", ["row_major", "channels_last", "reversed_axes"])
def test_results_have_the_memory_order_of_the_first_input(layout):
    x, w = laid_out(normal(0, (2, 9, 6, 7)), layout), normal(1, (9, 9, 3, 3))
    for y in ops.relu(x), ops.conv(x, w, padding=1), ops.avg_pool(x, 1):
        assert y.strides == x.strides


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_out_and_blend(layout, dtype):
    x, w, earlier = normal(0, (2, 9, 6, 7), (9, 9, 3, 3), (2, 9, 6, 7))
    y = ops.conv(x, w, padding=1).astype(np.float64)
    for blend, expected in (None, y), ((2, 0), 2 * y), ((0.5, -3), 0.5 * y - 3 * earlier):
        start = earlier if blend and blend[1] else np.full_like(earlier, np.nan)
        out = laid_out(start.astype(dtype), layout)
        assert ops.conv(x, w, padding=1, out=out, blend=blend) is out
        assert_close(out, expected, 1e-5)


def test_a_traced_blend_is_a_new_value():
    x, earlier = normal(0, (3, 4), (3, 4))
    plan = plait.plan(lambda x, out: (ops.relu(x, out=out, blend=(2, 3)), out), x, earlier)
    y, unchanged = plan(x, earlier)
    assert_close(y, 2 * np.maximum(x, 0) + 3 * earlier)
    np.testing.assert_array_equal(unchanged, earlier)


def test_elementwise_work_may_be_in_place_and_nothing_else_may_overlap():
    x = normal(0, (6, 6))
    expected = np.maximum(x, 0) + x
    ops.relu(x, out=x[:], blend=(1, 1))
    np.testing.assert_array_equal(x, expected)
    for attempt in (
        lambda: ops.relu(x[:5], out=x[1:]),
        lambda: ops.relu(x, out=x.T),
        lambda: ops.add(x, x.T, out=x),
        lambda: ops.add(x, x[0], out=x),
        lambda: ops.matmul(x, expected, out=x),
    ):
        with pytest.raises(plait.InvalidArgument, match="out overlaps input"):
            attempt()
        np.testing.assert_array_equal(x, expected)
    ops.relu(x[:, ::2], out=x[:, 1::2])
    np.testing.assert_array_equal(x[:, 1::2], np.maximum(expected[:, ::2], 0))


def test_bad_outs_are_refused():
    x = normal(0, (4, 4))
    repeating = np.lib.stride_tricks.as_strided(np.zeros(8, np.float32), (4, 4), (4, 4))
    for options, message in [
        ({"out": np.zeros((4, 5), np.float32)}, r"out has shape \(4, 5\); the result has \(4, 4\)"),
        ({"out": np.zeros((4, 4), np.int32)}, "only float types"),
        ({"out": repeating}, "may share memory"),
        ({"out": [0]}, "got list"),
        ({"blend": (1, 1)}, "needs out"),
        ({"blend": 2}, "must be a pair"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=f"relu: .*{message}"):
            ops.relu(x, **options)


def test_unaligned_and_read_only_inputs_work():
    x = normal(0, 50)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    np.testing.assert_array_equal(ops.relu(unaligned), np.maximum(x, 0))


def test_pytorch_tensors_come_in_through_dlpack():
    x, out = torch.randn(3, 5).T, torch.zeros(5, 3)
    ops.relu(x, out=out)
    assert torch.equal(out, x.relu())
    with pytest.raises(plait.InvalidArgument, match="relu: cannot read a Tensor"):
        ops.relu(torch.ones(3, requires_grad=True))


def test_new_shapes_seeds_and_factors_compile_nothing(monkeypatch):
    def work(n):
        x = normal(0, (n, n + 1))
        ops.dropout(ops.multiply(x, n), keep=0.5, seed=n, offset=n, out=x, blend=(n, n))

    work(3)
    monkeypatch.setattr(compiler, "_compile", lambda *_: pytest.fail("a kernel was compiled"))
    for n in 4, 17, 900:
        work(n)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_pytorch_tensors_of_every_float_type_are_read_and_written_in_place(dtype):
    x = torch.randn(2, 5, 4, 3).to(dtype).contiguous(memory_format=torch.channels_last)
    expected = x.relu()
    y = ops.relu(x, out=x)
    assert torch.equal(x, expected)
    assert (y.ctypes.data, f"torch.{y.dtype}") == (x.data_ptr(), str(dtype))


@pytest.mark.full
def test_resident_memory_levels_off_over_a_thousand_shapes():
    """Pooling compiles a kernel for every shape, so the caches fill, and must then stay put."""
    code = """
        import numpy as np, psutil
        from plait import ops
        for n in range(1701):
            ops.avg_pool(ops.relu(np.ones((1, 1, n + 2), np.float32)), 2)
            if n % 100 == 0:
                print(psutil.Process().memory_info().rss)
    """
    per_shape = np.diff([int(size) for size in python(code, timeout=400).split()]) / 100
    # Medians, because the allocators now and then take a megabyte or two at once.
    assert np.median(per_shape[10:]) < 4000 < np.median(per_shape[:5])


def test_every_operator_takes_out_and_all_with_float_results_take_blend():
    functions = {name: getattr(ops, name) for name in ops.__all__ if name.islower()}
    lacking = {
        option: {
            name for name, f in functions.items() if option not in inspect.signature(f).parameters
        }
        for option in ("out", "blend")
    }
    marks = {"name", "stop_gradient"}
    assert lacking["out"] == marks
    pattern = "logical_|bitwise_|less|greater|(not_)?equal|argm|floor_divide|remainder|(un)?pack"
    pattern += "|quantize"
    whole = {name for name in ops.__all__ if re.match(pattern, name)}
    assert lacking["blend"] == marks | whole | {"reduce_positions", "running_statistics"}


def test_a_tensor_with_a_lazy_sign_is_refused():
    with pytest.raises(plait.InvalidArgument, match="resolve_neg"):
        ops.identity(torch.tensor([1 + 2j]).conj().imag)


def test_a_narrow_out_or_a_blend_keeps_an_operators_bounds():
    assert ops.random_uniform((100_000,), seed=1, out=np.zeros(100_000, np.float16)).max() < 1
    nans, options = (
        np.full((1, 1, 2), np.nan, np.float16),
        {"propagate_nan": False, "blend": (0.5, 0)},
    )
    assert ops.max_pool(nans, 2, **options).item() == ops.reduce(nans, "max", **options) == -32752
    assert ops.multiply(np.ones(1, np.float32), np.int64(6)).tolist() == [6]
