"""Modules made of other modules. Wherever they take a layer, they also take a function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from plait import ops
from plait.core import options
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.graph import trace, tree
from plait.nn.module import Module
from plait.nn.passes import path_of, watched
from plait.ops.checks import Tensor
from plait.ops.marks import scale_gradient
from plait.runtime.plan import check_arity


def _checked(who: str, name: str, part: Any) -> Any:
    if isinstance(part, type) or not callable(part):
        raise InvalidArgument(f"{who}: {name} is {part!r}; it must be a layer or a function")
    return part


def _apply(container: Module, name: object, layer: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(layer, Module):
        return layer(*inputs)

    def record(*values: Any) -> Any:
        check_arity("the function", layer, *values)
        return layer(*values)

    return watched(f"{path_of(container)}.{name}".lstrip("."), layer, tuple(inputs), record)


class Apply(Module):
    """Any operator or function as a layer, with `options` as its keywords."""

    def __init__(self, function: Callable[..., Any], /, **options: Any) -> None:
        self.function, self.options = _checked("Apply", "function", function), options

    def forward(self, *inputs: Tensor) -> Any:
        check_arity("the function", self.function, *inputs, **self.options)
        return self.function(*inputs, **self.options)


class _Layers(Module):
    """Its layers are named "0", "1" and so on."""

    __plait_numbered__ = "layers"

    def __init__(self, *layers: Any) -> None:
        who = type(self).__name__
        self.layers = [_checked(who, f"layer {n}", x) for n, x in enumerate(layers)]

    def __getitem__(self, position: int) -> Any:
        return self.layers[position]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


class Sequential(_Layers):
    """Applies its layers in order. A tuple from one is several inputs to the next."""

    def forward(self, *inputs: Tensor) -> Any:
        y = inputs[0] if len(inputs) == 1 else inputs
        for n, layer in enumerate(self.layers):
            y = _apply(self, n, layer, tree.several(y))
        return y


class Parallel(_Layers):
    """Applies each layer to its own input, or all layers to a single one. Gives a tuple."""

    def forward(self, *inputs: Tensor) -> tuple[Any, ...]:
        if len(inputs) not in (1, len(self)):
            raise InvalidArgument(
                f"{type(self).__name__}: got {len(inputs)} inputs, of shapes "
                f"{tree.mapped(lambda x: x.shape, inputs)}; it takes 1, or one for each of its "
                f"{len(self)} layers"
            )
        pairs = enumerate(zip(self.layers, inputs * len(self), strict=False))
        return tuple(_apply(self, n, layer, tree.several(x)) for n, (layer, x) in pairs)


class Concat(Parallel):
    """Joins the channels of what `Parallel` would give or, without layers, of its inputs."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return ops.concat(tree.leaves(super().forward(*inputs) if self.layers else inputs))


class Residual(Module):
    """activation(body(x) + shortcut(x)). The shortcut and the activation default to nothing."""

    def __init__(self, body: Any, *, shortcut: Any = None, activation: Any = None) -> None:
        self.body = _checked("Residual", "body", body)
        self.shortcut = None if shortcut is None else _checked("Residual", "shortcut", shortcut)
        self.activation = (
            None if activation is None else _checked("Residual", "activation", activation)
        )

    def forward(self, x: Tensor) -> Tensor:
        y, skipped = self._through("body", x), self._through("shortcut", x)
        if getattr(y, "shape", None) != getattr(skipped, "shape", ()):
            shapes = [tree.mapped(lambda part: part.shape, side) for side in (y, skipped)]
            raise InvalidArgument(
                f"residual: the body gives {shapes[0]} and the shortcut {shapes[1]}; "
                "they must be equal"
            )
        return self._through("activation", ops.add(y, skipped))

    def _through(self, name: str, x: Tensor) -> Any:
        layer = getattr(self, name)
        return x if layer is None else _apply(self, name, layer, [x])


class Scaled(Module):
    """Multiplies a layer's output, and the gradients that it gives its input and its parameters.

    `input_gradient=-1` reverses the gradient. Both gradients are multiplied by `output` as well.
    """

    def __init__(
        self,
        layer: Any,
        *,
        output: float = 1.0,
        input_gradient: float = 1.0,
        parameter_gradients: float = 1.0,
    ) -> None:
        self.layer = _checked("Scaled", "layer", layer)
        self.output = options.number("Scaled", "output", output)
        self.input_gradient = options.number("Scaled", "input_gradient", input_gradient)
        self.parameter_gradients = options.number(
            "Scaled", "parameter_gradients", parameter_gradients
        )

    def forward(self, *inputs: Tensor) -> Any:
        def marked(x: Tensor, factor: float) -> Any:
            return scale_gradient(x, factor) if x.dtype in FLOATS else x

        own = {p: marked(p, self.parameter_gradients) for p in self.parameters().values()}
        inputs = tree.mapped(lambda x: marked(x, self.input_gradient), inputs)
        with trace.current().replacing(own):
            y = _apply(self, "layer", self.layer, inputs)
        return y if self.output == 1 else tree.mapped(lambda part: part * self.output, y)
