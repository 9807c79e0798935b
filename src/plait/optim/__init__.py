"""Optimisers, which follow PyTorch's, and learning-rate schedules."""

from plait.optim.optimizers import SGD, Adam, Optimizer
from plait.optim.schedules import one_cycle

__all__ = ["SGD", "Adam", "Optimizer", "one_cycle"]
