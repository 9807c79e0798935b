"""The operators. Each works at once on arrays, and on `plait.Value`s while a function is traced.

Shapes are (N, C, spatial...) in any memory order. `out=` receives the result, and
`blend=(a, b)` makes it `a * result + b * out`.
"""

from plait.ops.activation import leaky_relu, leaky_relu_backward, relu, relu_backward
from plait.ops.arithmetic import add, divide, multiply, subtract
from plait.ops.batch_norm import Statistics, batch_norm, batch_norm_backward
from plait.ops.conv import (
    conv,
    conv_backward_bias,
    conv_backward_data,
    conv_backward_filter,
    linear,
)
from plait.ops.dropout import dropout, dropout_backward
from plait.ops.loss import cross_entropy, cross_entropy_backward
from plait.ops.matmul import matmul
from plait.ops.pool import (
    avg_pool,
    avg_pool_backward,
    global_avg_pool,
    max_pool,
    max_pool_backward,
)
from plait.ops.shape import cast, reshape, transpose

__all__ = [
    "Statistics",
    "add",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "cast",
    "conv",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_filter",
    "cross_entropy",
    "cross_entropy_backward",
    "divide",
    "dropout",
    "dropout_backward",
    "global_avg_pool",
    "leaky_relu",
    "leaky_relu_backward",
    "linear",
    "matmul",
    "max_pool",
    "max_pool_backward",
    "multiply",
    "relu",
    "relu_backward",
    "reshape",
    "subtract",
    "transpose",
]
