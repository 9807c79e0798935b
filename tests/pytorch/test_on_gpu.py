"""`torch.compile` on the GPU back end. In Triton's interpreter, its tensors are the host's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import plait
from plait.backends.cpu import program
from plait.core.errors import Unsupported
from plait.graph.nodes import Type
from plait.graph.trace import tracing
from plait.pytorch import tracer
from plait.pytorch.tensors import dtype_of
from plait.runtime import devices
from tests.pytorch.test_compile import Net, images, notices, strict


@pytest.fixture
def device(cuda, monkeypatch):
    monkeypatch.setattr(program.Program, "__init__", None)  # Nothing may run on the CPU.
    return devices.resolve("test", "cuda").place


def test_training_follows_pytorch_before_and_after_the_launches_become_graphs(device):
    ours, found = Net().double().to(device), []
    theirs, labels = copy.deepcopy(ours), torch.arange(4, device=device) % 3
    for model, call in (ours, strict(ours)), (theirs, theirs):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            x = images(seed=step).to(device, memory_format=torch.channels_last).requires_grad_()
            optimizer.zero_grad()
            (loss := F.cross_entropy(call(x), labels)).backward(retain_graph=not step)
            loss.backward() if not step else None
            optimizer.step()
        with torch.inference_mode():
            model.eval()
            found.append((call(x), x.grad, model.state_dict()))
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-11)


def test_constants_dropout_empty_tensors_and_bad_indices(device):
    def function(x, places):
        steps = torch.arange(4, device=x.device) + torch.tensor([1.0, 0, 0, 2], device=x.device)
        return F.dropout(x * steps, 0.5), F.embedding(places, x), x[:0] * 2

    x, places = torch.ones(50, 4, device=device, requires_grad=True), torch.tensor([3, 7])
    fast, runs = strict(function), []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        runs.append(fast(x, places.to(device)))
    (dropped, rows, empty), again, other = runs
    assert {y.device for y in runs[0]} == {device}
    assert (rows.tolist(), empty.shape) == ([[1] * 4] * 2, (0, 4))
    assert dropped.amax(0).tolist() == [2, 2, 4, 10]
    assert torch.equal(dropped, again[0])
    assert not torch.equal(dropped, other[0])
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped)
    with pytest.raises(plait.InvalidArgument, match="is 70"):
        fast(x, places.to(device) * 10)


def test_autocast_is_the_devices_own(device):
    model, x = nn.Linear(32, 32).to(device), torch.randn(16, 32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = strict(model)(x), model(x)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.02)


@pytest.mark.real_gpu
def test_pytorch_moves_tensors_between_devices(caplog):
    def function(x):
        return ((x + 1).cuda() * torch.tensor(2.0)).relu().cpu() - x

    x = torch.randn(5)
    torch.testing.assert_close(torch.compile(function, backend="plait")(x), function(x))
    assert all("on both" in text for text in notices(caplog))


# Each takes maps of 16 bits, float32 filters, float32 numbers for the channels, and labels.
CALLS = [
    lambda x, w, c, labels: F.batch_norm(F.conv2d(x.float(), w), None, None, c, c, training=True),
    lambda x, w, c, labels: F.dropout(x, 0.5).softmax(1),
    lambda x, w, c, labels: F.cross_entropy(x, labels, label_smoothing=0.1),
    lambda x, w, c, labels: F.cross_entropy(x, labels, c, reduction="sum"),
    lambda x, w, c, labels: x.square(),
    lambda x, w, c, labels: F.interpolate(x, scale_factor=2, mode="bilinear"),
    lambda x, w, c, labels: torch.linalg.matmul(x, x.float()),
    lambda x, w, c, labels: torch.tensordot(w, w, 1),
    lambda x, w, c, labels: F.normalize(x) + F.layer_norm(x, (8,)),
    lambda x, w, c, labels: x.masked_fill(x > 0, torch.tensor(2.0)),
    lambda x, w, c, labels: F.scaled_dot_product_attention(x, x, x),
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("place", [torch.device("cuda", 0), torch.device("cpu")], ids=str)
def test_stand_ins_get_the_types_and_strides_that_autocast_gives(monkeypatch, place, call):
    """They and fake tensors have no memory, so this needs no GPU."""
    monkeypatch.setattr(tracer, "gpu_for", lambda device: None)
    half = torch.get_autocast_dtype(place.type)
    kinds = ((2, 4, 8, 8), half), ((4,) * 4, torch.float), (4, torch.float), ((2, 8, 8), torch.long)
    torch.set_autocast_enabled(place.type, True)  # `torch.autocast` would look for the GPU.
    try:
        with torch._subclasses.FakeTensorMode():
            given = [torch.empty(shape, dtype=dtype, device=place) for shape, dtype in kinds]
            theirs = call(*given)
        with tracing() as trace:
            own = tracer.Tracer(lambda: {"seed": 0, "offset": 0}, differentiates=True, folds=True)
            values = (trace.input(Type(tuple(y.shape), dtype_of(y.dtype))) for y in given)
            inputs = list(map(own.stand_in, given, values))
            with own.translating():
                ours = call(*inputs)
            with pytest.raises(Unsupported, match="on both"):
                own.meet(torch.device("cuda", 1))
    finally:
        torch.set_autocast_enabled(place.type, False)
    assert (ours.dtype, ours.device, ours.stride()) == (theirs.dtype, place, theirs.stride())
