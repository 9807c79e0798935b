"""Labelled images: reading them, and feeding them to a network in batches."""

from plait.data.bundled import fashion_mnist_sample
from plait.data.dataset import Dataset, Preprocessing, Split
from plait.data.loading import load

__all__ = ["Dataset", "Preprocessing", "Split", "fashion_mnist_sample", "load"]
