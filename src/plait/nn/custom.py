"""Layers and losses that are written in NumPy."""

from typing import Any

from plait.core.errors import Unsupported
from plait.nn.module import Module
from plait.ops.custom import custom_op
from plait.runtime.plan import check_arity


class NumpyLayer(Module):
    """Subclass it and write `forward` and `backward` on NumPy arrays. They run at every step.

    Each method gets the layer's inputs and then its parameters, in the order of `parameters()`.
    `forward(*arrays)` gives the result, or a tuple of them. `backward(y, dy, *arrays)` gives the
    gradient of each array, or None for one that has none.
    """

    def shape(self, *specs: Any) -> Any:
        """The result's shape or `plait.Spec`, or a tuple of them. By default the first input's."""
        return specs[0]

    def backward(self, y: Any, dy: Any, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(f"{type(self).__name__} has no backward method")

    def inference(self, *args: Any, **kwargs: Any) -> Any:
        """What `predict` and `evaluate` run in place of `forward`. By default the same."""
        return self.forward(*args)

    def _record(self, *inputs: Any, **options: Any) -> Any:
        who, arrays = type(self).__name__, (*inputs, *self.parameters().values())
        forward = self.forward if self.training else self.inference
        has_backward = type(self).backward is not NumpyLayer.backward
        check_arity(f"{who}.forward, with its parameters", self.forward, *arrays)
        operator = custom_op(self.shape, forward, self.backward if has_backward else None, name=who)
        return operator(*arrays, **options)
