"""QuantizeLinear and DequantizeLinear."""

from typing import Any

import numpy as np
from onnx import helper

from plait import ops
from plait.onnx.reading.table import Readers
from plait.ops.checks import Tensor

reads = Readers()


def _unless_zero(point: Tensor) -> Any:
    """Only data without a zero point reaches the integer kernels."""
    return None if isinstance(point, np.ndarray) and not point.any() else point


@reads("QuantizeLinear", block_size=[0], precision=[0])
def quantize(
    x: Tensor,
    scale: Tensor,
    point: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` is for 8-bit floats alone."""
    stated = helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else "uint8"
    dtype = stated if point is None else point.dtype
    return ops.quantize(x, scale, _unless_zero(point), dtype=dtype, axis=axis)


@reads("DequantizeLinear", block_size=[0], output_dtype=[0, 1])
def dequantize(
    x: Tensor,
    scale: Tensor,
    point: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    return ops.dequantize(x, scale, _unless_zero(point), axis=axis)
