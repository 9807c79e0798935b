"""Every operator, with every option, is exported with Plait's results or refused by name.

A new operator, option or choice fails `test_no_option_is_left_out` until it has a case here.
"""

import inspect
import math
from collections import defaultdict

import numpy as np
import onnx
import pytest

import plait
from plait import nn, ops
from plait.core import options
from plait.graph import tree
from tests.onnx.peer import run_in_onnxruntime
from tests.support import normal

SAMPLE = (4, 6, 7)
FILTER, CHANNELS, ROW, PLANE = normal(1, (4, 4, 3, 2), (4,), (7,), (4, 7))
STATS = ops.Statistics(CHANNELS, CHANNELS**2)
SCALES, POINTS = 2.0 ** -np.arange(7, dtype="float32"), np.arange(0, 210, 30, dtype="uint8")
ACTIVATIONS = (
    "relu", ("clipped_relu", 0.5), ("leaky_relu", 0.3), ("elu", 2), ("gelu", "tanh"),
    "identity", "sigmoid", "tanh", "silu", "fast_gelu",
)  # fmt: skip
KINDS = "sum", "mean", "product", "nonzero_product", "l1", "l2", "min", "max", "abs_max"
RELATIONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"


def whole(x, dtype="int64"):
    """Small integers of both signs, with ties."""
    return (x * 4).astype("int64").astype(dtype)


def places(x, count):
    return whole(x * 9) % count


def spoiled(x):
    return ops.where(x > 0.4, math.nan, x)


def each(names, *inputs, **settings):
    return [getattr(ops, name)(*inputs, **settings) for name in names.split()]


def heads(x):
    return x, x[:, :2, :5] * 2, x[:, 2:, 1:, :3]


# The quick suite runs the first case of each family.
EXPORTED = {
    "pad": [
        lambda x: [ops.pad(x, ((2, 0), (1, 3)), mode=m) for m in ("reflect", "circular")],
        lambda x: [ops.pad(x, ((9, 1), 2), mode="replicate"), ops.pad(x, 1, value=2.5)],
        lambda x: [ops.pad(whole(x, "int8"), 1, value=-3), ops.pad(x > 0, 1, value=1)],
        lambda x: [ops.pad(x > 0, 1, mode="reflect"), ops.pad(x, 6, mode="circular")],
    ],
    "norms": [
        lambda x: ops.layer_norm(x, PLANE, -PLANE, (1, 3), eps=0.3),
        lambda x: [ops.layer_norm(x), ops.layer_norm(x, None, CHANNELS, 1)],
        lambda x: [ops.layer_norm(x, axis=(0, 2)), ops.rms_norm(x, axis=(0, 1))],
        lambda x: [ops.rms_norm(x, PLANE, (1, 3), eps=0.3), ops.rms_norm(x, ROW)],
        lambda x: [ops.group_norm(x, CHANNELS, -CHANNELS, groups=n, eps=0.3) for n in (1, 2, 4)],
        lambda x: [ops.group_norm(x[..., 0, 0], groups=n, eps=0.1) for n in (2, 4)],
        lambda x: [ops.instance_norm(x), ops.instance_norm(x, CHANNELS, -CHANNELS, eps=0.3)],
        lambda x: ops.batch_norm(
            x, CHANNELS, -CHANNELS, eps=0.3, stats=STATS, residual=x * x, activation="relu"
        )[0],
        lambda x: ops.batch_norm(x, CHANNELS, CHANNELS, stats=STATS, mode="spatial_persistent")[0],
        lambda x: ops.batch_norm(
            x[:, :, 0], PLANE, -PLANE, stats=(PLANE, PLANE**2), mode="per_activation"
        )[0],
        lambda x: [ops.lrn(x, size=n, alpha=0.5, beta=0.3, k=1.5) for n in (2, 3)],
    ],
    "softmax": [
        lambda x: ops.softmax(x, axis=(0, 2), algorithm="log"),
        lambda x: [ops.softmax(x, axis=axis) for axis in (0, -1, (2, 3), (1, 3), ())],
        lambda x: ops.softmax(x, mode="instance", algorithm="fast"),
    ],
    "attention": [
        lambda x: ops.attention(*heads(x), x[:, :1, :, :5] > 0.3, 0.7, True),
        lambda x: ops.attention(*heads(x), ops.where(x[..., :5] > 0.8, x[..., 2:], -math.inf)),
        lambda x: [ops.attention(x, x[:, :1], x), ops.attention(x, x, x, causal=True)],
        lambda x: [ops.attention(x[:, 0], PLANE, PLANE), ops.attention(PLANE, x, x, ROW[:6])],
        lambda x: ops.attention(*[x[:, 0, 0]] * 3, causal=True),
    ],
    "logic": [
        lambda x: ops.where(ops.logical_xor(x > 0, whole(x) != 2), x, 2),
        lambda x: each(" ".join(RELATIONS), spoiled(ops.floor(x)), ops.floor(ROW)),
        lambda x: each(" ".join(RELATIONS), x > 0, ROW > 0),
        lambda x: [*each("logical_and logical_or", whole(x), x > 1), ops.logical_not(whole(x))],
        lambda x: [*each("bitwise_and bitwise_or bitwise_xor", x > 0, ROW > 0), ~(x > 0)],
        lambda x: [*each("bitwise_and bitwise_or bitwise_xor", whole(x), -3), x.max(2)],
        lambda x: [ops.bitwise_not(whole(x, "uint8")), ops.where(x > 0, x > 1, x < -1)],
    ],
    "integers": [
        lambda x: each("floor_divide remainder", whole(x), whole(x[:, ::-1]) * 2 + 1),
        lambda x: each("add subtract multiply divide minimum maximum", whole(x * 9, "int8"), 100),
        lambda x: each("floor_divide remainder add", whole(x, "uint16"), 65000),
        lambda x: each("add multiply maximum", x > 0, ROW > 0),
        lambda x: each("minimum maximum", whole(x) * 2**30, 5),
        lambda x: [*each("negative absolute", whole(x, "uint32")), abs(whole(x)), abs(x > 0)],
        lambda x: [ops.power(whole(x, "int16"), 5), whole(x) + x],
    ],
    "casts": [
        lambda x: [ops.cast(spoiled(-x) * 2**30, "int32"), ops.cast(spoiled(-x) * 99, "int8")],
        lambda x: [(x * 2**62).astype(t) for t in ("uint8", "int16", "uint32", "int64")],
        lambda x: [ops.cast(ops.floor(x * 99) / 2, "uint8"), ops.cast(whole(x) * 99, "int8")],
        lambda x: [ops.cast(whole(x), t) for t in ("bool", "float16", "float64", "uint16")],
        lambda x: [(x.astype(t) * 1.1 + 3).astype("float32") for t in ("float16", "bfloat16")],
        lambda x: ops.softmax(ops.exp(x.astype("float64")) / 3).sum(2),
        lambda x: ops.unpack(ops.pack(ops.concat([whole(x, "int8")] * 8), 32)),
    ],
    "reductions": [
        lambda x: [ops.argmax(whole(x, "float32"), axis=2), x.argmin()],
        lambda x: [*each("argmax argmin", whole(x), axis=-1, keepdims=True), (x > 0).argmax(1)],
        lambda x: [ops.reduce(ops.floor(x * 2), k, axes=(1, 3), keepdims=True) for k in KINDS],
        lambda x: [ops.reduce(x, kind, axes=()) for kind in KINDS],
        lambda x: [ops.reduce(x > n, kind, axes=1) for n, kind in ((1, "any"), (-1, "all"))],
        lambda x: [ops.reduce(whole(x, "int8"), k, axes=2) for k in ("sum", "mean", "min", "max")],
        lambda x: [ops.reduce(x > 1, kind, axes=2) for kind in ("sum", "min", "max")],
        lambda x: [ops.reduce(whole(x) * 2**30, kind, axes=3) for kind in ("sum", "min", "max")],
        lambda x: [
            ops.reduce_positions(spoiled(x), kind, axes=(0, 2), keepdims=True, propagate_nan=False)
            for kind in KINDS[-3:]
        ],
        lambda x: [ops.reduce(spoiled(x), k, axes=3, propagate_nan=False) for k in KINDS[-3:]],
        lambda x: [
            ops.vector_norm(whole(x, "float32"), order=order, axes=(1, 2), keepdims=order > 0)
            for order in (0, 1, 2, 0.5, 3, 50, -1, math.inf, -math.inf)
        ],
        lambda x: [ops.vector_norm(x), x.std(1), ops.cumsum(x, axis=0), ops.cumsum(x > 0)],
    ],
    "top_k": [
        lambda x: ops.top_k(whole(x, "float32"), 3, axis=2, largest=False),
        lambda x: [ops.top_k(whole(x, "int8"), 7), ops.top_k(x > 0, 2), ops.top_k(x, 1, axis=0)],
    ],
    "indices": [
        lambda x: ops.scatter_add(x, places(x, 6)[:, :3, :, :5], x * 2, axis=2),
        lambda x: [ops.take(x, [[-1, 0], [2, 2]], axis=2), ops.take(x, places(x, 9) - 4)],
        lambda x: [ops.take(x, places(x[:, 0, 0], 1), axis=0), (x > 0)[:, [1, 3]]],
        lambda x: [ops.gather(x, places(x, 6)[:, :3, :, 2:], axis=2), ops.gather(x, places(x, 1))],
        lambda x: [ops.embedding(places(x, 4).astype("uint8"), PLANE, padding_index=1)],
        lambda x: ops.scatter_add(whole(x, "int8"), places(x, 4), whole(x * 9, "int8"), axis=1),
    ],
    "moves": [
        lambda x: ops.roll(x, (2, -9), axis=(0, 3)),
        lambda x: [ops.roll(x, 5), ops.roll(x > 0, 4, axis=1)],
        lambda x: [ops.broadcast_to(ROW, x.shape), ops.broadcast_to(x[:, :1], (2, *x.shape))],
        lambda x: [*ops.split(x, 3, axis=3), ops.concat([x, x[..., :2]], axis=3)],
        lambda x: [ops.transpose(x, (1, 3, 0, 2)), ops.reshape(x, (-1, 14)), x[:, ::-2, None]],
        lambda x: [ops.to_layout(x, layout) for layout in ("channels_first", "channels_last")],
        lambda x: [ops.slice(x, np.s_[..., 1]), ops.name(x, "x"), ops.stop_gradient(x)],
    ],
    "resizing": [
        lambda x: ops.resize(x, (9, 4), mode="bicubic"),
        lambda x: [
            ops.resize(y, size, mode=mode, align_corners=corners)
            for y, size in ((x, (1, 11)), (x[..., 0], 9), (x[:, None], 5))
            for mode in ("bilinear", "bicubic")
            for corners in (False, True)
        ],
        lambda x: [ops.resize(x, 9), *each("adaptive_avg_pool adaptive_max_pool", x, (4, 3))],
    ],
    "pooling": [
        lambda x: ops.max_pool(
            spoiled(x), 3, stride=2, padding=1, ceil_mode=True, propagate_nan=False
        ),
        lambda x: ops.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True, count_padding=True),
        lambda x: each("max_pool avg_pool", ops.pack(whole(x, "int8")), 2, packed=True),
        lambda x: ops.adaptive_max_pool(spoiled(x), (4, 3), propagate_nan=False),
        lambda x: [ops.global_max_pool(spoiled(x), propagate_nan=False), ops.global_avg_pool(x)],
    ],
    "functions": [
        lambda x: ops.sin(x) + ops.cos(x * 9) * ops.rsqrt(x * x + 1),
        lambda x: [*each("erf exp identity sigmoid tanh silu fast_gelu gelu", x), ops.floor(x)],
        lambda x: [*each("log sqrt", abs(x) + 1), ops.power(abs(x), ROW / 9), -x],
        lambda x: each("minimum maximum", spoiled(x), ROW, propagate_nan=False),
        lambda x: [ops.relu(spoiled(x), propagate_nan=False), ops.leaky_relu(x, slope=0.3)],
        lambda x: ops.clipped_relu(spoiled(x), ceiling=0.2, propagate_nan=False),
        lambda x: [ops.elu(x, coefficient=2), ops.gelu(x, approximate="tanh")],
        lambda x: [ops.prelu(x, CHANNELS), ops.threshold(x, CHANNELS, CHANNELS**2, -CHANNELS)],
    ],
    "quantised": [
        lambda x: ops.dequantize(ops.quantize(x, 1 / 64), 0.1),
        lambda x: ops.dequantize(
            ops.quantize(x, SCALES, POINTS, dtype="uint8", axis=-1), SCALES, POINTS, axis=3
        ),
        lambda x: [ops.quantize(x, 1 / 64), ops.dequantize(whole(x, "int32"), SCALES[:4])],
    ],
    "products": [
        lambda x: ops.linear(x, PLANE, CHANNELS),
        lambda x: ops.matmul(x, ROW),
        lambda x: [ops.conv(x, FILTER, math=mode) for mode in ("tensor_op", "allow_conversion")],
        lambda x: [ops.conv(x, FILTER, activation=name) for name in ACTIVATIONS],
        lambda x: ops.conv(
            x, FILTER[:, :2], CHANNELS, stride=2, padding=((1, 0), 2), dilation=2, groups=2,
            flip=True, math="strict",
        ),
        lambda x: ops.conv_transpose(
            x, FILTER[:, :2], CHANNELS, stride=2, padding=1, output_padding=1, dilation=2,
            groups=2, flip=True, math="strict", activation="relu",
        ),
    ],
}  # fmt: skip
REFUSED = [
    ("attention with keep=0.5", lambda x: ops.attention(x, x, x, keep=0.5, seed=1, offset=2)),
    ("gelu cannot be exported in float64", lambda x: ops.gelu(x.astype("float64"))),
    ("astype cannot be exported in uint64", lambda x: x.astype("uint64")),
    ("a slice depends", lambda x: x[:, len(x) % 3 :][:, :1]),
    ("quantized data cannot be exported in int16", lambda x: ops.quantize(x, 1, dtype="int16")),
    ("blend", lambda x: ops.relu(x, out=x, blend=(1, 2))),
    (
        "conv cannot be exported in int8",
        lambda x: ops.conv(
            ops.pack(whole(x, "int8")), FILTER.astype("int8"), scale=CHANNELS, dtype="uint8",
            packed=True,
        ),
    ),
    ("batch_norm", lambda x: ops.batch_norm(x, CHANNELS, CHANNELS)),
    ("batch_norm_statistics", lambda x: ops.batch_norm_statistics(x)),
    ("dropout", lambda x: ops.dropout(x, keep=0.5, seed=0)),
    ("space_to_batch", lambda x: ops.space_to_batch(x, 3)),
    ("batch_to_space", lambda x: ops.batch_to_space(x, x.shape)),
]  # fmt: skip
# They are for training, and have no rule. Nor have the operators of the backward pass.
OF_TRAINING = """
    batch_norm_statistics merge_statistics running_statistics dropout random_normal random_uniform
    binary_cross_entropy cross_entropy gan_loss huber mse swap space_to_batch batch_to_space
""".split()  # noqa: SIM905


def assert_same(found, expected):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def check(function, path, batches, *, imports):
    plait.onnx.save(model := nn.Apply(function), path, SAMPLE)
    onnx.checker.check_model(path, full_check=True)
    for x in (normal(batch, (batch, *SAMPLE)) for batch in batches):
        judged = [run_in_onnxruntime(path, x)]
        judged += [tree.leaves(plait.onnx.load(path)(x))] if imports else []
        for results in judged:
            for found, expected in zip(results, tree.leaves(model(x)), strict=True):
                assert_same(found, expected)


@pytest.mark.parametrize("family", EXPORTED)
def test_onnxruntime_gives_the_same(family, tmp_path):
    check(EXPORTED[family][0], tmp_path / "m.onnx", [3], imports=False)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "number"), [(name, n) for name, own in EXPORTED.items() for n in range(len(own))]
)
def test_onnxruntime_and_the_import_give_the_same(family, number, tmp_path):
    check(EXPORTED[family][number], tmp_path / "m.onnx", [1, 3], imports=True)


@pytest.mark.parametrize(("message", "function"), REFUSED)
def test_the_rest_is_refused_by_name(message, function, tmp_path):
    with pytest.raises(plait.Unsupported, match=message):
        plait.onnx.save(nn.Apply(function), tmp_path / "m.onnx", SAMPLE)


def test_no_option_is_left_out(monkeypatch, tmp_path):
    """Each parameter gets another value than its default, and each choice is made."""
    unused, offered, chosen = set(), defaultdict(set), defaultdict(set)

    def watched(name, function):
        parameters = inspect.signature(function).parameters
        unused.update((name, p) for p in parameters.keys() - {"out", "blend"})

        def call(*inputs, **settings):
            for p, value in (dict(zip(parameters, inputs, strict=False)) | settings).items():
                if repr(value) != repr(parameters[p].default):
                    unused.discard((name, p))
            return function(*inputs, **settings)

        return call

    def choice(who, name, value, choices, real=options.choice):
        offered[name, *choices].update(choices)
        chosen[name, *choices].add(value)
        return real(who, name, value, choices)

    for name in set(ops.__all__) - set(OF_TRAINING):
        if name.islower() and "backward" not in name:
            monkeypatch.setattr(ops, name, watched(name, getattr(ops, name)))
    monkeypatch.setattr(options, "choice", choice)
    for function in (function for family in EXPORTED.values() for function in family):
        plait.onnx.save(nn.Apply(function), tmp_path / "m.onnx", SAMPLE)
    for message, function in REFUSED:
        test_the_rest_is_refused_by_name(message, function, tmp_path)
    assert not unused
    assert chosen == offered
