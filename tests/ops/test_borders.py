import numpy as np
import pytest
import torch

import plait
from plait import ops
from tests.support import assert_close, laid_out, normal, run, with_gradients


def check(ours, theirs, x):
    leaf = torch.tensor(np.ascontiguousarray(x), requires_grad=True)
    exact = theirs(leaf)
    dy = normal(1, exact.shape, dtype=x.dtype)
    y, dx = run(with_gradients(ours), x, dy)
    assert_close(y, exact.detach(), 0)
    assert_close(dx, torch.autograd.grad(exact, leaf, torch.tensor(dy))[0])


@pytest.mark.slow_in_triton
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_is_pytorchs(mode):
    x = laid_out(normal(0, (2, 3, 4, 5), dtype="float64"), "channels_last")
    theirs = lambda x: torch.nn.functional.pad(x, (0, 2, 3, 1), mode)  # noqa: E731
    check(lambda x: ops.pad(x, ((3, 1), (0, 2)), mode=mode), theirs, x)


@pytest.mark.parametrize(("shift", "axis"), [((-2, 8), (1, -1)), (7, None)])
def test_roll_is_pytorchs(shift, axis):
    theirs = lambda x: x.roll(shift, axis or ())  # noqa: E731
    check(lambda x: ops.roll(x, shift, axis=axis), theirs, normal(0, (2, 4, 5), dtype="float64"))


@pytest.mark.cpu_only
def test_other_types_empty_tensors_and_bad_arguments():
    x = np.array([[[True, False, False]]])
    assert ops.pad(x, 1, mode="replicate").tolist() == [[[True, True, False, False, False]]]
    assert ops.pad(x, 1, value=1).tolist() == [[[True, True, False, False, True]]]
    assert ops.roll(x[..., :0], 3, axis=2).shape == (1, 1, 0)
    for message, call in [
        ("in mode 'reflect' it can get at most 2", lambda: ops.pad(x, 3, mode="reflect")),
        ("at most 0", lambda: ops.pad(x[..., :0], 1, mode="replicate")),
        ("value goes with mode 'constant'", lambda: ops.pad(x, 1, mode="reflect", value=1)),
        ("one per axis", lambda: ops.roll(x, (1, 2), axis=0)),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            call()


@pytest.mark.cpu_only
def test_a_denormal_value_is_kept():
    assert ops.pad(np.ones((1, 1, 2), np.float32), 1, value=1e-40)[0, 0, 0] == np.float32(1e-40)
