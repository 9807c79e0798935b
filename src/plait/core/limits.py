"""How many processors and how much memory this process may really use.

The cgroups are read here because loky and joblib look only at the topmost one, and so miss the
limits that systemd and Slurm set further down.
"""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from plait.core import launcher

# For each version of cgroups: the files with the limit and the use, and the prefix in memory.stat.
_MEMORY = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_PAGE_CACHE = "active_file", "inactive_file"


def usable_processors(root: Path = Path("/")) -> int:
    """The least of the affinity mask and every cgroup quota above this process."""
    return max(1, min([len(_affinity(0)), *_quotas(root)]))


def own_processors(root: Path = Path("/")) -> int:
    """The usable processors, but at most this rank's share of its launcher's processors."""
    pool = min([os.cpu_count() or 1, *_quotas(root)])
    with suppress(OSError):
        pool = min(pool, len(_affinity(os.getppid())))
    usable = usable_processors(root)
    ranks = launcher.ranks_on_this_host()
    return min(usable, max(pool // ranks, 1)) if ranks > 1 else usable


def memory_nodes(root: Path = Path("/")) -> list[set[int]]:
    """The processors that this thread may use, grouped by the memory that is nearest to them."""
    nodes = (
        {int(cpu.name.removeprefix("cpu")) for cpu in node.glob("cpu[0-9]*")} & _affinity(0)
        for node in root.glob("sys/devices/system/node/node[0-9]*")
    )
    return sorted(filter(None, nodes), key=min)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be filled without swapping, or passing a container's or Slurm job's limit."""
    rooms = [psutil.virtual_memory().available]
    for folder in _cgroups(root, "memory"):
        for limit, use, prefix in _MEMORY:
            with suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                entries = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                rooms.append(room + sum(int(entries.get(prefix + name, 0)) for name in _PAGE_CACHE))
    return max(min(rooms), 0)


def _affinity(process: int) -> set[int]:
    if sys.platform == "linux":
        return set(os.sched_getaffinity(process))
    return set(range(os.cpu_count() or 1))


def _quotas(root: Path) -> Iterator[int]:
    for folder in _cgroups(root, "cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            # A missing file or the word "max" means no limit, as does a quota of -1.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups and their ancestors, in both versions of the hierarchy."""
    mount = root / "sys/fs/cgroup"
    # In version 1 a folder is named after its controllers, which may be in any order.
    tops = [mount, *(top for top in mount.glob("*") if controller in top.name.split(","))]
    yield from tops
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                for top in tops[1:] if controllers else tops[:1]:
                    yield from (top / part for part in (group, *group.parents[:-1]))
