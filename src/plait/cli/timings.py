"""The tables of `plait profile`."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from plait.backends.cpu import peaks, settings
from plait.core.arrays import format_bytes
from plait.core.notices import printable
from plait.core.tables import table
from plait.runtime.profile import Timing

_ROWS = 10  # Of each table, so that both fit one screen.
_HEADS = ["kernels", "ms", "share", "GFLOP/s", "GB/s"]


class _Peaks:
    """What this machine does at best, with the instructions that the kernels use."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        now, units = settings.current(), dict.fromkeys(t.unit for t in timings if t.flops)
        self._where = f"{now.machine.target.name}, threads: {now.threads}"
        rates = {unit: peaks.peak_flops(now, unit) for unit in units if unit}
        self._flops = {unit: rate for unit, rate in rates.items() if rate}
        self._bandwidth = peaks.peak_bandwidth(now)

    def shares(self, timings: Sequence[Timing]) -> list[str]:
        """Of the arithmetic's peak, and of the memory's."""
        seconds, products = _seconds(timings), [t for t in timings if t.flops]
        least = [t.flops_done / self._flops[t.unit] for t in products if t.unit in self._flops]
        arithmetic = f"{sum(least) / seconds:.0%}" if 0 < len(least) == len(products) else ""
        return [arithmetic, f"{sum(t.nbytes for t in timings) / self._bandwidth / seconds:.0%}"]

    def __str__(self) -> str:
        rates = [f"{x / 1e9:.0f} GFLOP/s in {unit.right}" for unit, x in self._flops.items()]
        return f"peaks ({self._where}): {', '.join([*rates, f'{self._bandwidth / 1e9:.1f} GB/s'])}"


def summary(timings: Sequence[Timing], workspace_bytes: int, *, on_the_cpu: bool) -> str:
    total, best = _seconds(timings), _Peaks(timings) if on_the_cpu else None

    def by(title: str, name_of: Callable[[Timing], str]) -> str:
        rows = [[title, *_HEADS, *(["of peak", "of bandwidth"] if best else [])]]
        for name, own in _slowest(timings, name_of):
            shares = best.shares(own) if best else []
            rows.append([name, str(len(own)), *_figures(own, total), *shares])
        return table(rows, left=1)

    head = (
        f"total {1e3 * total:.1f} ms in {len(timings)} kernels, "
        f"{sum(t.flops for t in timings) / total / 1e9:.0f} GFLOP/s, "
        f"workspace {format_bytes(workspace_bytes)}"
    )
    parts = [head + (f"\n{best}" if best else ""), by("kind", lambda t: t.kind)]
    parts.append(by("layer", lambda t: t.layer or "(outside the layers)"))
    parts.append(
        "GFLOP/s counts the direct algorithm's operations, and 'of peak' those really done.\n"
        "Data in cache counts as moved, so 'of bandwidth' can pass 100%."
        if best
        else "Data in cache counts as moved."
    )
    return "\n\n".join(parts)


def listing(timings: Sequence[Timing]) -> str:
    """Every kernel, in running order."""
    total = _seconds(timings)
    rows = [[*_HEADS[1:], "items"], *([*_figures([t], total), str(t.items)] for t in timings)]
    names = ["kernel", *(f"{printable(t.layer)}: {t.name}" if t.layer else t.name for t in timings)]
    return "\n".join(map("{}  {}".format, table(rows, left=0).splitlines(), names))


def _slowest(
    timings: Sequence[Timing], name_of: Callable[[Timing], str]
) -> list[tuple[str, list[Timing]]]:
    """The slowest groups, and all the others as one."""
    groups = defaultdict(list)
    for timing in timings:
        groups[name_of(timing)].append(timing)
    ranked = sorted(groups.items(), key=lambda group: -_seconds(group[1]))
    if len(ranked) <= _ROWS:
        return ranked
    rest = ranked[_ROWS - 1 :]
    return [*ranked[: _ROWS - 1], (f"({len(rest)} more)", [t for _, own in rest for t in own])]


def _figures(timings: Sequence[Timing], total: float) -> list[str]:
    seconds, flops = _seconds(timings), sum(t.flops for t in timings)
    rate = f"{flops / seconds / 1e9:.0f}" if flops else ""
    moved = sum(t.nbytes for t in timings) / seconds / 1e9
    return [f"{1e3 * seconds:.3f}", f"{seconds / total:.1%}", rate, f"{moved:.1f}"]


def _seconds(timings: Sequence[Timing]) -> float:
    return sum(t.seconds for t in timings)
