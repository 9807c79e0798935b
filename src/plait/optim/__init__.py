"""Optimisers, which follow PyTorch's, and learning-rate schedules."""

from plait.optim.base import Optimizer, Penalties
from plait.optim.moments import Memory
from plait.optim.muon import Muon
from plait.optim.optimizers import SGD, AdaDelta, AdaGrad, Adam, AdamW
from plait.optim.schedules import cosine, one_cycle, step_decay, warmup

__all__ = [
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Memory",
    "Muon",
    "Optimizer",
    "Penalties",
    "cosine",
    "one_cycle",
    "step_decay",
    "warmup",
]
