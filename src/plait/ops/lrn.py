"""Local response normalisation across channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from plait.core import options
from plait.core.dtypes import widened
from plait.core.layout import Order
from plait.graph.call import call
from plait.graph.formula import Term
from plait.graph.kinds import Anchor, Composite, cast, mapped
from plait.graph.nodes import Gradients, Node, Type, Value
from plait.graph.trace import current, record, record_all
from plait.ops.checks import Blend, Tensor, expect_shape, float_type


@dataclass(frozen=True)
class ChannelSums(Anchor):
    """For each channel c, the sum over channels c - below to c + above of its inputs' product.

    With `squares`, the product is squared.
    """

    below: int
    above: int
    squares: bool
    widens: ClassVar[bool] = True

    def infer(self, x: Value, *others: Value) -> Sequence[Type]:
        return [Type(x.shape, widened(x.dtype))]

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return given


@dataclass(frozen=True)
class ChannelShares(Anchor):
    """Two `ChannelSums` in one, so that nothing is stored between them.

    From x, y and dy it gives the inverses, 1 / (k + weight * the sums of squares of x), and the
    sums of inverses * y * dy over the mirrored window.
    """

    squares: ChannelSums
    weight: float
    k: float
    widens: ClassVar[bool] = True

    def infer(self, x: Value, y: Value, dy: Value) -> Sequence[Type]:
        return [Type(x.shape, widened(x.dtype))] * 2

    def output_order(self, given: Order, wanted: Order | None) -> Order:
        return given


@dataclass(frozen=True)
class _Response(Composite):
    size: int
    alpha: float
    beta: float
    k: float

    def result(self, **tensors: Value) -> Sequence[Type]:
        x = tensors["x"]
        if x.ndim < 2:
            raise self.refuse(f"x has shape {x.shape}; it must be (N, C, ...)")
        for name, tensor in tensors.items():
            expect_shape(self.name, name, tensor, x.shape, "like x")
        return [Type(x.shape, float_type(self.name, **tensors))]

    def window(self, x: Value) -> tuple[int, int]:
        return min((self.size - 1) // 2, x.shape[1]), min(self.size // 2, x.shape[1])

    def squares(self, x: Value) -> Value:
        return record(ChannelSums(*self.window(x), squares=True), x)

    @property
    def constants(self) -> tuple[float, float, float]:
        return self.alpha / self.size, self.beta, self.k


class Lrn(_Response):
    def infer(self, x: Value) -> Sequence[Type]:
        return self.result(x=x)

    def expand(self, x: Value) -> Sequence[Value]:
        return [cast(mapped(_normalize, self.squares(x), x, constants=self.constants), x.dtype)]

    def gradient(self, node: Node, grads: Gradients) -> Gradients:
        op = LrnBackward(self.size, self.alpha, self.beta, self.k)
        return [record(op, *node.outputs, *grads, *node.inputs)]


class LrnBackward(_Response):
    def infer(self, y: Value, dy: Value, x: Value) -> Sequence[Type]:
        return self.result(y=y, dy=dy, x=x)

    def expand(self, y: Value, dy: Value, x: Value) -> Sequence[Value]:
        (weight, beta, k), (below, above) = self.constants, self.window(x)
        if current().is_for_a_gpu:
            inverses = mapped(_inverse, self.squares(x), constants=(weight, k))
            others = record(ChannelSums(above, below, squares=False), inverses, y, dy)
        else:
            shares = ChannelShares(ChannelSums(below, above, squares=True), weight, k)
            inverses, others = record_all(shares, x, y, dy)
        dx = mapped(_gradient, others, x, dy, inverses, constants=(-2 * weight * beta, beta))
        return [cast(dx, x.dtype)]


def _power(x: Term, exponent: float) -> Term:
    """The usual exponents need no logarithm."""
    if exponent == 0.75:
        return x.sqrt() * x.sqrt().sqrt()
    if exponent in (0.5, 1):
        return x if exponent == 1 else x.sqrt()
    return (x.log() * exponent).exp()


def _normalize(squares: Term, x: Term, weight: float, beta: float, k: float) -> Term:
    return x * _power(_inverse(squares, weight, k), beta)


def _inverse(squares: Term, weight: float, k: float) -> Term:
    return 1 / squares.fma(weight, k)


def _gradient(others: Term, x: Term, dy: Term, inverse: Term, factor: float, beta: float) -> Term:
    return (x * others).fma(factor, dy * _power(inverse, beta))


def _options(who: str, size: Any, alpha: Any, beta: Any, k: Any) -> tuple[int, float, float, float]:
    return (
        options.integer(who, "size", size),
        options.number(who, "alpha", alpha),
        options.number(who, "beta", beta, least=0.01),
        options.number(who, "k", k, least=1e-5),
    )


def lrn(
    x: Tensor,
    *,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 2.0,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """x * (k + alpha / size * the sum of x**2 over `size` neighbouring channels)**-beta.

    An even window reaches one channel further up than down, as in cuDNN and ONNX.
    """
    return call(Lrn(*_options("lrn", size, alpha, beta, k)), x, out=out, blend=blend)


def lrn_backward(
    y: Tensor,
    dy: Tensor,
    x: Tensor,
    *,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 2.0,
    out: Tensor = None,
    blend: Blend = None,
) -> Tensor:
    """The gradient of `lrn`, from its result y and its input x."""
    op = LrnBackward(*_options("lrn_backward", size, alpha, beta, k))
    return call(op, y, dy, x, out=out, blend=blend)
