from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from plait import ops
from tests.support import assert_close, laid_out, normal


@pytest.fixture(scope="module")
def product():
    return plait.plan(lambda a, b: ops.relu(a @ b) @ b, plait.spec((90, 90)), plait.spec((90, 90)))


def test_results_come_back_in_the_structure_returned():
    x = normal(0, (2, 3))
    results = plait.plan(lambda x: {"a": (x, None, [x * 2]), "b": x}, x)(x)
    assert results["a"][1] is None
    np.testing.assert_array_equal(
        [results["a"][0], results["a"][2][0], results["b"]], [x, 2 * x, x]
    )
    assert not np.shares_memory(results["b"], x)


def test_a_plan_writes_into_out_and_in_place():
    x = normal(0, (4, 5))
    plan, expected = plait.plan(lambda x: ops.leaky_relu(x, slope=0.5), x), np.maximum(x, x / 2)
    y = np.empty_like(x)
    assert plan(x, out=y) is y
    plan(x, out=x)
    np.testing.assert_array_equal([x, y], [expected, expected])


def test_one_plan_runs_from_several_threads_at_once(product):
    pairs = [normal(seed, (90, 90), (90, 90)) for seed in range(8)]
    alone = [product(*pair) for pair in pairs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda pair: product(*pair), pairs * 20))
    np.testing.assert_array_equal(together, alone * 20)
    a, b = (x.astype(np.float64) for x in pairs[0])
    assert_close(alone[0], np.maximum(a @ b, 0) @ b)


def test_explain_names_kernels_algorithms_and_bytes(product):
    assert "matmul + relu [90x90]: direct" in product.explain()
    assert "arena: " in product.explain()


def test_arrays_that_do_not_match_are_refused_with_out_untouched(product):
    a, out = normal(0, (90, 90)), np.full((90, 90), 7, np.float32)
    room = np.empty(product.workspace_bytes + a.nbytes, np.uint8)
    inside = room[: a.nbytes].view(np.float32).reshape(90, 90)
    for inputs, options, message in [
        ((a,), {}, "got 1 inputs; the plan takes 2"),
        ((a, a[:80]), {}, r"input 1 is float32 \(80, 90\) .*the plan is for float32 \(90, 90\)"),
        ((a.astype(np.float64), a), {}, "input 0 is float64"),
        ((a, laid_out(a, "gaps")), {}, "with strides"),
        ((a, None), {}, "got NoneType"),
        ((a, out), {}, "out overlaps input 1"),
        (
            (a, a),
            {"workspace": room[:10]},
            f"has 10 bytes; the plan needs {product.workspace_bytes}",
        ),
        ((a, a), {"workspace": np.repeat(room, 2)[::2]}, "contiguous"),
        ((a, inside), {"workspace": room}, "the workspace overlaps"),
        ((a, a), {"out": out.T}, "out 0 is"),
        ((a, a), {"out": (out, out)}, "out has 2 arrays"),
        ((a, a), {"out": np.broadcast_to(out, out.shape)}, "read-only"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            product(*inputs, **{"out": out} | options)
        assert (out == 7).all()


def test_a_plan_larger_than_memory_is_refused_with_both_figures():
    x = np.broadcast_to(np.float32(1), (1 << 20, 1 << 20))
    with pytest.raises(plait.DeviceError, match=r"needs 4096.0 GiB of memory; [\d.]+ .iB is avail"):
        ops.relu(x)


def test_bad_specs_and_devices_are_refused():
    for arguments, message in [
        (((2, -1),), "at least 0"),
        (((1,) * 9,), "at most 8 axes"),
        (((2,), "complex64"), "not supported"),
        (((2,), ">f4"), "byte order"),
        (((2,), "floot"), "not a data type"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            plait.spec(*arguments)
    with pytest.raises(plait.DeviceError, match="device is 'tpu'"):
        plait.plan(ops.relu, plait.spec((2,)), device="tpu")


def test_weights_are_transformed_once_and_again_when_they_change():
    model = plait.nn.Sequential(
        plait.nn.Conv(16, 16, 3),
        plait.nn.BatchNorm(16),
        plait.nn.GlobalAvgPool(),
        plait.nn.Flatten(),
    )
    x = normal(0, (4, 16, 12, 12))
    plan = plait.plan(model, x)
    once = [line for line in plan.explain().splitlines() if "when state changes" in line]
    assert sum("stage B" in line for line in once) == 1
    assert not any("[16]" in line for line in set(plan.explain().splitlines()) - set(once))
    first = plan(x)
    plan._derived[:] = 0
    assert not np.array_equal(plan(x), first), "the derived copies were made again, or not used"
    for change in (
        lambda: model.load_state_dict(
            {key: 2 * value for key, value in model.state_dict().items()}
        ),
        lambda: plait.Network(model, optimizer=plait.optim.SGD(1)).step(x, np.arange(4)),
    ):
        change()
        np.testing.assert_array_equal(plan(x), plait.plan(model, x)(x))
        assert not np.array_equal(plan(x), first)
