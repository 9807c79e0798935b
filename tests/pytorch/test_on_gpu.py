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


def test_stand_ins_for_a_gpus_tensors_get_its_autocast_and_stay_on_it(monkeypatch):
    """They have no memory, so this much needs no GPU."""
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(tracer, "gpu_for", lambda device: None)
    with torch._subclasses.FakeTensorMode():
        given = [torch.empty(shape, device=gpu) for shape in ((2, 3, 8, 8), (4, 3, 3, 3), 4)]
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would look for the GPU.
    try:
        with tracing() as trace:
            own = tracer.Tracer(dict, differentiates=True, folds=True)
            x, w, scale = (
                own.stand_in(y, trace.input(Type(tuple(y.shape), dtype_of(y.dtype)))) for y in given
            )
            with own.translating():
                maps = F.batch_norm(F.conv2d(x, w), None, None, scale, scale, training=True)
                heads = F.scaled_dot_product_attention(maps, maps, maps)
                chances = F.dropout(heads, 0.0).softmax(1)
                with pytest.raises(Unsupported, match="on both cuda:0 and cpu"):
                    torch.ones(3)
    finally:
        torch.set_autocast_enabled("cuda", False)
    found = [(y.dtype, y.device) for y in (maps, heads, chances)]
    assert found == [(torch.float16, gpu), (torch.float16, gpu), (torch.float32, gpu)]
