"""Tensors without data, on which a PyTorch model runs while it is translated."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from plait.core.errors import Unsupported
from plait.ops.checks import Tensor
from plait.pytorch.symints import as_symint
from plait.pytorch.views import Detached, Lenses, shown, stored

_aten = torch.ops.aten
NEEDS_VALUES = "Python code that depends on a tensor's values"


@dataclass(eq=False)
class Contents:
    """What a stand-in stands for. `fake` has the shape, type and strides that PyTorch would give.

    A view has a `parent`, the `lenses` that show it there, and `again`, which makes the same view
    of a real tensor. A write to any view reaches the others through their common `root`.
    """

    fake: Any
    value: Tensor
    parent: Contents | None = None
    lenses: Lenses = ()
    again: Callable[[Any], Any] | None = None
    known: Any = None  # The real tensor, as it was made, if it depends on no input.
    writes: int = 0  # For a view, those of its root that `value` has in it.
    is_written_openly: bool = False  # Whether autograd would have seen a write to this root.

    @property
    def root(self) -> Contents:
        return self.parent.root if self.parent else self

    @property
    def constant(self) -> Any:
        return None if self.root.writes else self.known

    def read(self) -> Tensor:
        if self.value is None:
            raise Unsupported("it uses the positions of an adaptive pooling's maxima")
        if self.parent and self.writes != self.root.writes:
            self.value, self.writes = shown(self.lenses, self.parent.read()), self.root.writes
        return self.value

    def write(self, value: Tensor, *, openly: bool) -> None:
        if self.parent:
            openly &= not any(isinstance(lens, Detached) for lens in self.lenses)
            self.parent.write(stored(self.lenses, self.parent.read(), value), openly=openly)
        self.value, self.writes = value, self.root.writes + (self.parent is None)
        self.is_written_openly |= openly


def _strides(own: Contents) -> Any:
    """Code that reads strides may depend on any size, so all become conditions."""
    list(map(int, own.value.shape))
    return own.fake.stride()


# How a stand-in answers questions about its shape.
ANSWERS: dict[Any, Callable[..., Any]] = {
    _aten.dim.default: lambda own: own.fake.dim(),
    _aten.size.default: lambda own: tuple(map(int, own.value.shape)),
    _aten.sym_size.default: lambda own: tuple(map(as_symint, own.value.shape)),
    _aten.numel.default: lambda own: int(math.prod(own.value.shape)),
    _aten.sym_numel.default: lambda own: as_symint(math.prod(own.value.shape)),
    **dict.fromkeys([_aten.stride.default, _aten.sym_stride.default], _strides),
    **dict.fromkeys(
        [_aten.storage_offset.default, _aten.sym_storage_offset.default],
        lambda own: own.fake.storage_offset(),
    ),
    **dict.fromkeys(
        [
            _aten.is_contiguous.default,
            _aten.is_contiguous.memory_format,
            _aten.sym_is_contiguous.default,
        ],
        lambda own, form=torch.contiguous_format: own.fake.is_contiguous(memory_format=form),
    ),
    _aten.is_strides_like_format.default: lambda own, form: own.fake.is_contiguous(
        memory_format=form
    ),
    _aten.is_non_overlapping_and_dense.default: lambda own: _aten.is_non_overlapping_and_dense(
        own.fake
    ),
}


class StandIn(torch.Tensor):
    """Every float one asks for a gradient, so that an `autograd.Function` leaves its mark on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    contents: Contents

    def __new__(cls, contents: Contents) -> StandIn:
        fake = contents.fake
        tensor: StandIn = torch.Tensor._make_wrapper_subclass(
            cls,
            fake.shape,
            dtype=fake.dtype,
            device=fake.device,
            requires_grad=fake.is_floating_point(),
            dispatch_sizes_strides_policy="sizes",
        )
        tensor.contents = contents
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in ANSWERS:
            raise Unsupported(
                f"{op}: a tensor was kept from a model's translation, and has no data"
            )
        return ANSWERS[op](args[0].contents, *args[1:])

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported("a hook, or a change to a tensor's place in autograd")

    def _lacks_values(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(NEEDS_VALUES)

    numpy = tolist = data_ptr = untyped_storage = __dlpack__ = _lacks_values
    register_hook = retain_grad = requires_grad_ = backward = _refuse
    data = property(torch.Tensor.detach, _refuse)

    def __repr__(self) -> str:
        return f"StandIn({self.dtype}, {tuple(self.contents.fake.shape)})"
