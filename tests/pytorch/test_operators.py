"""PyTorch's own operator samples, through the translator. Each is right, or is refused."""

import functools
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

from plait.core.errors import Unsupported
from plait.pytorch import tracer
from plait.pytorch.stretch import StretchBuilder
from plait.pytorch.table import RULES

# These give random or uninitialised numbers, which `test_compile.py` covers.
RANDOM = {"rand", "rand_like", "randn", "randn_like", "bernoulli", "normal_functional"}
RANDOM |= {"dropout", "feature_dropout", "empty", "empty_like", "new_empty"}
# The tracer handles these, but no sample calls them by name.
UNSAMPLED = set()
QUICK = ["addmm", "amax", "clamp", "__getitem__", "nn.functional.batch_norm", "softmax", "unfold"]
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 4e-2}


@functools.cache
def database():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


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
    seen, by_rule = set(), tracer.Tracer._by_rule

    def noting(self, op, rule, *args, **kwargs):
        seen.add(op.overloadpacket.__name__.removesuffix("_"))
        return by_rule(self, op, rule, *args, **kwargs)

    monkeypatch.setattr(tracer.Tracer, "_by_rule", noting)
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
    for info in (own for own in database() if own.full_name in QUICK):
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
    for info in (own for own in database() if own.supports_dtype(dtype, "cpu")):
        try:
            compare(info, dtype, most, used, monkeypatch)
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "\n".join(failures)
    if dtype == torch.float64:
        assert RULES.keys() - used <= RANDOM | UNSAMPLED
