"""The work that is compared."""

from typing import NamedTuple

import numpy as np

from plait.core.arrays import Array

LEARNING_RATE, MOMENTUM = 0.01, 0.9


class Workload(NamedTuple):
    model: str
    shape: tuple[int, int, int, int]
    classes: int | None  # None: the loss is the mean squared error against the input.
    per_pixel: bool = False

    def batch(self) -> tuple[Array, Array]:
        generator = np.random.default_rng(0)
        x = generator.standard_normal(self.shape, np.float32)
        labels = (len(x), *self.shape[2:]) if self.per_pixel else len(x)
        return x, x if self.classes is None else generator.integers(self.classes, size=labels)


WORKLOADS = {
    "small": Workload("small", (128, 1, 28, 28), 10),
    "resnet9": Workload("resnet9", (64, 3, 32, 32), 10),
    "resnet18": Workload("resnet18", (16, 3, 224, 224), 1000),
    "alexnet": Workload("alexnet", (32, 3, 227, 227), 1000),
    "autoencoder": Workload("autoencoder", (32, 3, 65, 65), None),
    "mobilenet_v2": Workload("mobilenet_v2", (16, 3, 224, 224), 1000),
    "resnet50": Workload("resnet50", (8, 3, 224, 224), 1000),
    "vgg16": Workload("vgg16", (4, 3, 224, 224), 1000),
    "unet": Workload("unet", (4, 3, 128, 128), 2, per_pixel=True),
    "resnet18_200x150": Workload("resnet18", (13, 3, 200, 150), 1000),
    "convnext_tiny": Workload("convnext_tiny", (8, 3, 224, 224), 1000),
    "vit_small": Workload("vit_small", (8, 3, 224, 224), 1000),
}
# Those of the headline figures.
SIX = list(WORKLOADS)[:6]
