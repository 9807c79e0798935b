import os

import pytest

from plait.core import launcher, limits


def with_cgroups(root, files, controllers="cpu,cpuacct"):
    listing = f"4:memory:/docker/a\n3:{controllers}:/docker/a\n0::/jobs/one"
    for name, text in (files | {"../../../proc/self/cgroup": listing}).items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "50000 100000"}, 1),
        ({"jobs/cpu.max": "250000 100000", "jobs/one/cpu.max": "max 100000"}, 3),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 8),
        ({}, 8),
    ],
)
def test_threads_default_to_the_least_of_affinity_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert limits.usable_processors(with_cgroups(tmp_path, files)) == expected


@pytest.mark.parametrize("listed", ["cpu,cpuacct", "cpuacct,cpu"])
@pytest.mark.parametrize("folder", ["cpu,cpuacct", "cpuacct,cpu/docker", "cpu/docker/a"])
def test_a_quota_of_version_1_is_found_under_any_of_its_names(
    tmp_path, monkeypatch, folder, listed
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = {f"{folder}/cpu.cfs_quota_us": "300000", f"{folder}/cpu.cfs_period_us": "100000"}
    assert limits.usable_processors(with_cgroups(tmp_path, files, listed)) == 3


@pytest.mark.parametrize(("own", "threads"), [(16, 4), (2, 2)], ids=["free", "bound"])
def test_the_ranks_of_a_host_share_its_processors(monkeypatch, tmp_path, own, threads):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16 if pid else own))
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    assert limits.own_processors(tmp_path) == threads


@pytest.mark.parametrize(
    "files",
    [
        {
            "jobs/one/memory.max": "max",
            "jobs/memory.max": "9000",
            "jobs/memory.current": "8000",
            "jobs/memory.stat": "anon 7700\nactive_file 100\ninactive_file 200",
        },
        {
            "memory/docker/a/memory.limit_in_bytes": "9000",
            "memory/docker/a/memory.usage_in_bytes": "8000",
            "memory/docker/a/memory.stat": "inactive_file 5\ntotal_inactive_file 300",
        },
    ],
)
def test_available_memory_keeps_to_a_cgroup_and_counts_its_page_cache(tmp_path, files):
    assert limits.available_memory(tmp_path) > 1 << 20
    assert limits.available_memory(with_cgroups(tmp_path, files)) == 1300


@pytest.mark.parametrize(("counts", "most"), [("3,4(x12),2", 4), ("2(x8)", 2), ("", 1)])
def test_the_fullest_host_of_a_slurm_step_decides(monkeypatch, counts, most):
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", counts)
    assert launcher.ranks_on_this_host() == most
