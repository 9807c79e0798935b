"""The images that ship with Plait."""

from pathlib import Path

from plait.data.dataset import Dataset
from plait.data.loading import load

_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


def fashion_mnist_sample() -> Dataset:
    """The first 5,000 training and 1,000 test images of Fashion-MNIST.

    The data set is by Han Xiao, Kashif Rasul and Roland Vollgraf, (c) 2017 Zalando SE, under the
    MIT licence, which ships beside the images.
    """
    data = load(Path(__file__).with_name("fashion_mnist"), hold_out=0)
    data.classes = _CLASSES
    return data
