"""PyTorch's tensors and types, in Plait's terms."""

from typing import Any

import torch

from plait.core.arrays import Array, as_array
from plait.core.dtypes import DType, as_dtype
from plait.core.errors import Unsupported
from plait.core.layout import normalized
from plait.core.spec import Spec


def dtype_of(kind: Any) -> DType:
    return as_dtype(str(kind).removeprefix("torch."), "a tensor")


def check_plain(tensor: Any) -> None:
    """Kernels can read only ordinary tensors."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise Unsupported(f"a tensor is a {type(tensor).__name__}")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise Unsupported(f"a tensor is on {tensor.device.type}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unsupported("a tensor is sparse, nested or lazily negated")
    transforms = torch._C._functorch
    if transforms.is_functorch_wrapped_tensor(tensor) or transforms.is_legacy_batchedtensor(tensor):
        raise Unsupported("a tensor is inside vmap, or another transform of torch.func")
    dtype_of(tensor.dtype)


def spec_of(tensor: Any) -> Spec:
    shape = tuple(tensor.shape)
    return Spec(shape, dtype_of(tensor.dtype), normalized(shape, tensor.stride()))


def array_of(tensor: Any) -> Array:
    """It shares the tensor's memory, if that is on the host."""
    return as_array(tensor.detach().cpu().resolve_neg(), "a tensor")
