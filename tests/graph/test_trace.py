import numpy as np
import pytest

import plait
from plait import ops
from tests.support import normal

SPEC = plait.spec((2, 3))


@pytest.mark.parametrize(
    "misuse", [bool, float, np.asarray, list, lambda x: bool(x > 0), lambda x: bool(x == 0), np.exp]
)
def test_a_value_says_why_it_has_no_data(misuse):
    with pytest.raises(plait.InvalidArgument, match="has no data: the function is traced"):
        plait.plan(misuse, SPEC)


def test_a_value_cannot_outlive_its_trace():
    kept = []
    plait.plan(lambda x: kept.append(x), SPEC)
    assert (kept[0].shape, kept[0].dtype) == ((2, 3), np.float32)
    with pytest.raises(plait.InvalidArgument, match="comes from another traced function"):
        ops.relu(kept[0])
    with pytest.raises(plait.InvalidArgument, match="comes from another traced function"):
        plait.plan(lambda x: x + kept[0], SPEC)


def test_a_failed_trace_does_not_stay_open():
    with pytest.raises(ZeroDivisionError):
        plait.plan(lambda x: 1 / 0, SPEC)
    assert isinstance(ops.relu(normal(0, 3)), np.ndarray)


def test_arrays_are_copied_while_tracing_and_parameters_are_read_at_each_run():
    constant, parameter = np.ones(3, np.float32), plait.nn.Parameter(np.ones(3, np.float32))
    plan = plait.plan(lambda x: x + constant + parameter, SPEC)
    constant[:] = 100
    parameter.load(np.full(3, 10.0))
    assert (plan(np.zeros((2, 3), np.float32)) == 11).all()
