import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ops
from tests.reference import pointwise
from tests.support import (
    assert_close,
    float_types,
    laid_out,
    layouts,
    normal,
    parameter_type,
    run,
    seeds,
)


@given(
    seed=seeds,
    dtype=float_types,
    layout=layouts,
    mode=st.sampled_from(["spatial", "per_activation"]),
)
def test_a_batch_in_parts_gets_the_gradients_of_the_whole(target, seed, dtype, layout, mode):
    shape, cuts = (9, 19, 3, 4), [slice(0, 4), slice(4, 5), slice(5, 9)]
    x, dy = normal(seed, shape, shape, dtype=dtype)
    scale = normal(
        seed + 1, shape[1:2] if mode == "spatial" else shape[1:], dtype=parameter_type(x)
    )

    def staged(x, dy, scale):
        parts = [ops.batch_norm_statistics(x[cut], mode=mode) for cut in cuts]
        stats, sums = ops.merge_statistics(parts, [4, 1, 4]), None
        for cut in cuts:
            sums = ops.batch_norm_backward_statistics(
                x[cut], dy[cut], stats, earlier=sums, mode=mode
            )
        dx = [
            ops.batch_norm_backward_data(x[cut], dy[cut], scale, stats, sums, samples=9, mode=mode)
            for cut in cuts
        ]
        return *stats, ops.concat(dx, axis=0), sums.dscale, sums.dbias

    expected = pointwise.batch_norm(x, scale, scale, dy, per_activation=mode != "spatial")[1:]
    for actual, exact in zip(run(staged, laid_out(x, layout), dy, scale), expected, strict=True):
        assert_close(actual, exact)


def test_the_second_stage_waits_for_every_part():
    x, dy, scale = normal(0, (6, 3), (6, 3), 3)
    stats = ops.batch_norm_statistics(x)
    sums = ops.batch_norm_backward_statistics(x[:4], dy[:4], stats)
    with pytest.raises(plait.InvalidArgument, match="the sums cover 4 samples and the batch has 6"):
        ops.batch_norm_backward_data(x[:4], dy[:4], scale, stats, sums, samples=6)
    sums = ops.batch_norm_backward_statistics(x[4:], dy[4:], stats, earlier=sums)
    dx = ops.batch_norm_backward_data(x[:4], dy[:4], scale, stats, sums, samples=6)
    assert_close(dx, pointwise.batch_norm(x, scale, scale, dy)[3][:4])


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_follow_pytorch(momentum):
    peer = torch.nn.BatchNorm1d(5, momentum=momentum)
    running = ops.Statistics(np.zeros(5, np.float32), np.ones(5, np.float32))
    for n in 1, 2, 3:
        x = normal(n, (4, 5, 3)) * n
        peer(torch.tensor(x))
        ops.running_statistics(
            running, ops.batch_norm_statistics(x), 12, momentum=momentum or 1 / n, out=running
        )
    assert_close(running.mean, peer.running_mean)
    assert_close(running.variance, peer.running_var)
