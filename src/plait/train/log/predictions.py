"""What a model makes of its validation data, from the outputs that scoring it gives anyway."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.core.dtypes import FLOATS
from plait.train.log.pictures import GOLDEN, coloured, picture
from plait.train.tally import Tally

_SHOWN, _SHOWN_MAPS, _SIDE = 16, 8, 112
# The confusion matrix has the classes that take part in the most mistakes.
_MOST_CLASSES = 24
# Of maps, every n-th pixel each way is counted, for about this many along a side.
_COUNTED_SIDE = 32


class _Sample(NamedTuple):
    rank: float
    place: int
    image: Array
    caption: str
    is_wrong: bool


def _is_image(x: Array) -> bool:
    return x.ndim == 4 and x.shape[1] in (1, 3) and x.size > 0


class Predictions:
    """Takes batches of (N, C, ...). `restore` turns an input into what people should see.

    A `shift` is added to the logits to choose a label, and changes no probability. If it
    `is_counted`, the caller fills `tally`, with masks in full.
    """

    def __init__(
        self,
        classes: Sequence[str],
        restore: Callable[[Array], Array],
        shift: Array | None = None,
        *,
        is_counted: bool = False,
    ) -> None:
        self._classes, self._restore, self.tally = classes, restore, Tally()
        self._count_in = (Tally() if is_counted else self.tally).add
        self._shift = 0 if shift is None else shift
        self._galleries: dict[str, list[dict[str, Any]]] = {}
        self._kept: dict[str, list[_Sample]] = {"predictions": [], "worst mistakes": []}  # Heaps.
        self._count, self._has_classes = 0, True

    def _name(self, label: int) -> str:
        return self._classes[label] if 0 <= label < len(self._classes) else str(label)

    def add(self, x: Any, target: Array, outputs: Array, ignored: int | None = None) -> None:
        """`x` fetches the inputs, if some of them may be shown."""
        if not outputs.size or outputs.ndim < 2 or len(outputs) != len(target):
            return
        counts = np.ones(target.shape, bool) if ignored is None else target != ignored
        if target.dtype in FLOATS or target.shape != outputs.shape[:1] + outputs.shape[2:]:
            if _is_image(outputs) and target.shape == outputs.shape and not self._galleries:
                self._add_maps("reconstructions", x(), target, outputs, ("target", "output"))
        elif (
            target.min(initial=0, where=counts) < 0
            or target.max(initial=1, where=counts) >= outputs.shape[1]
        ):
            self._has_classes = False  # Such as one logit for two classes, or an embedding.
        elif outputs.ndim == 2:
            self._add_labels(x, np.flatnonzero(counts), target, outputs.astype(np.float64))
        else:
            sparse: Any = (
                ...,
                *(slice(None, None, n // _COUNTED_SIDE + 1) for n in target.shape[1:]),
            )
            self._count_in(target[sparse], outputs[sparse].argmax(1), ignored)
            if outputs.ndim == 4 and not self._galleries:
                masks = target[:_SHOWN_MAPS], outputs[:_SHOWN_MAPS].argmax(1)
                true, guessed = (np.stack(list(map(coloured, own))) for own in masks)
                self._add_maps("predictions", x(), true, guessed, ("true", "predicted"))
        self._count += len(target)

    def _add_maps(self, name: str, x: Array, a: Array, b: Array, titles: Sequence[str]) -> None:
        rows = list(zip(titles, (a, b), strict=True))
        if _is_image(x) and len(x) == len(a) and not (x.shape == a.shape and np.array_equal(x, a)):
            rows.insert(0, ("input", self._restore(x[:_SHOWN_MAPS])))
        self._galleries[name] = [
            picture(own[n], _SIDE, title, group=n)
            for n in range(min(len(a), _SHOWN_MAPS))
            for title, own in rows
        ]

    def _add_labels(
        self, x: Callable[[], Array], rows: Array, labels: Array, logits: Array
    ) -> None:
        """Only those `rows` of the batch count."""
        size, labels, logits = len(labels), labels[rows], logits[rows]
        shifted, each = logits + self._shift, np.arange(len(labels))
        self._count_in(labels, guesses := shifted.argmax(1))
        with np.errstate(all="ignore"):
            sureness = np.nan_to_num(1 / np.exp(logits - logits[each, guesses, None]).sum(1))
            margins = np.nan_to_num(shifted.max(1) - shifted[each, labels])
        is_wrong, places = guesses != labels, self._count + rows
        # Sets are often sorted by class. These ranks pick the same samples each time, well spread.
        ranks = places * GOLDEN % 1, np.where(is_wrong, margins, -np.inf)
        wanted = [
            (kept, own[n], n)
            for kept, own in zip(self._kept.values(), ranks, strict=True)
            for n in np.argsort(-own, kind="stable")[:_SHOWN]
            if own[n] > (kept[0].rank if len(kept) == _SHOWN else -np.inf)
        ]
        if not wanted or not _is_image(images := x()) or len(images) != size:
            return
        for kept, rank, n in wanted:
            truth = f"\nis {self._name(labels[n])}" if is_wrong[n] else ""
            caption = f"{self._name(guesses[n])} · {sureness[n]:.0%}{truth}"
            sample = _Sample(rank, places[n], images[rows[n]].copy(), caption, bool(is_wrong[n]))
            (heapq.heappushpop if len(kept) == _SHOWN else heapq.heappush)(kept, sample)

    def _shown(self, sample: _Sample) -> dict[str, Any]:
        image = self._restore(sample.image[None])[0]
        return picture(image, _SIDE, sample.caption, wrong=sample.is_wrong)

    def events(self) -> Iterator[dict[str, Any]]:
        if not self._has_classes:
            return
        galleries = dict(self._galleries)
        if self._kept["predictions"]:
            for name, kept in self._kept.items():
                galleries[name] = list(map(self._shown, sorted(kept, reverse=True)))
        for name, images in galleries.items():
            yield {"kind": "images", "name": name, "images": images}
        if pairs := self.tally.pairs:
            mistakes: Counter[int] = Counter()
            totals: Counter[int] = Counter()
            for (true, guess), count in pairs.items():
                mistakes.update(dict.fromkeys((true, guess), count * (true != guess)))
                totals[true] += count
            shown = sorted(label for label, _ in mistakes.most_common(_MOST_CLASSES))
            yield {
                "kind": "confusion",
                "classes": list(map(self._name, shown)),
                "counts": [[pairs[true, guess] for guess in shown] for true in shown],
                "totals": [totals[true] for true in shown],
                "left_out": len(mistakes) - len(shown),
            }
