"""How many processors this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from plait.core import launcher


def usable_processors(root: Path = Path("/")) -> int:
    """The least of the affinity mask and every cgroup quota above this process."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas(root)]))


def own_processors(root: Path = Path("/")) -> int:
    """The usable ones, but no more than this rank's share of those that its launcher has."""
    pool = min([os.cpu_count() or 1, *_quotas(root)])
    with suppress(AttributeError, OSError):
        pool = min(pool, len(os.sched_getaffinity(os.getppid())))
    ranks = launcher.ranks_on_this_host()
    return (
        min(usable_processors(root), max(pool // ranks, 1))
        if ranks > 1
        else usable_processors(root)
    )


def _quotas(root: Path) -> Iterator[int]:
    for folder in _cgroups(root):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            # A missing file or the word "max" means no limit, as does a quota of -1.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's cgroups and their ancestors, in both versions of the hierarchy."""
    mount = root / "sys/fs/cgroup"
    yield mount
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (mount / controllers / part for part in (group, *group.parents))
