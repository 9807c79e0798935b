"""Plait: deep-learning primitives and a convnet trainer on generated vector kernels."""

from plait import data, dist, models, nn, onnx, ops, optim
from plait.core.device_array import DeviceArray
from plait.core.errors import (
    CommError,
    DataError,
    DeviceError,
    Error,
    InvalidArgument,
    NonFiniteError,
    Unsupported,
)
from plait.core.seeding import seed
from plait.core.spec import Spec, spec
from plait.core.version import __version__
from plait.graph.inspect import Graph, GraphNode, GraphValue
from plait.graph.nodes import Value
from plait.ops.custom import custom_op
from plait.runtime.devices import Device, devices, to_device
from plait.runtime.plan import Plan, plan
from plait.runtime.stream import Event, Stream
from plait.runtime.vjp import vjp
from plait.train.checkpoint import Checkpoint, load_checkpoint
from plait.train.inspection import Inspection, TensorStatistics
from plait.train.log.run_log import RunLog
from plait.train.loop import Epoch, fit
from plait.train.metrics import Metrics
from plait.train.network import Network
from plait.train.pretrained import Pretrained, load_pretrained
from plait.train.summary import LayerSummary, Summary

__all__ = [
    "Checkpoint",
    "CommError",
    "DataError",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Epoch",
    "Error",
    "Event",
    "Graph",
    "GraphNode",
    "GraphValue",
    "Inspection",
    "InvalidArgument",
    "LayerSummary",
    "Metrics",
    "Network",
    "NonFiniteError",
    "Plan",
    "Pretrained",
    "RunLog",
    "Spec",
    "Stream",
    "Summary",
    "TensorStatistics",
    "Unsupported",
    "Value",
    "__version__",
    "custom_op",
    "data",
    "devices",
    "dist",
    "fit",
    "load_checkpoint",
    "load_pretrained",
    "models",
    "nn",
    "onnx",
    "ops",
    "optim",
    "plan",
    "seed",
    "spec",
    "to_device",
    "vjp",
]
