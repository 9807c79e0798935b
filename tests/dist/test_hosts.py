"""One job on four hosts, which are network namespaces that talk over TCP."""

import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

from benchmarks.hosts import can_make_hosts, hosts, processes_in
from tests.data.files import class_folders
from tests.dist.launch import words
from tests.support import full
from tests.train.test_resume import outcome

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="it needs root and iproute2")
EPOCHS = 12
LIMIT = 200


def ranks_on(*spaces):
    running = {process for space in spaces for process in processes_in(space)}
    listed = psutil.process_iter(["name"])
    return [own.pid for own in listed if own.pid in running and "python" in own.info["name"]]


def kill(cluster):
    (rank,) = ranks_on(cluster.spaces[2])
    os.kill(rank, signal.SIGKILL)
    return "rank 2 (on host2) has died"


def cut(cluster):
    cluster.set_link(1, is_up=False)
    return "s for rank 1 (on host1), and gets no answer"


def cut_the_first(cluster):
    cluster.set_link(0, is_up=False)
    return "s for rank 0 (on host0), and gets no answer"


def broken(cluster, arguments, fault):
    """Brings the fault about after an epoch, and waits until no host has a rank left."""
    environment = os.environ | {"PLAIT_TIMEOUT": "15"}
    command = cluster.command(*arguments)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as job:
        (deadline := threading.Timer(LIMIT, job.kill)).start()
        try:
            next(line for line in job.stderr if line.startswith("epoch "))
            message = fault(cluster)
            assert message in job.stderr.read()
            assert job.wait() not in (0, -signal.SIGKILL)
            while ranks_on(*cluster.spaces):
                assert deadline.is_alive()
                time.sleep(0.1)
        finally:
            deadline.cancel()
    for n in range(len(cluster.names)):
        cluster.set_link(n, is_up=True)


@pytest.mark.parametrize("faults", [[kill, cut], full([]), full([cut_the_first, kill, kill])])
def test_four_hosts_end_with_the_bits_of_one_whatever_fails_on_the_way(tmp_path, faults):
    data = class_folders(tmp_path / "set", 120)
    train = ["-m", "plait", "train", data, "--epochs", EPOCHS, "--augment", "crop,flip", "--resume"]
    subprocess.run(words(4, *train, "--out", tmp_path / "one"), check=True, timeout=LIMIT)
    train += ["--out", tmp_path / "four"]
    with hosts(4) as cluster:
        for fault in faults:
            broken(cluster, train, fault)
        done = subprocess.run(
            cluster.command(*train), capture_output=True, text=True, timeout=LIMIT
        )
    assert done.returncode == 0, done.stderr
    assert "WARN" not in done.stdout + done.stderr
    assert outcome(tmp_path / "four") == outcome(tmp_path / "one")
