"""Layers and losses that are written in NumPy."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from plait.core.errors import Unsupported
from plait.graph.state import State
from plait.nn.module import Module
from plait.ops.custom import custom_op
from plait.runtime.plan import check_arity

# The attribute that lists the attributes which a layer's methods have set while they ran.
_KEPT = "_plait_kept"


class NumpyLayer(Module):
    """Subclass it and write `forward` and `backward` on NumPy arrays. They run at every step.

    Each method gets the layer's inputs and then its parameters, in the order of `parameters()`.
    `forward(*arrays)` gives the result, or a tuple of them. `backward(y, dy, *arrays)` gives the
    gradient of each array, or None for one that has none.
    """

    __plait_untraced__ = "forward", "backward", "inference"

    def shape(self, *specs: Any) -> Any:
        """The result's shape or `plait.Spec`, or a tuple of them. By default the first input's."""
        return specs[0]

    def backward(self, y: Any, dy: Any, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(f"{type(self).__name__} has no backward method")

    def inference(self, *args: Any, **kwargs: Any) -> Any:
        """What `predict` and `evaluate` run in place of `forward`. By default the same."""
        return self.forward(*args)

    def __plait_parts__(self) -> Mapping[str, Any]:
        """Leaves out what the methods store on the layer, which would have it traced again."""
        kept = vars(self).get(_KEPT, ())
        return {
            name: x for name, x in super().__plait_parts__().items() if name not in (_KEPT, *kept)
        }

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*arrays: Any) -> Any:
            before = {name: (x, _length(x)) for name, x in vars(self).items()}
            try:
                return method(*arrays)
            finally:
                kept = vars(self).setdefault(_KEPT, set())
                for name, x in vars(self).items():
                    old, length = before.get(name, (kept, 0))
                    if (x is not old or _length(x) != length) and not isinstance(x, State):
                        kept.add(name)

        return run

    def _record(self, *inputs: Any, **options: Any) -> Any:
        who, arrays = type(self).__name__, (*inputs, *self.parameters().values())
        forward = self.forward if self.training else self.inference
        has_backward = type(self).backward is not NumpyLayer.backward
        check_arity(f"{who}.forward, with its parameters", self.forward, *arrays)
        backward = self._noting(self.backward) if has_backward else None
        if backward and not self.training and type(self).inference is not NumpyLayer.inference:
            # `backward` goes with `forward`, and would give a wrong gradient of anything else.
            backward, who = None, f"{who}.inference (for the gradient, pass training=True)"
        return custom_op(self.shape, self._noting(forward), backward, name=who)(*arrays, **options)


def _length(part: object) -> int:
    return len(part) if isinstance(part, list | dict) else 0
