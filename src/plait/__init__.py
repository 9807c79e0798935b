"""Plait: deep-learning primitives and a convnet trainer on generated vector kernels."""

from plait import data, models, nn, ops, optim
from plait.core.errors import DataError, DeviceError, Error, InvalidArgument, Unsupported
from plait.core.seeding import seed
from plait.core.spec import Spec, spec
from plait.core.version import __version__
from plait.graph.nodes import Value
from plait.runtime.plan import Plan, plan
from plait.runtime.vjp import vjp
from plait.train.checkpoint import Checkpoint, load_checkpoint
from plait.train.loop import Epoch, fit
from plait.train.network import Metrics, Network

__all__ = [
    "Checkpoint",
    "DataError",
    "DeviceError",
    "Epoch",
    "Error",
    "InvalidArgument",
    "Metrics",
    "Network",
    "Plan",
    "Spec",
    "Unsupported",
    "Value",
    "__version__",
    "data",
    "fit",
    "load_checkpoint",
    "models",
    "nn",
    "ops",
    "optim",
    "plan",
    "seed",
    "spec",
    "vjp",
]
