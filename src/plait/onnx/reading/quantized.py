"""QuantizeLinear and DequantizeLinear."""

from typing import Any

import numpy as np
from onnx import helper

from plait import ops
from plait.core.dtypes import INT8, UINT8
from plait.onnx.reading.table import Readers, traced
from plait.ops.checks import Tensor

reads = Readers()


def _unless_zero(point: Tensor) -> Any:
    """Only data without a zero point reaches the integer kernels."""
    return None if isinstance(point, np.ndarray) and not point.any() else point


def _is_middle(point: Tensor) -> bool:
    """uint8 around 128 is int8 with its top bit flipped."""
    return isinstance(point, np.ndarray) and point.dtype == UINT8 and bool((point == 128).all())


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
    if _is_middle(point):
        return ops.quantize(x, scale, axis=axis).astype(UINT8) ^ 128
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
    if _is_middle(point) and x.dtype == UINT8:
        x, point = (traced(x) ^ 128).astype(INT8), None
    return ops.dequantize(x, scale, _unless_zero(point), axis=axis)
