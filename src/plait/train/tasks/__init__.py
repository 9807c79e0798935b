"""The tasks. Each is one file and one row here. CONTRIBUTING.md shows how to add one."""

from typing import Any

from plait.train.tasks.base import Task
from plait.train.tasks.classification import Classification
from plait.train.tasks.multilabel import Multilabel
from plait.train.tasks.other import OtherTargets
from plait.train.tasks.regression import Regression
from plait.train.tasks.segmentation import Segmentation

OTHER = "other"
TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "segmentation": Segmentation,
    "multilabel": Multilabel,
    "regression": Regression,
    OTHER: OtherTargets,
}


def usual_task(targets: Any, kind: str | None, loss: object) -> str:
    """The task for these targets and this loss. `kind` is what the targets alone suggest."""
    able = [name for name, own in TASKS.items() if own.suits(targets, kind)]
    if any(own.can_score(loss) for own in TASKS.values()):
        able = [name for name in able if TASKS[name].can_score(loss)]
    else:
        able = [name for name in able if TASKS[name].reads_as == kind]
    return max(able, key=lambda name: TASKS[name].reads_as == kind, default=OTHER)
