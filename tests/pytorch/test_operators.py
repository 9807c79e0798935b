"""PyTorch's own operator samples, through the translator. Each is right, or is refused."""

import functools
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F  # noqa: N812
from torch.utils import _pytree as pytree

from plait.core.errors import Unsupported
from plait.pytorch.stretch import StretchBuilder
from plait.pytorch.table import RULES, AtenRule

# These give random or uninitialised numbers, which `test_compile.py` covers.
RANDOM = {"rand", "rand_like", "randn", "randn_like", "bernoulli", "normal_functional"}
RANDOM |= {"dropout", "feature_dropout", "empty", "empty_like", "new_empty"}
QUICK = ["addmm", "amax", "clamp", "__getitem__", "nn.functional.batch_norm", "softmax", "unfold"]
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 4e-2}


@functools.cache
def database():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return [info for info in op_db if not info.name.startswith("jiterator")]


def encoded(x):
    """The weights are parts of x, which is (3, 6, 6)."""
    matrix, (a, b, c) = x[0], x[:, 0]
    first, norms = (x.flatten(0, 1), x[1, :3].flatten(), matrix, a), (a, b, b, c)
    return torch._transformer_encoder_layer_fwd(
        x, 6, 2, *first, True, True, 1e-3, *norms, x[1], b, x[2], c
    )


def own_samples():
    """For rules that PyTorch's samples miss, and for values at which a gradient jumps."""
    from torch.testing._internal.opinfo.core import SampleInput

    def info(name, function, make):
        def samples(device, dtype, requires_grad):
            return [SampleInput(make().double().requires_grad_(requires_grad))]

        fields = {"op": function, "sample_inputs": samples, "supports_autograd": True}
        return SimpleNamespace(full_name=name, **fields)

    aten, labels = torch.ops.aten, functools.partial(torch.tensor, [2, 0])
    on_maps = {
        "fold": lambda x: F.fold(
            F.unfold(x, 3, padding=1, stride=2), (6, 6), 3, padding=1, stride=2
        ),
        "max_pool3d": lambda x: F.max_pool3d(x[None], 2),
        "smooth cubic": lambda x: F.interpolate(x, (4, 9), mode="bicubic", antialias=True),
        "softmax": lambda x: aten._softmax(x, 1, False) + aten._log_softmax(x, 2, False),
        "copies": lambda x: aten.lift_fresh_copy(x.detach()) + aten.alias(aten.contiguous(x)),
        "masks": lambda x: x.clone().index_put_([~(x > 0) ^ (x > 1)], x.new_tensor(3.0)),
        "floor_divide": lambda x: x.detach().float() // 0.3,
        "one_hot": lambda x: (
            F.one_hot(labels(), 3) * x[:, :, 0, 0].scatter(1, labels()[:, None], 2)
        ),
        "nll": lambda x: aten.nll_loss(x[:, :, 0, 0], labels()),
        "nll2d": lambda x: aten.nll_loss2d(x[:, :, :1, :1], labels()[:, None, None]),
        "weight_norm": lambda x: (
            torch._weight_norm(x, x[:, :1, :1, :1].contiguous(), 0)
            + torch._weight_norm(x, x.sum(), -1)
        ),
        "arange": lambda x: x * torch.arange(0.6, 9, 1.5, dtype=torch.int64),
        "encoder layer": lambda x: encoded(x[0].detach()),
    }
    at_kinks = [
        F.relu,
        F.relu6,
        F.hardswish,
        F.hardsigmoid,
        F.hardtanh,
        F.leaky_relu,
        F.elu,
        F.celu,
    ]
    at_kinks += [F.selu, F.softplus, F.logsigmoid, F.mish, torch.abs, torch.amax, torch.min]
    at_kinks += [lambda x: x.clamp(0, 1), lambda x: x.clamp(min=0), lambda x: x.clamp_max(1)]
    at_kinks += [lambda x: x.clamp(x.flip(0), x.roll(1)), lambda x: x.clamp(min=x.flip(0))]
    at_kinks += [lambda x: x.clamp(max=x.flip(0)), lambda x: x.clamp(x.flip(0), x.flip(0))]
    at_kinks += [lambda x: x.clamp(1, 1), lambda x: x.clamp(3, 0), lambda x: x.clamp_min(x.flip(0))]
    at_kinks += [lambda x: x.maximum(x.flip(0)), lambda x: (x * 0).std(), lambda x: (x * 0).norm()]
    at_kinks += [lambda x: x**0.5, lambda x: x**0, lambda x: F.threshold(x, 1, 5), torch.round]
    kinks = functools.partial(torch.tensor, [-3, -3, -1, 0.5, 0, 1.5, 1, 3, 6, 20, 6, 0, 1, 20, 20])
    maps = functools.partial(torch.randn, 2, 3, 6, 6)
    found = [info(name, function, maps) for name, function in on_maps.items()]
    return found + [info(f"kink {n}", function, kinks) for n, function in enumerate(at_kinks)]


def copies(arguments, with_gradients):
    def copy(x):
        own = (
            x.detach().new_empty_strided(x.shape, x.stride())
            if is_dense(x)
            else torch.empty_like(x)
        )
        return own.copy_(x.detach()).requires_grad_(with_gradients and x.requires_grad)

    return pytree.tree_map_only(torch.Tensor, copy, arguments)


def is_dense(x):
    return x.layout == torch.strided and torch.ops.aten.is_non_overlapping_and_dense(x)


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def translated(function, args, kwargs):
    """None if the translator refuses, as `torch.compile` would then leave it to PyTorch."""
    try:
        with StretchBuilder() as builder:
            own_args, own_kwargs = builder.input((args, kwargs))
            with builder.tracer.translating():
                returned = function(*own_args, **own_kwargs)
            return builder.finished([returned])
    except (Unsupported, RuntimeError, TypeError):
        return None


def gradients(outputs, inputs):
    outputs, inputs = ([x for x in own if x.requires_grad] for own in (outputs, inputs))
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
    if not outputs or not inputs:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, materialize_grads=True)


def compare(info, dtype, most, used, monkeypatch):
    """Notes in `used` the rules of the samples that were compared."""
    seen, arguments = set(), AtenRule.arguments

    def noting(rule, op, given):
        seen.add(op.overloadpacket.__name__.removesuffix("_"))
        return arguments(rule, op, given)

    monkeypatch.setattr(AtenRule, "arguments", noting)
    differentiates = dtype == torch.float64 and info.supports_autograd
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiates))
    for sample in samples[:: -(-len(samples) // most) or 1]:
        given = (sample.input, *sample.args), sample.kwargs
        if not all(x.layout == torch.strided for x in tensors_in(given)):
            continue
        ours, theirs = copies(given, differentiates), copies(given, differentiates)
        seen.clear()
        stretch = translated(info.op, *ours)
        if stretch is None or stretch.passes._draws or seen & {"empty", "empty_like", "new_empty"}:
            continue
        (actual,), expected = stretch.run(tensors_in(ours)), info.op(*theirs[0], **theirs[1])
        close = functools.partial(
            torch.testing.assert_close,
            rtol=TOLERANCE.get(dtype, 1e-5),
            atol=TOLERANCE.get(dtype, 1e-5),
            equal_nan=True,
            msg=lambda text, sample=sample: f"{info.full_name} {sample.summary()}: {text}",
        )
        close(tensors_in(actual), tensors_in(expected))
        close(tensors_in(ours), tensors_in(theirs))
        if differentiates:
            pairs = (actual, ours), (expected, theirs)
            close(*(gradients(*map(tensors_in, pair)) for pair in pairs))
        used |= seen
    monkeypatch.undo()


@pytest.mark.filterwarnings("ignore")
def test_some_operators(monkeypatch):
    for info in [*own_samples()[::3], *(own for own in database() if own.full_name in QUICK)]:
        compare(info, torch.float64, 3, used := set(), monkeypatch)
        assert used, info.full_name


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dtype", "most"),
    [
        (torch.float64, 100),
        (torch.float32, 6),
        (torch.bfloat16, 3),
        (torch.int64, 6),
        (torch.bool, 3),
    ],
)
def test_every_operator(dtype, most, monkeypatch):
    used, failures = set(), []
    # PyTorch does not say where ties go, and only wide floats have none.
    unsure = () if dtype in (torch.float64, torch.float32) else ("sort", "argsort", "topk")
    own = own_samples() if dtype == torch.float64 else []
    for info in [*own, *(info for info in database() if info.supports_dtype(dtype, "cpu"))]:
        if info.full_name in unsure:
            continue
        try:
            compare(info, dtype, most, used, monkeypatch)
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "\n".join(failures)
    if dtype == torch.float64:
        assert RULES.keys() - used <= RANDOM
