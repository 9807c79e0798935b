import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import plait
from benchmarks import zoo
from tests.pytorch.test_compile import Net, Odd, Reversed, images


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv = function, nn.Conv2d(3, 4, 3, stride=2)

    def forward(self, x):
        return self.function(x, self.conv(x))


def test_it_trains_as_pytorch_does_at_any_batch_size_and_the_weights_go_back():
    model = zoo.unsettled(Net()).double()
    model.conv.bias.requires_grad_(False)
    model.norm.momentum = None
    before = copy.deepcopy(model)
    module = plait.from_torch(model.eval(), images(1))
    assert not model.training
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    net, optimizer = (
        plait.Network(module, optimizer=plait.optim.SGD(0.1)),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    for count in 4, 1, 7:
        x, labels = images(count, count), torch.arange(count) % 3
        optimizer.zero_grad()
        (loss := F.cross_entropy(model.train()(x), labels)).backward()
        optimizer.step()
        assert net.step(x.numpy(), labels.numpy()) == pytest.approx(loss.item(), 1e-9)
    before.load_state_dict(plait.to_torch(module.state_dict()))
    torch.testing.assert_close(before.state_dict(), model.state_dict(), rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(module(x.numpy()), model.eval()(x).detach(), 1e-9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: F.interpolate(y, x.shape[2:], mode="bilinear"),
        lambda x, y: F.interpolate(y, scale_factor=1.5) * y.size(2) ** -0.5,
        lambda x, y: F.pad(y, [0, -y.shape[3] % 4, 0, x.size(2) - 2 * y.size(2) - 2]).flatten(2).mT,
        lambda x, y: y.view(len(y), -1) + torch.arange(y[0].numel()) + torch.zeros(y.shape[0], 1),
        lambda x, y: y.squeeze() if x.shape[0] > 1 else y.sum(),
    ],
)
def test_sizes_are_free(function):
    model = Function(function).double()
    module = plait.from_torch(model, torch.zeros(2, 3, 9, 9).double())
    for shape in (1, 3, 9, 9), (5, 3, 12, 17):
        x = torch.randn(shape).double()
        np.testing.assert_allclose(module(x.numpy()), model(x).detach(), 1e-9)


def test_a_size_at_which_the_code_would_branch_otherwise_is_refused():
    model = Function(lambda x, y: y * 2 if x.shape[2] > 10 else y)
    module = plait.from_torch(model, torch.zeros(2, 3, 9, 9))
    assert module(np.zeros((3, 3, 10, 30), np.float32)).shape == (3, 4, 4, 14)
    with pytest.raises(
        plait.InvalidArgument, match=r"\(2, 3, 9, 9\), and cannot take .*another path"
    ):
        module(np.zeros((2, 3, 11, 9), np.float32))


def test_dropout_acts_in_training_except_in_a_part_that_was_put_in_eval_mode():
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.9).eval()), np.ones((4, 500), np.float32)
    module = plait.from_torch(model, x)
    assert set(np.unique(module(x, training=True))) == {0, 2}
    np.testing.assert_array_equal(module(x), x)


def test_a_last_batch_of_one_trains_through_a_batch_norm_of_one_value():
    module = plait.from_torch(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), torch.zeros(4, 3))
    net = plait.Network(module, optimizer=plait.optim.SGD(0.1))
    assert np.isfinite(net.step(np.ones((1, 3), np.float32), np.zeros(1, np.int64)))
    assert all(np.isfinite(x).all() for x in module.state_dict().values())


def test_buffers_that_forward_writes_are_state():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)).double()
    module, x = plait.from_torch(model, torch.zeros(2, 3).double()), torch.randn(5, 3).double()
    with torch.no_grad():
        model.parametrizations.weight.original.add_(torch.randn(4, 3))
    module.load_state_dict(model.state_dict())
    plait.Network(module, optimizer=plait.optim.SGD(0.0)).step(x.numpy(), np.zeros(5, np.int64))
    model(x)
    torch.testing.assert_close(plait.to_torch(module.state_dict()), dict(model.state_dict()))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0).detach()
        return x - self.mean


@pytest.mark.parametrize(
    "layer", [Centred(), nn.BatchNorm1d(3).requires_grad_(False), nn.SyncBatchNorm(3)]
)
def test_running_statistics_are_pytorchs(layer):
    model, x = nn.Sequential(layer, nn.Linear(3, 2)), torch.randn(5, 3)
    net = plait.Network(module := plait.from_torch(model, x), optimizer=plait.optim.SGD(0.0))
    loss = F.cross_entropy(model(x), labels := torch.arange(5) % 2)
    assert net.step(x.numpy(), labels.numpy()) == pytest.approx(loss.item(), 1e-5)
    torch.testing.assert_close(plait.to_torch(module.state_dict()), dict(model.state_dict()))


def test_a_hook_on_a_parameter_is_refused():
    (model := nn.Linear(3, 2)).weight.register_hook(torch.neg)
    with pytest.raises(plait.Unsupported, match="weight has a hook"):
        plait.from_torch(model, torch.zeros(2, 3))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Odd(), r"cannot translate aten\.lgamma"),
        (Function(lambda x, y: Reversed.apply(y)), "ReversedBackward, an autograd.Function"),
        (Function(lambda x, y: y if y.sum() > 0 else -y), "depends on a tensor's values"),
        (Function(lambda x, y: (y.register_hook(torch.neg), y)[1]), "a hook"),
        (
            Function(lambda x, y: torch.from_numpy(y.detach().numpy())),
            "depends on a tensor's values",
        ),
        (Function(lambda x, y: sum(y[n] for n in range(len(y)))), "depends on the batch size"),
        (nn.LazyLinear(3), "no tensor with contents"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(model, message):
    with pytest.raises(plait.Unsupported, match=message):
        plait.from_torch(model, images().float())


def test_to_torch_keeps_every_type():
    state = {
        kind: torch.ones(2, 3).to(getattr(torch, kind)) for kind in ("bfloat16", "bool", "int64")
    }
    state["number"] = torch.tensor(0.5)
    torch.testing.assert_close(plait.to_torch(state), state)


def test_the_module_needs_no_pytorch(tmp_path):
    model, x = zoo.unsettled(Net()).eval(), images().float()
    data = plait.data.Dataset(
        plait.data.Split(x.numpy(), np.arange(4) % 3), classes=("a", "b", "c")
    )
    net = plait.Network(plait.from_torch(model, x), optimizer=plait.optim.SGD(0.1))
    plait.fit(net, data, epochs=1, batch_size=4, out=tmp_path, progress=False)
    program = (
        "import sys, numpy, plait; model = plait.load_checkpoint(sys.argv[1]).model();"
        "print(model(numpy.ones((1, 3, 7, 7), 'f')).tolist(), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert printed == f"{net.predict(np.ones((1, 3, 7, 7), 'f')).tolist()} False\n"
