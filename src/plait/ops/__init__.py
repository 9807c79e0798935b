"""The operators. Each works at once on arrays, and on `plait.Value`s while a function is traced.

Shapes are (N, C, spatial...) in any memory order. `out=` receives the result, and
`blend=(a, b)` makes it `a * result + b * out`.
"""

from plait.graph.vocabulary import word as _word
from plait.ops.activation import (
    clipped_relu,
    clipped_relu_backward,
    elu,
    elu_backward,
    fast_gelu,
    fast_gelu_backward,
    gelu,
    gelu_backward,
    identity,
    leaky_relu,
    leaky_relu_backward,
    relu,
    relu_backward,
    sigmoid,
    sigmoid_backward,
    silu,
    silu_backward,
    tanh,
    tanh_backward,
)
from plait.ops.arithmetic import add, divide, maximum, minimum, multiply, negative, subtract
from plait.ops.attention import attention, attention_backward
from plait.ops.batch_norm import Statistics, batch_norm, batch_norm_backward
from plait.ops.batch_norm_parts import (
    GradientSums,
    batch_norm_backward_data,
    batch_norm_backward_statistics,
    batch_norm_statistics,
    merge_statistics,
    running_statistics,
)
from plait.ops.borders import pad, roll
from plait.ops.conv import (
    conv,
    conv_backward_bias,
    conv_backward_data,
    conv_backward_filter,
    conv_transpose,
    conv_transpose_backward_data,
    conv_transpose_backward_filter,
    linear,
)
from plait.ops.cross_entropy import cross_entropy, cross_entropy_backward
from plait.ops.cumsum import cumsum
from plait.ops.dropout import dropout, dropout_backward
from plait.ops.elementary import absolute, cos, erf, exp, floor, log, power, rsqrt, sin, sqrt
from plait.ops.group_norm import (
    group_norm,
    group_norm_backward,
    instance_norm,
    instance_norm_backward,
)
from plait.ops.indexing import embedding, gather, scatter_add, take
from plait.ops.integers import floor_divide, remainder
from plait.ops.layer_norm import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from plait.ops.learned import prelu, prelu_backward, threshold, threshold_backward
from plait.ops.logic import (
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    where,
)
from plait.ops.loss import (
    binary_cross_entropy,
    binary_cross_entropy_backward,
    gan_loss,
    gan_loss_backward,
    huber,
    huber_backward,
    mse,
    mse_backward,
)
from plait.ops.lrn import lrn, lrn_backward
from plait.ops.marks import name, stop_gradient
from plait.ops.matmul import matmul, matmul_backward
from plait.ops.packed import pack, unpack
from plait.ops.pieces import concat, slice, slice_backward, split, swap
from plait.ops.pool import avg_pool, avg_pool_backward, global_avg_pool, max_pool, max_pool_backward
from plait.ops.quantized import dequantize, quantize
from plait.ops.random import random_normal, random_uniform
from plait.ops.reduce import argmax, argmin, reduce, reduce_backward, reduce_positions
from plait.ops.resample import (
    adaptive_avg_pool,
    adaptive_avg_pool_backward,
    adaptive_max_pool,
    adaptive_max_pool_backward,
    global_max_pool,
    resize,
    resize_backward,
)
from plait.ops.shape import broadcast_to, cast, reshape, to_layout, transpose
from plait.ops.softmax import softmax, softmax_backward
from plait.ops.tiles import batch_to_space, space_to_batch
from plait.ops.top_k import top_k
from plait.ops.vector_norm import vector_norm

__all__ = [
    "GradientSums",
    "Statistics",
    "absolute",
    "adaptive_avg_pool",
    "adaptive_avg_pool_backward",
    "adaptive_max_pool",
    "adaptive_max_pool_backward",
    "add",
    "argmax",
    "argmin",
    "attention",
    "attention_backward",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_backward_data",
    "batch_norm_backward_statistics",
    "batch_norm_statistics",
    "batch_to_space",
    "binary_cross_entropy",
    "binary_cross_entropy_backward",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_to",
    "cast",
    "clipped_relu",
    "clipped_relu_backward",
    "concat",
    "conv",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_filter",
    "conv_transpose",
    "conv_transpose_backward_data",
    "conv_transpose_backward_filter",
    "cos",
    "cross_entropy",
    "cross_entropy_backward",
    "cumsum",
    "dequantize",
    "divide",
    "dropout",
    "dropout_backward",
    "elu",
    "elu_backward",
    "embedding",
    "equal",
    "erf",
    "exp",
    "fast_gelu",
    "fast_gelu_backward",
    "floor",
    "floor_divide",
    "gan_loss",
    "gan_loss_backward",
    "gather",
    "gelu",
    "gelu_backward",
    "global_avg_pool",
    "global_max_pool",
    "greater",
    "greater_equal",
    "group_norm",
    "group_norm_backward",
    "huber",
    "huber_backward",
    "identity",
    "instance_norm",
    "instance_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "leaky_relu",
    "leaky_relu_backward",
    "less",
    "less_equal",
    "linear",
    "log",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lrn",
    "lrn_backward",
    "matmul",
    "matmul_backward",
    "max_pool",
    "max_pool_backward",
    "maximum",
    "merge_statistics",
    "minimum",
    "mse",
    "mse_backward",
    "multiply",
    "name",
    "negative",
    "not_equal",
    "pack",
    "pad",
    "power",
    "prelu",
    "prelu_backward",
    "quantize",
    "random_normal",
    "random_uniform",
    "reduce",
    "reduce_backward",
    "reduce_positions",
    "relu",
    "relu_backward",
    "remainder",
    "reshape",
    "resize",
    "resize_backward",
    "rms_norm",
    "rms_norm_backward",
    "roll",
    "rsqrt",
    "running_statistics",
    "scatter_add",
    "sigmoid",
    "sigmoid_backward",
    "silu",
    "silu_backward",
    "sin",
    "slice",
    "slice_backward",
    "softmax",
    "softmax_backward",
    "space_to_batch",
    "split",
    "sqrt",
    "stop_gradient",
    "subtract",
    "swap",
    "take",
    "tanh",
    "tanh_backward",
    "threshold",
    "threshold_backward",
    "to_layout",
    "top_k",
    "transpose",
    "unpack",
    "vector_norm",
    "where",
]

# Each operator is a word of the vocabulary that checkpoints store models in.
globals().update({name: _word(globals()[name]) for name in __all__ if name.islower()})
