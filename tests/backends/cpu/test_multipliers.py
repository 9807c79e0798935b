"""Products on words of several terms. A target that this host lacks runs on the definitions."""

import dataclasses
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait import dist, ops
from plait.backends.cpu import self_check
from plait.backends.cpu.jit import compiler, multipliers
from plait.backends.cpu.jit.host import host_machine, native_targets
from plait.backends.cpu.jit.multipliers import MULTIPLIERS, multiplier_for, multipliers_of
from plait.backends.cpu.jit.targets import TARGETS
from plait.backends.cpu.kernels import tilings
from plait.core.dtypes import as_dtype
from tests.backends.cpu.test_compiler import SPILL, multiplying_loops, own_machine
from tests.ops import test_attention
from tests.ops.test_conv import SAME, any_scheme, check, problem  # noqa: F401
from tests.ops.test_packed import random_bytes
from tests.reference import windows
from tests.support import (
    assert_close,
    configured,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
    small_integers,
    with_gradients,
)

BFLOAT16 = ["avx512_bf16", "avx512_amx", "neon_bf16"]
INT8 = ["sse4", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_amx", "neon_dot"]
half_as_often = settings(max_examples=settings.default.max_examples // 2)


def unit_of(name, dtype):
    return multiplier_for(TARGETS[name], as_dtype(dtype, "test"))


def products(function, *arrays):
    steps = plait.plan(function, *arrays).executable.program.steps
    return [step.call for step in steps if step.call and step.call.flops]


def test_these_targets_cover_every_multiplier():
    used = {unit_of(name, "bfloat16") for name in BFLOAT16}
    used |= {unit_of(name, dtype) for name in INT8 for dtype in ("int8", "uint8")}
    assert used == set(MULTIPLIERS)


@pytest.mark.usefixtures("any_scheme")
@pytest.mark.parametrize("name", BFLOAT16)
@half_as_often
@given(seed=seeds, layout=layouts, is_3x3=st.booleans())
def test_every_blocking_of_bfloat16_is_exact_on_integers(name, monkeypatch, seed, layout, is_3x3):
    # Only the smallest tiles have no constants but halves, and so round nothing.
    monkeypatch.setitem(tilings.MOST_GROWTH, "float32", tilings.MOST_GROWTH["bfloat16"])
    x, w, options = problem(seed, rank=2 if is_3x3 else None, channels=(3, 9, 20, 33, 70))
    if is_3x3:
        x, w = (*x[:2], x[2] + 2, x[3] + 2), (*w[:2], 3, 3)
        options |= {"stride": (1, 1), "dilation": (1, 1)}
    x, w = small_integers(seed, x, w, dtype="bfloat16")
    (dy,) = small_integers(1, windows.conv(x, w, **options).shape, dtype="bfloat16")
    with configured(target=name):
        function = with_gradients(lambda x, w: ops.conv(x, w, **options))
        results = run(function, *(laid_out(a, layout) for a in (x, w, dy)))
    for actual, exact in zip(results, windows.conv(x, w, dy, **options), strict=True):
        assert_close(actual, exact.astype("bfloat16"), 0)


@pytest.mark.usefixtures("any_scheme")
@pytest.mark.parametrize("name", INT8)
@half_as_often
@given(seed=seeds, layout=layouts, dtype=st.sampled_from(["int8", "uint8"]))
def test_every_blocking_of_bytes_is_exact(name, seed, layout, dtype):
    x, w, options = problem(seed + len(name), channels=(3, 10, 21, 64, 70))
    x, w = laid_out(random_bytes(seed, x, dtype), layout), random_bytes(seed + 1, w, "int8")
    with configured(target=name):
        sums = run(lambda x, w: ops.conv(x, w, **options), x, w)
    np.testing.assert_array_equal(sums, windows.conv(x, w, **options))


@pytest.mark.parametrize("name", INT8)
@pytest.mark.parametrize(("dtype", "extreme"), [("uint8", 255), ("int8", -128)])
def test_the_largest_bytes_saturate_nothing(name, dtype, extreme):
    x, w = np.full((1, 256, 64), extreme, dtype), np.full((32, 256, 1), -128, np.int8)
    with configured(target=name):
        (call,) = products(ops.conv, x, w)
        assert call.unit == unit_of(name, dtype)
        assert (ops.conv(x, w) == extreme * -128 * 256).all()


@pytest.mark.parametrize("name", BFLOAT16)
@half_as_often
@given(seed=seeds, left=layouts, right=layouts)
def test_matrix_products_are_exact_on_integers(name, seed, left, right):
    m, k, n = random.Random(seed).choices([17, 33, 64, 65, 131], k=3)
    a, b = small_integers(seed, (2, m, k), (2, k, n), dtype="bfloat16")
    with configured(target=name):
        found = run(ops.matmul, laid_out(a, left), laid_out(b, right))
    assert_close(found, (a.astype(float) @ b.astype(float)).astype("bfloat16"), 0)


@pytest.mark.parametrize("name", BFLOAT16)
@half_as_often
@given(seed=seeds, layout=layouts)
def test_attention_matches_the_oracle(name, seed, layout):
    lengths, widths = [5, 33, 70, 301], [3, 16, 25, 64]
    tensors, options = test_attention.drawn(seed + 1, "bfloat16", layout, lengths, widths)
    with configured(target=name):
        test_attention.check(*tensors, **options)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_winograd_on_bfloat16_keeps_the_accuracy(is_sparse):
    x, w = normal(0, (4, 128, 14, 14), (128, 128, 3, 3))
    x, w = (a.astype("bfloat16") for a in (x * (x > 3.5 * is_sparse), w))
    with configured(target="avx512_bf16"):
        (call,) = products(lambda x, w: ops.conv(x, w, padding=1), x, w)
        assert re.fullmatch("Winograd .* on vdpbf16ps", call.detail)
        check(x, w, SAME, math="default")


def test_an_odd_channel_shares_no_word_with_the_next_group():
    x, w = small_integers(0, (2, 18, 9, 9), (32, 9, 1, 1), dtype="bfloat16")
    x[:, 9] = np.inf
    with configured(target="avx512_bf16"):
        y = run(lambda x, w: ops.conv(x, w, groups=2), laid_out(x, "channels_last"), w)
    assert np.isfinite(y[:, :16].astype(float)).all()


def test_strict_math_and_float32_stay_off_the_bfloat16_instructions():
    x, w = normal(0, (4, 128, 14, 14), (128, 128, 3, 3), dtype="bfloat16")
    with configured(target="avx512_bf16"):
        (call,) = products(lambda x, w: ops.conv(x, w, math="strict"), x, w)
        assert call.unit.terms == 1
        y = plait.plan(lambda x, w: ops.conv(x.astype("f4"), w.astype("f4"), padding=1), x, w)(x, w)
    assert_close(y, windows.conv(x, w, **SAME), 1e-4)


def bfloat16_work():
    mesh = dist.Mesh()

    def experts(x, weight):
        hidden, *_ = dist.alltoall_allgather_bmm(x, weight, mesh=mesh, activation="gelu")
        return dist.bmm_reducescatter_alltoall(hidden, weight, mesh=mesh)

    maps, heads = (4, 64, 12, 12), (2, 64, 64)
    return [
        (lambda x, w: ops.conv(x, w, padding=1), [maps, (64, 64, 3, 3), maps], 3),
        (ops.matmul, [heads] * 3, 3),
        (ops.attention, [heads] * 5, 3),
        (experts, [heads] * 3, 6),
    ]


@pytest.mark.parametrize("name", BFLOAT16)
def test_all_passes_use_the_real_instruction_and_spill_nothing(name):
    unit, kernels = unit_of(name, "bfloat16"), set()
    for function, shapes, count in bfloat16_work():
        with configured(target=name):
            calls = products(with_gradients(function), *normal(0, *shapes, dtype="bfloat16"))
        assert [call.unit for call in calls] == [unit] * count
        kernels.update(call.kernel for call in calls[:3])
    for kernel in kernels:
        check_loops(kernel, name, unit)


@pytest.mark.parametrize("name", INT8)
def test_so_does_a_convolution_of_bytes(name):
    for dtype in "int8", "uint8":
        with configured(target=name):
            specs = plait.spec((2, 64, 12, 12), dtype), plait.spec((64, 64, 3, 3), "int8")
            (call,) = products(ops.conv, *specs)
        check_loops(call.kernel, name, unit_of(name, dtype))


def check_loops(kernel, name, unit):
    machine = dataclasses.replace(own_machine(name), flushes_bfloat16=True)
    text = compiler.assembly(kernel, machine)
    loops = multiplying_loops(text, rf"\b{unit.name}\b", least=2)
    assert loops
    assert [loop for loop in loops if re.search(SPILL, loop)] == []
    assert not unit.is_tiled or text.count("ldtilecfg") == text.count("tilerelease") > 0


@pytest.mark.parametrize("name", native_targets())
def test_each_instruction_of_this_host_gives_what_its_definition_does(name):
    with configured(target=name) as now:
        for unit in multipliers_of(TARGETS[name]):
            if unit.needs in TARGETS[name].features or not TARGETS[name].extension:
                machines = (dataclasses.replace(now.machine, is_native=x) for x in (True, False))
                real, defined = (self_check.sample(unit, machine, now) for machine in machines)
                assert defined.all()
                is_exact = unit.is_trusted or unit.total.kind == "i"
                assert_close(real, defined, 0 if is_exact else 1e-5)


def test_rounding_by_the_instruction_gives_the_bits_of_its_definition():
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32(
        [0, 0x7FFF, 0x8000, 0x8001]
    )
    x, a = bits.view(np.float32).ravel(), np.ones((32, 32), "bfloat16")
    with configured(target="avx512_bf16"):
        rounded, _ = run(lambda x, a: (x.astype("bfloat16"), a @ a), x, a)
    with np.errstate(all="ignore"):
        exact = np.where(np.abs(x) < np.finfo("f4").tiny, x * 0, x).astype("bfloat16")
    np.testing.assert_array_equal(rounded.astype("f4"), exact.astype("f4"))


def test_an_untried_instruction_that_differs_from_its_definition_is_refused(monkeypatch):
    best = host_machine().target
    real = multiplier_for(best, np.dtype("uint8"))
    untried = dataclasses.replace(real, is_trusted=False, latency=5)
    monkeypatch.setattr(multipliers, "MULTIPLIERS", (untried,))
    sample = self_check.sample
    x, w = random_bytes(0, (1, 67, 50), "uint8"), random_bytes(1, (35, 67, 1), "int8")
    with configured(target=best.name):
        monkeypatch.setattr(self_check, "sample", lambda *a: sample(*a) + a[1].is_native)
        with pytest.raises(plait.DeviceError, match=f"{real.name} does not .* PLAIT_TARGET="):
            ops.conv(x, w)
        monkeypatch.setattr(self_check, "sample", sample)
        np.testing.assert_array_equal(ops.conv(x, w), w[..., 0].astype(int) @ x)


@pytest.mark.parametrize("name", ["avx512_bf16", "avx512_amx"])
def test_bfloat16_has_the_same_bits_at_any_thread_count(name):
    arrays, found = (
        normal(0, (8, 32, 20, 20), (32, 32, 3, 3), (8, 32, 18, 18), dtype="bfloat16"),
        set(),
    )
    for threads in 1, 2, 7:
        with configured(target=name, threads=threads):
            results = plait.plan(with_gradients(ops.conv), *arrays)(*arrays)
        found.add(b"".join(result.tobytes() for result in results))
    assert len(found) == 1
