"""Whether batch norm's running statistics start as the plain mean of the first batches."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from plait import nn
from plait.nn.parts import walk


class WarmUp:
    """Unless the caller has chosen, only `fit` turns it on. A bare step follows PyTorch."""

    def __init__(self, chosen: bool | None) -> None:
        self._chosen, self.is_on = chosen, bool(chosen)

    @contextmanager
    def fitting(self, model: nn.Module, saved: Mapping[str, Any] | None) -> Iterator[None]:
        """A resumed run, whose settings are `saved`, goes on as it began."""
        before = self.is_on
        if self._chosen is None:
            self.is_on = _suits(model) if saved is None else bool(saved.get("batch norm warm-up"))
        try:
            yield
        finally:
            self.is_on = before


def _suits(model: nn.Module) -> bool:
    """It applies to all layers at once, so those that are not fresh must be past its reach."""
    norms = [part for _, part in [("", model), *walk(model)] if isinstance(part, nn.BatchNorm)]
    return any(map(_is_fresh, norms)) and all(_is_fresh(x) or _is_past_it(x) for x in norms)


def _is_fresh(norm: nn.BatchNorm) -> bool:
    """Pretrained statistics may come without a count, and a momentum of 0 asks for no change."""
    is_moved = norm.running_mean.value.any() or (norm.running_var.value != 1).any()
    return bool(norm.momentum) and not (norm.num_batches_tracked.value or is_moved)


def _is_past_it(norm: nn.BatchNorm) -> bool:
    return norm.momentum is None or (int(norm.num_batches_tracked.value) + 1) * norm.momentum >= 1
