"""Plait: deep-learning primitives and a convnet trainer on generated vector kernels."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "Plait needs POSIX threads, so it does not run on Windows itself; install it in the "
        "Windows Subsystem for Linux (wsl --install)",
        name=__name__,
    )

from plait.core import collector

with collector.without_collections():  # They would add a tenth to the import, and free nothing.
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
    from plait.pytorch import from_torch, to_torch
    from plait.quantization.calibration import QuantizedModel, quantize
    from plait.runtime.devices import Device, devices, to_device
    from plait.runtime.plan import Plan, plan
    from plait.runtime.stream import Event, Stream
    from plait.runtime.vjp import vjp
    from plait.train.log.run_log import RunLog
    from plait.train.loop.fit import fit
    from plait.train.loop.run import Epoch, Observer, Run
    from plait.train.step.fused import StepResult
    from plait.train.step.inspection import Inspection, TensorStatistics
    from plait.train.step.metrics import Metrics
    from plait.train.step.network import Network
    from plait.train.step.summary import LayerSummary, Summary
    from plait.train.storage.checkpoint import Checkpoint, load_checkpoint
    from plait.train.storage.pretrained import Pretrained, load_pretrained
    from plait.train.storage.run_folder import RunFolder
    from plait.train.tasks.prediction import Prediction
    from plait.train.trust.evaluation import Report, evaluate
    from plait.train.trust.explanation import Explanation, explain
    from plait.train.trust.review import Suspect, review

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
    "Explanation",
    "Graph",
    "GraphNode",
    "GraphValue",
    "Inspection",
    "InvalidArgument",
    "LayerSummary",
    "Metrics",
    "Network",
    "NonFiniteError",
    "Observer",
    "Plan",
    "Prediction",
    "Pretrained",
    "QuantizedModel",
    "Report",
    "Run",
    "RunFolder",
    "RunLog",
    "Spec",
    "StepResult",
    "Stream",
    "Summary",
    "Suspect",
    "TensorStatistics",
    "Unsupported",
    "Value",
    "__version__",
    "custom_op",
    "data",
    "devices",
    "dist",
    "evaluate",
    "explain",
    "fit",
    "from_torch",
    "load_checkpoint",
    "load_pretrained",
    "models",
    "nn",
    "onnx",
    "ops",
    "optim",
    "plan",
    "quantize",
    "review",
    "seed",
    "spec",
    "to_device",
    "to_torch",
    "vjp",
]
