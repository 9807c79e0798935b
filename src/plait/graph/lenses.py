"""Looking through reshapes and transposes, so that they do not keep nodes from fusing."""

from __future__ import annotations

from typing import NamedTuple

from plait.core.layout import order_of, reshaped_strides
from plait.graph.tensors import Tensor


class Lens(NamedTuple):
    """`old` and `new` show the same elements. So their positions come in pairs."""

    old: Tensor
    new: Tensor

    @staticmethod
    def between(old: Tensor, new: Tensor) -> Lens | None:
        is_alike = old.is_streamed and new.is_streamed and old.nbytes == new.nbytes > 0
        return Lens(old, new) if is_alike and Lens(old, new).show(old) == new else None

    def show(self, tensor: Tensor) -> Tensor | None:
        """A tensor of the old shape in the new one, if strides can do that."""
        before, after = order_of(self.old.strides), order_of(self.new.strides)
        shape, strides = (tuple(own[a] for a in before) for own in (tensor.shape, tensor.strides))
        found = reshaped_strides(shape, strides, tuple(self.new.shape[axis] for axis in after))
        if found is None:
            return None
        return tensor.window(self.new.shape, [found[after.index(a)] for a in range(len(after))])

    def show_reduced(
        self, result: Tensor, axes: tuple[int, ...]
    ) -> tuple[Tensor, tuple[int, ...]] | None:
        """Likewise for the result of reducing the old shape over `axes`. It adds the new axes."""
        own = iter(result.strides)
        spread = [0 if axis in axes else next(own) for axis in range(len(self.old.shape))]
        if (shown := self.show(result.window(self.old.shape, spread))) is None:
            return None
        kept = [axis for axis, stride in enumerate(shown.strides) if stride]
        shape, strides = (tuple(own[a] for a in kept) for own in (shown.shape, shown.strides))
        return shown.window(shape, strides), tuple(
            a for a in range(len(shown.shape)) if a not in kept
        )
