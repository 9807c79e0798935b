"""Finding the images whose labels are likeliest to be wrong."""

import itertools
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plait.core import options as checks
from plait.core import showing
from plait.core.arrays import Array
from plait.core.files import as_path
from plait.core.notices import notify
from plait.core.tables import amount, table
from plait.data import Split, identity, sheets
from plait.data.feeding.splits import portions_of
from plait.train.loop.scoring import evaluated
from plait.train.storage.checkpoint import BEST, LAST, first_whole
from plait.train.storage.sample_losses import mean_losses
from plait.train.tasks.classification import Classification
from plait.train.tasks.rows import RowTask, as_rows
from plait.train.tasks.segmentation import MaskScores
from plait.train.tasks.tally import mean
from plait.train.trust.subject import TYPICAL, Subject, Subset, opened

BY_LOSS, HELD_OUT, BY_MASK = "training loss", "held-out prediction", "predicted mask"
_HEADINGS = {
    BY_LOSS: ("Training images, by their mean loss during the run", "loss"),
    HELD_OUT: ("Images that the model has not trained on, by how surely it disagrees", "margin"),
    BY_MASK: ("Masks, by how little they overlap the predicted ones", "1 - IoU"),
}
_MOST_DRAWN = 200


@dataclass(frozen=True)
class Suspect:
    """`doubt` can be compared among the suspects that have the same `evidence`."""

    file: str
    label: str
    suggestion: str
    doubt: float
    evidence: str
    _place: tuple[Subset, int] = field(repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """What `plait review --json` prints."""
        return {name: value for name, value in vars(self).items() if name != "_place"}

    def cell(self) -> sheets.Cell:
        subset, n = self._place
        assert subset.split is not None
        name = self.file.rpartition("/")[2]
        lines = [
            (name, sheets.QUIET),
            (self.label, sheets.WRONG),
            (f"{self.suggestion}?", sheets.RIGHT),
        ]
        return sheets.Cell(sheets.visible(subset.split.images[n : n + 1], subset.how)[0], lines)


class Suspects(list[Suspect]):
    """A list, with the likeliest of each kind of evidence first."""

    def __repr__(self) -> str:
        parts = []
        for evidence, (heading, title) in _HEADINGS.items():
            rows = [
                [x.file, x.label, x.suggestion, amount(x.doubt)]
                for x in self
                if x.evidence == evidence
            ]
            if rows:
                parts.append(
                    f"{heading}:\n{table([['file', 'label', 'perhaps', title], *rows], left=3)}"
                )
        return "\n\n".join(parts) or "The model agrees with every label."

    def _repr_html_(self) -> str:
        return showing.html(repr(self), self.png())

    def png(self) -> bytes | None:
        """A sheet of the first 200."""
        return sheets.drawn([own.cell() for own in self[:_MOST_DRAWN]]) if self else None


def review(run: Any, data: Any, *, top: int = 50, device: str = "cpu", **options: Any) -> Suspects:
    """The images of `data`, a path or a data set, whose labels the run gives most cause to doubt.

    There are up to `top` that it has trained on, and then as many that it has not. The other
    options are those of `plait.data.load`.
    """
    who, top = "review", checks.integer("review", "top", top)
    saved, folder = opened(who, run)
    subject = Subject(who, saved, saved.predictor(device), data, options)
    # The last checkpoint has the losses of all epochs.
    last = (
        first_whole(folder, (LAST, BEST)) if folder and os.path.isdir(as_path(who, run)) else None
    )
    training, record = (last or saved).training, subject.history.record
    found, unjudged = list[Suspect](), 0
    for subset in subject.subsets(TYPICAL, with_trained=True):
        assert subset.split is not None
        if not isinstance(subset.model.task, RowTask):
            found += _by_masks(subset, subset.split)
            continue
        is_trained = identity.recorded(
            identity.NOTHING if record is None else record, subset.split.hashes
        )
        losses = mean_losses(training, subset.split)
        losses = np.full(len(is_trained), np.nan) if losses is None else losses
        is_known = ~np.isnan(losses)
        unjudged += int((is_trained & ~is_known).sum())
        worst = np.argsort(-losses, kind="stable")[: min(top, int(is_known.sum()))]
        found += _by_rows(subset, worst, losses[worst]) + _by_rows(
            subset, np.flatnonzero(~is_trained & ~is_known)
        )
    if unjudged:
        notify(
            f"{subject}: {unjudged:,} training images are not judged, since their labels have "
            "changed or the run has kept no losses of them; train again to review those"
        )
    found.sort(key=lambda own: -own.doubt)
    return Suspects(
        x for kind in _HEADINGS for x in [own for own in found if own.evidence == kind][:top]
    )


def _by_rows(subset: Subset, rows: Array, losses: Array | None = None) -> list[Suspect]:
    """Without `losses`, only the samples that the model gets wrong."""
    task, found = subset.model.task, list[Suspect]()
    assert subset.split is not None
    assert isinstance(task, RowTask)
    for portion in portions_of(subset.split.take(rows), subset.how, None) if len(rows) else ():
        is_learned = losses is not None and isinstance(task, Classification)
        views = _moved(portion.x) if is_learned else [portion.x]
        each = np.array([as_rows(subset.model.outputs(x)) for x in views], np.float64)
        outputs = each.sum(0) / len(views)
        counts = np.flatnonzero(task.truths(portion.target, outputs.shape[1])[1])
        target, outputs, samples = portion.target[counts], outputs[counts], portion.samples[counts]
        doubts = task.mistakes(target, outputs) if losses is None else losses[samples]
        for n, wanted, made, doubt in zip(
            rows[samples].tolist(), target, outputs, doubts.tolist(), strict=True
        ):
            if doubt > -np.inf:
                texts = subset.split.name(n), task.told(wanted), task.suggested(wanted, made)
                found.append(
                    Suspect(*texts, doubt, HELD_OUT if losses is None else BY_LOSS, (subset, n))
                )
    return found


def _moved(x: Array) -> list[Array]:
    """A label that is learned by heart is tied to the exact pixels, and the true class is not."""
    if x.ndim != 4:
        return [x]
    (height, width), far = x.shape[2:], min(x.shape[2:]) // 12
    padded = np.pad(x, [(0, 0), (0, 0), (far, far), (far, far)], "edge")
    corners = itertools.product((0, 2 * far), repeat=2)
    shifted = [padded[..., top : top + height, left : left + width] for top, left in corners]
    return [np.ascontiguousarray(own[..., ::step]) for own in shifted for step in (1, -1)]


def _by_masks(subset: Subset, split: Split) -> list[Suspect]:
    """A network is slow to learn a mask by heart, so its predictions serve for all images."""
    scores, found = evaluated(subset.model, split, subset.how)[1], []
    assert isinstance(scores, MaskScores)
    for n, totals in enumerate(scores.totals):
        if not np.isnan(ious := scores.ious(totals)).all() and (doubt := 1 - mean(ious)):
            weakest = int(np.nanargmin(ious))
            texts = (
                f"{count:,.0f} pixels of {scores.classes[weakest]}" for count in totals[1:, weakest]
            )
            found.append(
                Suspect(split.name(n), next(texts), next(texts), doubt, BY_MASK, (subset, n))
            )
    return found
