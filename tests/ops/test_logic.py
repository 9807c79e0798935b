"""Bools and integers."""

import itertools

import numpy as np
import pytest
import torch

import plait
from plait import ops
from tests.support import TOLERANCE, assert_close, check_gradients, laid_out, normal, run

COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
LOGICAL = "logical_and", "logical_or", "logical_xor"
ON_INTEGERS = "add", "subtract", "multiply", "minimum", "maximum"
BITWISE = "bitwise_and", "bitwise_or", "bitwise_xor"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def mostly_full(types, *quick):
    return [pytest.param(t, marks=[pytest.mark.full] * (t not in quick)) for t in types]


def every_pair(dtype):
    if dtype in TOLERANCE:
        values = [-np.inf, -1, -0.0, 0, 0.5, np.inf, np.nan]
    elif dtype == "bool":
        values = [False, True]
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [least, least + 1, 0, 1, 2, 7, most] + [-7, -2, -1] * (least < 0)
    return np.array(values, dtype)[:, None], np.array(values, dtype)


def check(names, a, b):
    found = run(lambda a, b: [getattr(ops, name)(a, b) for name in names], a, b)
    with np.errstate(all="ignore"):
        for name, ours in zip(names, found, strict=True):
            np.testing.assert_array_equal(ours, getattr(np, name)(a, b), name, strict=True)


@pytest.mark.parametrize("dtype", mostly_full([*TOLERANCE, "bool", *INTEGERS], "float16", "bool"))
def test_comparisons_and_logic(dtype):
    check(COMPARISONS + LOGICAL, *every_pair(dtype))


@pytest.mark.parametrize("dtype", mostly_full(INTEGERS, "int64", "uint8"))
def test_integer_arithmetic_wraps_and_rounds_down(dtype):
    a, b = every_pair(dtype)
    check((*ON_INTEGERS, *BITWISE, "floor_divide", "remainder"), a, b[b != 0])
    for ours, exact in zip(
        run(lambda x: (-x, abs(x), ~x, x**3), b), (-b, abs(b), ~b, b**3), strict=True
    ):
        np.testing.assert_array_equal(ours, exact, strict=True)


@pytest.mark.cpu_only
def test_mixed_operands_get_pytorchs_types():
    arrays = [np.array([0, 1, 3], dtype) for dtype in ("bool", "uint8", "int8", "float16")]

    def results(xs):
        pairs = [*itertools.combinations(xs, 2), *itertools.product(xs, (True, 2, 0.5))]
        return [y for a, b in pairs for y in (a + b, b * a, a / (b + 1), a < b)]

    theirs = results(list(map(torch.tensor, arrays)))
    for ours, own in zip(
        plait.plan(lambda *xs: results(xs), *arrays)(*arrays), theirs, strict=True
    ):
        np.testing.assert_array_equal(ours, own.numpy(), strict=True)


@pytest.mark.slow_in_triton
def test_numbers_in_comparisons():
    assert ops.equal(np.array([0.1], np.float16), 0.1).all()
    assert ops.greater(np.array([255], np.uint8), -1).all()
    assert ops.less(np.array([255], np.uint8), 300).all()


def test_any_byte_but_0_is_true():
    odd = np.array([0, 1, 2, 255], np.uint8).view(bool)
    assert ops.logical_not(odd).view(np.uint8).tolist() == [1, 0, 0, 0]


def test_where_chooses_and_sends_the_gradient_there():
    a, b = normal(0, (5, 19), 19, dtype="float64")
    condition, a[a < -1] = laid_out(a > -1, "gaps"), np.nan
    np.testing.assert_array_equal(run(ops.where, condition, a, b), np.where(condition, a, b))
    check_gradients(lambda a, b: ops.where(condition, a, b), np.nan_to_num(a), b)


@pytest.mark.cpu_only
def test_where_with_numbers():
    condition = torch.tensor([True, False])
    half = torch.ones(2, dtype=torch.float16)
    for a, b in (1.5, 0), (1, 0), (True, False), (half, -np.inf), (2, condition):
        theirs = torch.where(condition, a, b).numpy()
        np.testing.assert_array_equal(ops.where(condition, a, b), theirs, strict=True)
    assert_close(ops.where(condition, 2.0, 3.0, out=np.ones(2), blend=(2, 1)), [5, 7])


@pytest.mark.parametrize(
    "dtype", mostly_full(["int16", "int32", "uint32", "int64", "uint64"], "int64")
)
def test_casts_to_wide_integers_truncate_and_saturate(dtype):
    x, limits = (
        np.array([-1e30, -2.7, -0.5, 2.7, 1e30, np.inf, np.nan], np.float32),
        np.iinfo(dtype),
    )
    exact = [limits.min, max(-2, limits.min), 0, 2, limits.max, limits.max, 0]
    assert ops.cast(x, dtype).tolist() == exact
    assert ops.cast(x, bool).all()


@pytest.mark.cpu_only
def test_bad_operands_are_refused():
    x, small = np.array([4, 0]), np.ones(2, np.uint8)
    for message, call in [
        (r"floor_divide: b\[1\] is 0", lambda: ops.floor_divide(x, x)),
        ("remainder: b is 0", lambda: ops.remainder(x, 0)),
        ("it takes integers. For floats use a - floor", lambda: ops.remainder(x, 0.5)),
        ("only to a positive Python integer", lambda: ops.power(2, x)),
        ("uint8 cannot hold 300", lambda: ops.add(small, 300)),
        ("no integer type holds both", lambda: ops.add(x, x.astype(np.uint64))),
        ("use logical_xor", lambda: ops.subtract(x > 0, x > 0)),
        ("the condition is int64", lambda: ops.where(x, x, x)),
        ("bitwise_and: an operand is float64", lambda: ops.bitwise_and(x, np.ones(2))),
        ("only float types can be", lambda: ops.less(x, x, out=x.copy())),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            call()
