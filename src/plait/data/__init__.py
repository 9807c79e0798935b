"""Labelled images: reading them, and feeding them to a network in batches."""

from plait.data.augmentation import Augmentation
from plait.data.bundled import fashion_mnist_sample
from plait.data.dataset import Dataset
from plait.data.jpeg.decoding import decode_jpeg
from plait.data.loading import load, read_image
from plait.data.preprocessing import Preprocessing
from plait.data.split import Split

__all__ = [
    "Augmentation",
    "Dataset",
    "Preprocessing",
    "Split",
    "decode_jpeg",
    "fashion_mnist_sample",
    "load",
    "read_image",
]
