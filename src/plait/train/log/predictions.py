"""What a model makes of its validation data. It reuses the outputs of the validation pass."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from plait.core.arrays import Array
from plait.data.split import task_for
from plait.train.log.pictures import SIDE, picture
from plait.train.step.losses import ignored_by
from plait.train.tasks import TASKS, usual_task
from plait.train.tasks.base import Breakdown, Confusion, Pictures, Restore, Scores, Task
from plait.train.tasks.other import Reconstructions

_MOST_PAIRS, _MOST_ROWS = 100, 1000
# The confusion matrix has the classes that take part in the most mistakes.
_MOST_CLASSES = 24


class Findings:
    """Takes batches of (N, C, ...). Given only the names of classes, it guesses the task."""

    def __init__(self, task: Task | Sequence[str], restore: Restore) -> None:
        self._task, self._restore = task, restore
        self._pictures: Pictures | None = None

    def add(
        self, x: Callable[[], Array], target: Array, outputs: Array, loss: object = None
    ) -> None:
        if not outputs.size or not outputs.ndim or len(outputs) != len(target):
            return
        if not isinstance(self._task, Task):
            name = usual_task(target, task_for(target, outputs.shape), loss)
            self._task = TASKS[name](self._task, ignored_by(loss))
        if self._pictures is None:
            make = (
                Reconstructions if Reconstructions.suits(target, outputs) else self._task.pictures
            )
            self._pictures = make(self._restore)
        self._pictures.add(x, target, outputs)

    def events(self, scores: Scores | None = None) -> Iterator[dict[str, Any]]:
        """The confusion matrix is that of the `scores` if any, since the pictures may sample."""
        if self._pictures is None or not isinstance(self._task, Task):
            return
        for name, gallery in self._pictures.galleries().items():
            images = [picture(own.image, SIDE, own.caption, **own.marks) for own in gallery]
            yield {"kind": "images", "name": name, "images": images}
        if pairs := (scores and scores.confusion) or self._pictures.confusion:
            yield _confusion(pairs, self._task)
        if breakdown := scores and scores.breakdown():
            yield _scores(breakdown)


def _confusion(pairs: Confusion, task: Task) -> dict[str, Any]:
    mistakes, totals = Counter[int](), Counter[int]()
    for (true, guess), count in pairs.items():
        mistakes.update(dict.fromkeys((true, guess), count * (true != guess)))
        totals[true] += count
    shown = sorted(label for label, _ in mistakes.most_common(_MOST_CLASSES))
    wrong = Counter({pair: count for pair, count in sorted(pairs.items()) if pair[0] != pair[1]})
    return {
        "kind": "confusion",
        "classes": list(map(task.name_of, shown)),
        "numbers": shown,
        "counts": [[pairs.get((true, guess), 0) for guess in shown] for true in shown],
        "totals": [totals[true] for true in shown],
        "left_out": len(mistakes) - len(shown),
        "pairs": [
            {"numbers": own, "names": list(map(task.name_of, own))}
            | {"count": count, "share": count / totals[own[0]]}
            for own, count in wrong.most_common(_MOST_PAIRS)
        ],
    }


def _scores(found: Breakdown) -> dict[str, Any]:
    every = list(enumerate(found.figures.items()))
    every.sort(key=lambda own: math.inf if (x := own[1][1][found.by]) is None else x)
    rows = [{"number": n, "name": name, "figures": [*own.values()]} for n, (name, own) in every]
    return {
        "kind": "scores",
        "row": found.kind,
        "by": found.by,
        "columns": list(every[0][1][1]),
        "rows": rows[:_MOST_ROWS],
        "left_out": len(rows[_MOST_ROWS:]),
    }
