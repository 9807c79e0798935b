"""The tasks. Each is one file and one row here. CONTRIBUTING.md shows how to add one."""

from plait.data.lazy import Samples
from plait.train.tasks.base import Task
from plait.train.tasks.classification import Classification
from plait.train.tasks.segmentation import Segmentation

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "segmentation": Segmentation,
}


def usual_task(targets: Samples) -> str:
    """The name of the first task that suits these targets."""
    return next(name for name, kind in TASKS.items() if kind.suits(targets))
