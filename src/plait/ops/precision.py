"""Mixed precision: the type that each operator's float inputs are converted to while tracing."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.dtypes import FLOAT32, HALVES, DType
from plait.graph.kinds import Narrow, cast, wide
from plait.graph.nodes import Value
from plait.graph.trace import record

# Products take their factors in 16 bits, and so make the 16-bit activations.
_FACTORS = {"conv": 2, "conv_transpose": 2, "linear": 2, "matmul": 2, "attention": 3}
# These get float32, since they can overflow float16 or need more precision.
_WIDE = {
    "cumsum", "exp", "log", "power", "reduce", "rsqrt", "softmax", "vector_norm",
    "binary_cross_entropy", "cross_entropy", "gan_loss", "huber", "mse",
}  # fmt: skip
# These need one type, so where 16 and 32 bits meet, the wider wins.
_JOINS = {"add", "subtract", "multiply", "divide", "minimum", "maximum", "concat", "swap"}
# So do these, and for them a float32 of shape () counts too.
_EXACT_JOINS = {
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "where", "scatter_add",
}  # fmt: skip


@dataclass(frozen=True)
class MixedPrecision:
    """Casts an operator's inputs by the sets above. An unlisted operator keeps its data's type."""

    dtype: DType

    def __call__(self, name: str, inputs: Sequence[Value]) -> Sequence[Value]:
        if count := _FACTORS.get(name):
            factors = [
                record(Narrow(self.dtype), x) if x.dtype == FLOAT32 else x for x in inputs[:count]
            ]
            return [*factors, *inputs[count:]]
        singles = [x for x in inputs if x.dtype == FLOAT32]
        is_mixed = any(x.ndim for x in singles) if name in _JOINS else bool(singles)
        if name in _WIDE or (is_mixed and name in _JOINS | _EXACT_JOINS):
            return [wide(x) for x in inputs]
        if name == "batch_norm" and inputs[0].dtype in HALVES:
            # A residual is the one input that has the data's shape.
            return [cast(x, inputs[0].dtype) if x.shape == inputs[0].shape else x for x in inputs]
        return inputs
