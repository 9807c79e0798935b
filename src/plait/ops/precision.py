"""Mixed precision: the type that each operator's float inputs are converted to while tracing."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.dtypes import FLOAT32, HALVES, DType
from plait.graph.kinds import cast, wide
from plait.graph.nodes import Value

# Products take their two factors in 16 bits, and so make the 16-bit activations.
_PRODUCTS = {"conv", "conv_transpose", "linear", "matmul"}
# These get float32, since they can overflow float16 or need more precision.
_WIDE = {
    "exp", "log", "reduce", "softmax",
    "binary_cross_entropy", "cross_entropy", "gan_loss", "huber", "mse",
}  # fmt: skip
# These need one type, so where 16 and 32 bits meet, the wider wins.
_JOINS = {"add", "subtract", "multiply", "divide", "minimum", "maximum", "concat", "swap"}


@dataclass(frozen=True)
class MixedPrecision:
    """Casts an operator's inputs by the sets above. An unlisted operator keeps its data's type."""

    dtype: DType

    def __call__(self, name: str, inputs: Sequence[Value]) -> Sequence[Value]:
        if name in _PRODUCTS:
            factors = [cast(x, self.dtype) if x.dtype == FLOAT32 else x for x in inputs[:2]]
            return [*factors, *inputs[2:]]
        is_mixed = any(x.dtype == FLOAT32 and x.ndim for x in inputs)
        if name in _WIDE or (name in _JOINS and is_mixed):
            return [wide(x) for x in inputs]
        if name == "batch_norm" and inputs[0].dtype in HALVES:
            # A residual is the one input that has the data's shape.
            return [cast(x, inputs[0].dtype) if x.shape == inputs[0].shape else x for x in inputs]
        return inputs
