"""Layers: they hold parameters and call operators."""

from plait.nn.containers import Residual, Sequential
from plait.nn.layers import (
    LRN,
    AvgPool,
    BatchNorm,
    ClippedReLU,
    Conv,
    ConvTranspose,
    Dropout,
    Flatten,
    GlobalAvgPool,
    LeakyReLU,
    Linear,
    MaxPool,
    ReLU,
)
from plait.nn.module import Module, Parameter

__all__ = [
    "LRN",
    "AvgPool",
    "BatchNorm",
    "ClippedReLU",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "LeakyReLU",
    "Linear",
    "MaxPool",
    "Module",
    "Parameter",
    "ReLU",
    "Residual",
    "Sequential",
]
