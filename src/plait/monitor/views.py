"""What the page gets of a run: a summary for the table and the top, and its curves."""

import re
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from plait.data.lazy import spread
from plait.monitor.folders import RunFolders
from plait.monitor.reading import EPOCH_MEAN, WatchedRun
from plait.monitor.series import Series

# A live run writes every five seconds.
_SILENCE = 30.0
_RECENT_STEPS, _KNOTS = 50, 500
_HELD_OUT = re.compile(r"(?i)(?<![a-z])(val(id(ation)?)?|test|eval|dev|h[eo]ld.?out)(?![a-z])")


def index_of(folders: RunFolders) -> dict[str, Any]:
    """The newest run comes first."""
    runs = sorted(map(summary_of, folders.runs.values()), key=lambda x: (-x["began"], x["name"]))
    return {"folders": str(folders), "runs": runs}


def summary_of(run: WatchedRun) -> dict[str, Any]:
    facts = run.about.get("facts")
    return {
        "name": run.name,
        "began": run.sittings[0][0] if run.sittings else run.log.written,
        "version": run.version,
        "revision": run.revision,
        "options": run.about.get("options") or ({"model": facts[0]} if facts else {}),
        "progress": progress_of(run),
        "figures": list(_figures(run)),
    }


def _last(series: Series | None) -> tuple[float, float]:
    return (float(series.x[-1]), float(series.y[-1])) if series else (0, 0)


def _step_of(run: WatchedRun, epoch: float) -> float | None:
    """The last of that epoch."""
    return next(iter(run.epochs.x[run.epochs.y == epoch].tolist()), None)


def progress_of(run: WatchedRun) -> dict[str, Any]:
    about, steps, times = run.about, run.clock.x, run.clock.y
    state = about.get("state", "stopped" if run.scalars else "empty")
    if state == "running" and time.time() - run.log.written > _SILENCE:
        state = "stopped"
    counted = [run.scalars["loss"]] if "loss" in run.scalars else run.scalars.values()
    step, (end, epoch) = max((_last(own)[0] for own in counted), default=0), _last(run.epochs)
    now = about.get("ended", run.log.written if state == "running" else _last(run.clock)[1])
    began, spent = run.sittings[-1] if run.sittings else (now, 0)
    speeds = run.scalars.get("samples/s", Series()).y[-_RECENT_STEPS:]
    found = {
        "state": state,
        "step": step,
        "epoch": epoch + (step > end) if about.get("epochs") or epoch else None,
        "is_by_epoch": run.is_by_epoch,
        "best_step": _step_of(run, _last(run.best)[1]),
        "stopped_early": state == "finished" and 0 < epoch < about.get("epochs", 0),
        "seconds": spent + max(now - began, 0),
        "speed": str(np.sort(speeds)[len(speeds) // 2]) if len(speeds) else None,
        "damaged": run.log.damaged,
        **{key: about.get(key) for key in ("steps", "epochs", "facts")},
        "message": run.log.problem or run.problem or about.get("message", ""),
    }
    # The pace, pauses included, is that of the latter half of the steps since the last start.
    first = (times.searchsorted(began) + len(times)) // 2
    if state == "running" and about.get("steps") and first < len(times) - 1:
        pace = (times[-1] - times[first]) / max(steps[-1] - steps[first], 1)
        found["seconds_left"] = float(max(about["steps"] - step, 0) * pace)
    return found


def _tested(run: WatchedRun, series: Series) -> int | None:
    """If the series is the test score that `plait train` logs at its end: the epoch that got it."""
    events = (own[-1] for key, own in run.histories.items() if key[2] == "test")
    at_its_step = (x for x in events if len(series) == 1 and series.x[0] == x["step"])
    return next((x.get("epoch") for x in at_its_step), None)


def _figures(run: WatchedRun) -> Iterator[dict[str, Any]]:
    """Each says its split, and when it is from. Those that are the run's result go in the table."""
    best = _last(run.best)[1]

    def figure(name: str, split: str, value: float, when: str, is_result: bool) -> dict[str, Any]:
        return {
            "name": name,
            "split": split,
            "value": str(value),
            "when": when,
            "is_result": is_result,
        }

    def told(epoch: float | None, step: float = 0) -> str:
        return (
            f"epoch {epoch:,.0f}" + ", the best" * (epoch == best) if epoch else f"step {step:,.0f}"
        )

    held_out = [
        (title, split, series)
        for split in ("validation", "test")
        for name, series in run.scalars.items()
        if (title := name.removesuffix(f": {split}")) != name
        # For masks, the share of right pixels would flatter a model that finds nothing.
        and not (title == "accuracy" and f"mean IoU: {split}" in run.scalars)
    ]
    best_step = _step_of(run, best)
    for title, split, series in held_out:
        if epoch := split == "test" and _tested(run, series):
            yield figure(title, split, _last(series)[1], told(epoch), True)
        elif best_step is not None and (value := series.at(best_step)) is not None:
            yield figure(title, split, value, told(best), True)
    if EPOCH_MEAN in run.scalars:
        step, value = _last(run.scalars[EPOCH_MEAN])
        yield figure("loss", "training", value, told(run.epochs.at(step), step), not held_out)
    elif loss := run.scalars.get("loss"):
        is_first = "epochs" in run.about and not run.about.get("step")
        count = len(loss) if is_first else min(max(len(loss) // 10, 1), _RECENT_STEPS)
        when = f"mean of steps {loss.x[-count]:,.0f} to {loss.x[-1]:,.0f}"
        with np.errstate(all="ignore"):
            mean = float(loss.y[-count:].mean())
        yield figure(
            "loss", "training", mean, when if count > 1 else told(0, loss.x[-1]), not held_out
        )
    for title, split, series in held_out:
        step, value = _last(series)
        if step != best_step and not (split == "test" and _tested(run, series)):
            is_result = not best or (best_step is not None and series.at(best_step) is None)
            yield figure(title, split, value, told(run.epochs.at(step), step), is_result)


def _is_per_step(name: str, series: Series) -> bool:
    """Only the noise of batches may be smoothed away."""
    is_dense = 2 * len(series) > series.x[-1] - series.x[0]
    return (
        bool(is_dense) and name not in ("learning rate", EPOCH_MEAN) and not _HELD_OUT.search(name)
    )


def _axes(run: WatchedRun) -> dict[str, Any]:
    """For each axis that the run has: some steps, and where those lie on it."""

    def knots(steps: Any, places: Any) -> list[list[float]]:
        some = spread(len(steps), _KNOTS)
        start = [0.0] * bool(steps[0] > 0 or len(steps) == 1)
        return [start + np.asarray(own)[some].tolist() for own in (steps, places)]

    found, about = {"epoch" if run.is_by_epoch else "step": knots([1], [1])}, run.about
    if run.epochs and not run.is_by_epoch:
        found["epoch"] = knots(run.epochs.x, run.epochs.y)
    elif about.get("steps") and about.get("epochs"):
        found["epoch"] = knots([about["steps"]], [about["epochs"]])
    if run.clock:
        some = spread(len(run.clock), _KNOTS)
        times = run.clock.y[some]
        began, spent = np.array(run.sittings or [(times[0], 0)]).T
        sitting = (began.searchsorted(times, "right") - 1).clip(0)
        found["time"] = knots(run.clock.x[some], times - began[sitting] + spent[sitting])
    return found


def curves_of(
    run: WatchedRun, points: int, low: float = -np.inf, high: float = np.inf
) -> dict[str, Any]:
    """The scalars from step `low` to `high`, and all of the machine's figures."""
    scalars = [
        [name, own.outline(points, low, high) | {"is_per_step": _is_per_step(name, own)}]
        for name, own in run.scalars.items()
        if not (name.endswith(": test") and _tested(run, own))
    ]
    machine = [[name, own.outline(points // 2)] for name, own in run.machine.items()]
    return {"scalars": scalars, "machine": machine, "axes": _axes(run)}


def details_of(run: WatchedRun) -> list[list[dict[str, Any]]]:
    return list(run.histories.values())
