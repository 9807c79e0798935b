import os
import sys
import time

import numpy as np
import pytest

import plait
from plait import ops
from plait.backends.cpu.jit.placement import homes
from plait.core.limits import memory_nodes
from tests.support import configured, laid_out, normal, python


def test_filter_gradients_and_batch_norm_sums_have_the_same_bits_at_any_thread_count():
    x, dy, scale = normal(0, (16, 32, 28, 28), (16, 32, 28, 28), 32)
    found = set()
    for threads in 1, 2, 3, 7:
        results = []
        with configured(threads=threads):
            for math in "default", "strict":
                results.append(
                    ops.conv_backward_filter(x, dy, (32, 32, 3, 3), padding=1, math=math)
                )
            for maps in x, laid_out(x, "channels_last"):
                stats = ops.batch_norm(maps, scale, scale)[1]
                results += [*stats, *ops.batch_norm_backward(maps, dy, scale, stats)]
        found.add(b"".join(result.tobytes() for result in results))
    assert len(found) == 1


def test_the_work_is_shared_among_threads():
    """Each thread stages into its own scratch memory, so untouched scratch means an idle thread."""
    a = normal(0, (512, 512))
    with configured(threads=2):
        plan = plait.plan(ops.matmul, a, a)
    program = plan.executable.program
    room = np.zeros(plan.workspace_bytes + 64, np.uint8)
    room = room[-room.ctypes.data % 64 :]
    scratch = room[program.arena_bytes : program.workspace_bytes].reshape(2, -1)
    for _ in range(400):
        if not scratch.any(1).all():
            plan(a, a, workspace=room)
    assert scratch.any(1).all()


def test_many_short_runs_with_more_threads_than_processors_and_sleeping_workers():
    x = normal(0, (300, 1000))
    with configured(threads=9):
        plan = plait.plan(
            lambda x: ops.relu(x) - ops.global_avg_pool(ops.reshape(x, (1, 1, -1))), x
        )
    expected = plan(x).tobytes()
    for n in range(1500):
        if n % 300 == 0:
            time.sleep(0.02)
        assert plan(x).tobytes() == expected


def test_an_operator_runs_in_a_process_and_then_in_its_forked_child():
    code = """
        import os, warnings, numpy as np, plait
        warnings.simplefilter("ignore")
        x = np.ones((512, 512), np.float32)
        plait.ops.matmul(x, x)
        if (child := os.fork()) == 0:
            os._exit(int(plait.ops.matmul(x, x)[0, 0] + plait.ops.add(x, x)[0, 0] != 514))
        print(os.waitpid(child, 0)[1], plait.ops.matmul(x, x)[0, 0])
    """
    assert python(code) == "0 512.0\n"


def test_denormals_are_flushed_inside_a_run_unless_math_is_strict():
    x, w = np.ones((1, 1, 1), np.float32), np.full((1, 1, 1), 1e-40, np.float32)
    assert ops.conv(x, w).item() == 0
    assert ops.conv(x, w, math="strict").item() == w.item() > 0


def test_the_callers_denormals_survive_a_run_and_a_failed_run():
    x = normal(0, (600, 600))
    ops.matmul(x, x)
    ops.relu(x[0])
    with pytest.raises(plait.InvalidArgument):
        ops.cross_entropy(x, np.full(600, -1))
    assert sys.float_info.min / len("ab") > 0


def test_memory_nodes_hold_only_the_processors_that_may_be_used(tmp_path, monkeypatch):
    for node, processors in enumerate([(2, 3, 10), (0, 1), (4, 5), ()]):
        for name in "cpulist", "cpumap", *(f"cpu{n}" for n in processors):
            (tmp_path / f"sys/devices/system/node/node{node}" / name).mkdir(parents=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 3, 10})
    assert memory_nodes(tmp_path) == [{0, 1}, {3, 10}]


def test_neighbouring_threads_share_a_node_unless_one_node_could_hold_them_all():
    large, small = set(range(6)), {6, 7}
    assert homes(8, [large, small]) == [(range(6), large)] * 6 + [(range(6, 8), small)] * 2
    assert homes(6, [large, small]) == [(range(6), set())] * 6
    assert homes(9, [large]) == homes(9, []) == [(range(9), set())] * 9


@pytest.mark.large
def test_workers_are_bound_to_their_nodes_and_the_bits_stay_the_same():
    code = """
        import os, threading, numpy as np, plait
        from plait.backends.cpu.jit import team
        from tests.support import configured
        allowed = os.sched_getaffinity(0)
        nodes = [{min(allowed)}, {max(allowed)}, {min(allowed)}]
        team.memory_nodes = lambda: nodes
        x, found = np.random.default_rng(0).random((700, 700), np.float32), set()
        for threads in 1, 4, 7, 3:
            with configured(threads=threads):
                found |= {plait.ops.matmul(x[:n], x).tobytes() for n in (700, 30) * 20}
        workers = (own for own in threading.enumerate() if own.name == "plait-worker")
        bound = [os.sched_getaffinity(worker.native_id) for worker in workers]
        print(len(found), bound == [nodes[n] for n in (0, 0, 1, 1, 2, 2)])
        print(os.sched_getaffinity(0) == allowed)
    """
    assert python(code) == "2 True\nTrue\n"
