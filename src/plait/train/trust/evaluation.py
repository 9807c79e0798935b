"""Scoring a run on a data set, with all that says how far the score can be believed."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from plait.core import options as checks
from plait.core import showing
from plait.core.arrays import Array
from plait.core.errors import DataError
from plait.core.notices import muted, notify, printable
from plait.data import Split, identity
from plait.data.feeding.supply import Portion
from plait.data.options import MULTILABEL
from plait.data.readers.reading import WHOLE
from plait.data.readers.words import TEST, TRAIN, VALIDATION
from plait.train.loop.scoring import evaluated
from plait.train.step.metrics import Metrics
from plait.train.storage.checkpoint import Checkpoint
from plait.train.tasks.base import Scores, as_keys
from plait.train.tasks.ranking import Ranking
from plait.train.tasks.rows import RowTask
from plait.train.tasks.tally import mean
from plait.train.trust import curves
from plait.train.trust import recall as recalls
from plait.train.trust.intervals import LEVEL, Units, intervals
from plait.train.trust.recall import Chances
from plait.train.trust.subject import TO_SCORE, Subject, Subset, opened, own_data
from plait.train.use.predictor import by_class

ROC_AUC, PRECISION = "ROC AUC", "average precision"
# Beyond this many images times classes, their probabilities are not kept for curves.
_MOST_CHANCES, _MOST_CURVES = 50_000_000, 1000


@dataclass(frozen=True, repr=False)
class Report:
    """What `plait evaluate` tells. `scores` and `intervals` are by title.

    `thresholds` has, by class, those that give the wanted recall. `predict` takes them.
    """

    split: str
    samples: int
    loss: float
    scores: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]]
    thresholds: Mapping[str, float] | None
    _text: str
    _record: dict[str, Any]
    _rankings: Mapping[str, Ranking] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return showing.html(self._text, self.png())

    def as_dict(self) -> dict[str, Any]:
        """What `plait evaluate --json` prints."""
        is_few = 0 < len(self._rankings) <= _MOST_CURVES
        points = {name: own.points() for name, own in self._rankings.items()} if is_few else None
        return self._record | {"curves": points}

    def png(self) -> bytes | None:
        """The ROC and precision-recall curves, if the task has any."""
        return curves.drawn(self._rankings) if self._rankings else None


def evaluate(
    run: Any,
    data: Any,
    *,
    recall: float | Mapping[str, float] | None = None,
    thresholds: float | Mapping[str, float] | None = None,
    include_trained: bool = False,
    device: str = "cpu",
    **options: Any,
) -> Report:
    """Scores a run, or a checkpoint, on the test split of `data`: a path, or a data set.

    `recall` is for all classes, or for some by name. The thresholds that reach it are found on the
    validation split, and tried on the test split. With `thresholds`, labels are chosen as `predict`
    chooses them with those. The other options are those of `plait.data.load`.
    """
    who = "evaluate"
    saved, folder = opened(who, run)
    model = saved.predictor(device).with_thresholds(who, thresholds)
    wanted = None if recall is None else by_class(who, "a recall", recall, model.task)
    subject = Subject(who, saved, model, data, options)
    subsets = subject.subsets(
        TO_SCORE, with_trained=checks.flag(who, "include_trained", include_trained)
    )
    subset = next(subsets)
    if subset.split is None:
        raise DataError(
            f"{subject}: the model was trained on all {subset.left_out:,} of these images, or on "
            "their copies or groups, so they would flatter it; to score them, pass "
            "--include-trained"
        )
    if subset.left_out:
        notify(
            f"{subject}: left out {subset.left_out:,} images that would flatter the model: it was "
            "trained on them, or on their copies or groups. --include-trained scores them too"
        )
    metrics, scores, chances = _scored(subset)
    units, found = Units.in_split(subset.split), None
    if wanted is not None:
        if chances is None:
            raise DataError(
                f"{who}: for a recall, images times classes must be under {_MOST_CHANCES:,}"
            )
        other = _validation(saved, folder, subject, subset)
        chosen = _scored(other)[2] if other else chances
        assert chosen is not None
        found = recalls.thresholds_for(
            wanted, saved.classes, chosen, (chances, units) if other else None
        )
    is_tuned = saved.thresholds is not None and thresholds is None and subset.name != TEST
    return _report(subset, metrics, scores, chances, units, found, is_tuned)


def _scored(subset: Subset) -> tuple[Metrics, Scores, Chances | None]:
    task, parts = subset.model.task, list[tuple[Array, ...]]()
    assert subset.split is not None
    count = len(subset.split)

    def watch(portion: Portion, outputs: Array) -> None:
        if not isinstance(task, RowTask) or outputs[0].size * count > _MOST_CHANCES:
            return
        if (chances := task.chances(outputs)) is not None:
            truths, counts = task.truths(portion.target, chances.shape[1])
            parts.append((truths, chances, counts))

    metrics, scores = evaluated(subset.model, subset.split, subset.how, watch=watch)
    return (
        metrics,
        scores,
        Chances(*map(np.concatenate, zip(*parts, strict=True))) if parts else None,
    )


def _validation(
    saved: Checkpoint, folder: Path | None, subject: Subject, scored: Subset
) -> Subset | None:
    """Images that are neither trained on nor scored: of the same data, or else of the run's own."""
    sources, path = [subject] * (scored.name == TEST), own_data(folder)
    with muted():
        for source in [
            *sources,
            *([Subject("evaluate", saved, scored.model, path, {})] if path else []),
        ]:
            with suppress(DataError):
                subset = next(source.subsets((VALIDATION, TRAIN, WHOLE), with_trained=False))
                if (
                    subset.split
                    and scored.split
                    and (is_other := _are_others(subset.split, scored.split)).any()
                ):
                    return subset._replace(split=subset.split.take(is_other))
    return None


def _are_others(split: Split, scored: Split) -> Array:
    is_other = ~identity.recorded(np.unique(scored.hashes), split.hashes)
    if split.groups is not None and scored.groups is not None:
        taken = set(scored.groups) - {""}
        is_other &= [group not in taken for group in split.groups]
    return is_other


def _report(
    subset: Subset,
    metrics: Metrics,
    scores: Scores,
    chances: Chances | None,
    units: Units,
    recalled: dict[str, dict[str, Any]] | None,
    is_tuned: bool,
) -> Report:
    task, figures = subset.model.task, dict(scores.figures)
    present = (
        [] if chances is None else np.flatnonzero(chances.truths[chances.counts].any(0)).tolist()
    )
    every = {n: chances.ranking(n) for n in present if chances}
    ways = {ROC_AUC: Ranking.roc_auc} | (
        {} if task.reads_as == MULTILABEL else {PRECISION: Ranking.average_precision}
    )
    more = {
        title: np.array(
            [way(every[n]) if n in every else np.nan for n in range(chances.truths.shape[1])]
        )
        for title, way in ways.items()
        if chances
    }
    means = {title: mean(own) for title, own in more.items() if not np.isnan(more[ROC_AUC]).all()}
    width = len(task.classes) if task.reads_as == MULTILABEL or task.gives_maps else 1
    spans = intervals(scores.weighted, units, scores.trials, scores.amounts, width)

    others = f" ({subset.left_out:,} left out)" if subset.left_out else ""
    is_rest = subset.name == WHOLE or (subset.name == TRAIN and subset.left_out)
    where = f" loss {metrics.loss:.4f}  on {metrics.samples:,} images{others}"
    lines = [line.strip() for line in scores.verdict("" if is_rest else subset.name, where)]
    lines += [_interval_line(scores, spans, units)]
    if means:
        lines.append(
            "mean over the classes: " + ", ".join(f"{t} {x:.2%}" for t, x in means.items())
        )
    if is_tuned:
        lines.append(
            "the thresholds were chosen on the validation images, so on those they flatter "
            "precision, recall and F1"
        )
    parts = ["\n".join(map(printable, lines)), *scores.tables(more)]
    thresholds = {name: own["threshold"] for name, own in (recalled or {}).items()}
    if recalled:
        shown = thresholds.items() if task.reads_as == MULTILABEL else list(thresholds.items())[-1:]
        flags = " ".join(f"--threshold {shlex.quote(f'{name}={x!r}')}" for name, x in shown)
        start = "To use them" if len(shown) == len(thresholds) else "To use one"
        parts.append(
            f"{recalls.as_text(recalled)}\n{printable(f'{start}: plait predict RUN FILES {flags}')}"
        )

    record = {"loss": metrics.loss, "samples": metrics.samples, "split": subset.name}
    record |= {"skipped": subset.skipped, "left_out": subset.left_out}
    record |= as_keys(figures | means) | scores.report(more)
    record |= {"intervals": as_keys(spans), "groups": units.size if units.are_groups else None}
    record |= {"recall": recalled} if recalled else {}
    rankings = {task.name_of(n): own for n, own in every.items()}
    return Report(
        subset.name,
        metrics.samples,
        metrics.loss,
        figures | means,
        spans,
        thresholds or None,
        "\n\n".join(parts),
        record,
        rankings,
    )


def _interval_line(scores: Scores, spans: Mapping[str, tuple[float, float]], units: Units) -> str:
    kind = "group" if units.are_groups else "image"
    if units.size < 2:
        return f"there is no interval, since there is only one {kind}"
    told = (
        f"{t} from {scores.shown(t, low)} to {scores.shown(t, high)}"
        for t, (low, high) in spans.items()
    )
    return f"{LEVEL:.0%} interval, by resampling {units.size:,} {kind}s: {'; '.join(told)}"
