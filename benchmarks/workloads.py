"""The work that is compared."""

from typing import NamedTuple


class Workload(NamedTuple):
    model: str
    shape: tuple[int, int, int, int]
    classes: int


WORKLOADS = {
    "small": Workload("small", (128, 1, 28, 28), 10),
    "resnet9": Workload("resnet9", (64, 3, 32, 32), 10),
}
