import functools
import itertools
import threading

import numpy as np
import pytest

import plait
from plait import dist
from plait.core.dtypes import as_dtype
from plait.ops.ranks import stages
from plait.ops.ranks.stages import Sharding
from tests.dist.launch import on_ranks
from tests.reference import experts as exact
from tests.support import assert_close, normal, run

MESHES = [(2, 2), (4, 2), (2, 4), (2, 1), (1, 2)]


def shapes(ep, tp, shard, local, rows, width, depth):
    """Of x, the weight and the bias, for each of the two operators."""
    height, hidden = (ep * rows, tp * width) if shard == "hidden" else (ep * tp * rows, width)
    first = (ep * local, rows, width), (local, hidden, depth), (local, depth)
    return first, ((local, height, depth), (local, depth, hidden), (local, width))


def check(mesh, function, oracle, sizes, dtype):
    """The results; and the gradients, against the oracle's derivative along random directions."""
    here, ranks = (mesh.expert.rank, mesh.tensor.rank), (mesh.ep, mesh.tp)
    inputs = normal(0, *((*ranks, *size) for size in sizes), dtype=dtype)
    wide = [x.astype(np.float64) for x in inputs]
    wanted = oracle(*wide)
    dys = [normal(n + 1, y.shape, dtype=dtype) for n, y in enumerate(wanted)]

    def both(x, weight, bias, *dy):
        results, pullback = plait.vjp(function, x, weight, bias)
        return *results, *pullback(dy)

    own = [x[here] for x in (*inputs, *dys)]
    found, again = run(both, *own), plait.plan(both, *own)(*own)
    assert [x.tobytes() for x in found] == [x.tobytes() for x in again]
    for ours, theirs in zip(found, wanted, strict=False):
        assert_close(ours, theirs[here])
    for n, gradient in enumerate(found[len(wanted) :]):
        whole = dist.all_gather(
            dist.all_gather(gradient[None, None], group=mesh.tensor, axis=1), group=mesh.expert
        )
        for seed in range(3):
            direction = normal(seed + 9, wide[n].shape, dtype="float64")
            moved = oracle(*wide[:n], wide[n] + 1e-30j * direction, *wide[n + 1 :])
            slope = sum(
                np.sum(y.imag * 1e30 * dy.astype("f8")) for y, dy in zip(moved, dys, strict=True)
            )
            terms = whole.astype("f8") * direction
            precision = 1e-5 if dtype == np.float32 else 4e-3 if dtype == np.float16 else 3e-2
            assert abs(terms.sum() - slope) <= precision * np.abs(
                whole.astype("f8")
            ).max() * np.linalg.norm(direction)


def both_operators(ep, tp, cases):
    mesh = dist.Mesh(ep=ep, tp=tp)
    assert mesh.world.rank == mesh.expert.rank * tp + mesh.tensor.rank
    for shard, sizes, dtype, activation, most_stages in cases:
        # Small tensors are cut as large ones would be.
        stages._STAGES, stages._LEAST_ELEMENTS, stages._LEAST_ROWS = most_stages, 1, 1
        first, second = shapes(ep, tp, shard, *sizes)
        options, count = {"mesh": mesh, "shard": shard}, 2 + bool(activation)
        forward = functools.partial(
            dist.alltoall_allgather_bmm, activation=activation, return_gathered=True,
            return_preactivation=bool(activation), **options,
        )  # fmt: skip
        oracle = functools.partial(exact.alltoall_allgather_bmm, shard=shard, activation=activation)
        check(
            mesh, lambda *x, f=forward, n=count: f(*x)[:n], lambda *x, f=oracle, n=count: f(*x)[:n],
            first, as_dtype(dtype, ""),
        )  # fmt: skip
        check(
            mesh, lambda *x, o=options: (dist.bmm_reducescatter_alltoall(*x, **o),),
            lambda *x, s=shard: (exact.bmm_reducescatter_alltoall(*x, s),), second,
            as_dtype(dtype, ""),
        )  # fmt: skip


@pytest.mark.parametrize(("ep", "tp"), MESHES)
def test_both_operators_and_their_gradients(ep, tp):
    many = 1 if ep * tp > 4 else 3
    cases = [
        ("hidden", (3, 5, 3, 7), "float32", "gelu", many),
        ("tokens", (1, 3, 1, 5), "float32", None, many),
    ]
    on_ranks(ep * tp, both_operators, ep, tp, cases)


@pytest.mark.full
@pytest.mark.parametrize(("ep", "tp"), [(2, 2), (3, 1), (1, 3), (4, 1), (1, 1)])
def test_other_types_activations_and_stages(ep, tp):
    cases = [
        ("hidden", (1, 7, 1, 1), "float32", "relu", 8),
        ("tokens", (2, 5, 19, 9), "float16", "silu", 8),
        ("hidden", (2, 1, 9, 17), "bfloat16", "fast_gelu", 2),
    ]
    on_ranks(ep * tp, both_operators, ep, tp, cases)


def eager_calls_and_refusals():
    mesh = dist.Mesh(ep=2)
    x, weight, bias = normal(0, (2, 1, 4, 3, 5), (2, 1, 2, 7, 5), (2, 1, 2, 7), dtype="bfloat16")
    weight, here = weight.swapaxes(-1, -2), (mesh.expert.rank, 0)
    given = x[here], weight[here], bias[here][:, None].astype("f4")
    y1, y2, y3 = dist.alltoall_allgather_bmm(*given, mesh=mesh, activation="silu")
    wide = (array.astype("f8") for array in (x, weight, bias))
    assert_close(y1, exact.alltoall_allgather_bmm(*wide, "hidden", "silu")[0][here])
    assert (y2, y3) == (None, None)
    for arguments, options, message in [
        ((given[0][:3], given[1]), {}, r"they must be \(E, C, H / tp\) and"),
        ((given[0], given[1], given[2][:1]), {}, r"bias has shape \(1, 1, 7\)"),
        (given, {"return_preactivation": True}, "there is no preactivation"),
        (given, {"shard": "rows"}, "shard is 'rows'"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            dist.alltoall_allgather_bmm(*arguments, mesh=mesh, **options)
    inside, leave = threading.Event(), threading.Event()
    pause = plait.custom_op(lambda x: x, lambda x: inside.set() or (leave.wait(60) and x))
    plan = plait.plan(lambda x: pause(dist.all_reduce(x, group=mesh.expert)), given[2])
    (thread := threading.Thread(target=plan, args=given[2:])).start()
    inside.wait(60)
    with pytest.raises(plait.InvalidArgument, match="another thread is running a collective"):
        dist.alltoall_allgather_bmm(*given, mesh=mesh)
    leave.set()
    thread.join()


def test_eager_calls_and_refusals():
    on_ranks(2, eager_calls_and_refusals)


def the_order_of_the_work():
    mesh, specs = (
        dist.Mesh(ep=2),
        [plait.spec(s, "float32") for s in ((8, 128, 256), (4, 256, 64), (4, 64))],
    )
    plan = plait.plan(
        lambda *x: dist.alltoall_allgather_bmm(*x, mesh=mesh, activation="relu")[0], *specs
    )
    tasks = {id(step.task): step.task for step in plan.executable.program.steps}.values()
    # Nothing else: no copy, and no pass for the bias or the activation.
    assert [task.op.name for task in tasks] == ["start", "matmul"] * 4 + ["wait", "matmul"] * 4


def test_local_rows_come_first_and_each_chunk_is_multiplied_as_it_arrives():
    on_ranks(2, the_order_of_the_work)


def the_work_of_a_sum_over_ranks():
    mesh, specs = dist.Mesh(tp=2), [plait.spec(s, "float32") for s in ((2, 64, 32), (2, 32, 512))]
    plan = plait.plan(lambda *x: dist.bmm_reducescatter_alltoall(*x, mesh=mesh), *specs)
    tasks = {id(step.task): step.task for step in plan.executable.program.steps}.values()
    assert [task.op.name for task in tasks] == ["matmul", "start"] * 2 + ["wait", "matmul"] * 2


def test_shards_are_sent_without_a_copy_and_summed_as_an_epilogue():
    on_ranks(2, the_work_of_a_sum_over_ranks)


@pytest.mark.parametrize("by_tokens", [False, True])
@pytest.mark.parametrize(
    ("ep", "tp", "local", "rows", "width"),
    [
        (32, 32, 16, 1, 1),
        (32, 32, 1, 3, 2047),
        (1, 32, 32, 5, 7),
        (32, 1, 2, 3, 65535),
        (3, 5, 2, 301, 999),
        (2, 1, 1, 999, 999),
    ],
)
def test_the_stages_put_every_element_where_the_formula_says(ep, tp, local, rows, width, by_tokens):
    sharding, t = Sharding(ep, tp, by_tokens, local, rows, width), tp - 1
    met = np.zeros((ep, local, rows), int)
    for stage in sharding.stages():
        met[np.ix_(stage.shifts, stage.experts, stage.rows)] += 1
        for shift, p, u in itertools.product(stage.shifts, {0, ep // 2, ep - 1}, {0, t}):
            q = (p - shift) % ep
            experts, own, columns = sharding.scattered_box(stage, p)
            gathered = sharding.gathered_box(stage, q, u)
            assert [e - p * local for e in experts] == list(gathered[0])
            start = q * tp * rows + u * rows if by_tokens else q * rows
            assert [start + c for c in own] == list(gathered[1])
            assert gathered[2] == (columns if by_tokens else range(u * width, (u + 1) * width))
    assert (met == 1).all()
    assert len(sharding.stages()) <= 20
