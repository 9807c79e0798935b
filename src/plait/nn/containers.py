"""Modules made of other modules."""

from collections.abc import Iterator, Mapping
from typing import Any

from plait import ops
from plait.core.errors import InvalidArgument
from plait.nn.module import Module
from plait.ops.checks import Tensor


def _checked(who: str, name: str, part: Any) -> Any:
    if isinstance(part, type) or not callable(part):
        raise InvalidArgument(f"{who}: {name} is {part!r}; it must be a layer or a function")
    return part


class Sequential(Module):
    """Applies its layers in order. They are named "0", "1" and so on."""

    def __init__(self, *layers: Any) -> None:
        self.layers = [_checked("Sequential", f"layer {n}", x) for n, x in enumerate(layers)]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, position: int) -> Any:
        return self.layers[position]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def _parts(self) -> Mapping[str, Any]:
        others = {name: part for name, part in vars(self).items() if name != "layers"}
        return {str(n): layer for n, layer in enumerate(self.layers)} | others


class Residual(Module):
    """activation(body(x) + shortcut(x)). The shortcut and the activation default to nothing."""

    def __init__(self, body: Any, *, shortcut: Any = None, activation: Any = None) -> None:
        self.body = _checked("Residual", "body", body)
        self.shortcut = None if shortcut is None else _checked("Residual", "shortcut", shortcut)
        self.activation = (
            None if activation is None else _checked("Residual", "activation", activation)
        )

    def forward(self, x: Tensor) -> Tensor:
        y, skipped = self.body(x), x if self.shortcut is None else self.shortcut(x)
        if y.shape != skipped.shape:
            raise InvalidArgument(
                f"residual: the body gives {y.shape} and the shortcut {skipped.shape}; "
                "they must be equal"
            )
        total = ops.add(y, skipped)
        return total if self.activation is None else self.activation(total)
