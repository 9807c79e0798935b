import numpy as np
import pytest
import torch

import plait
from benchmarks import torch_models
from plait import optim
from plait.nn.parts import walk
from tests.support import assert_close, configured, normal


def batches(count, size):
    data = plait.data.fashion_mnist_sample()
    return list(data.train.take(slice(count * size)).batches(size, data.preprocessing))


def follow(theirs, ours, steps, tolerance):
    ours.load_state_dict(theirs.state_dict())
    net = plait.Network(ours, loss="cross_entropy", optimizer=optim.SGD(0.01, momentum=0.9))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.01, momentum=0.9)
    for x, labels in steps:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        assert net.step(x, labels) == pytest.approx(loss.item(), rel=tolerance)


def test_ten_steps_of_small_follow_pytorchs_losses():
    torch.manual_seed(0)
    theirs, ours = torch_models.create("small"), plait.models.create("small")
    theirs[7].p, ours[7].keep = 0.0, 1.0
    follow(theirs, ours, batches(10, 128), 2e-3)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("resnet9", (4, 3, 16, 16)),
        ("resnet18", (3, 3, 65, 50)),
        ("autoencoder", (2, 3, 17, 21)),
        ("unet", (2, 3, 32, 32)),
        full("mobilenet_v2", (4, 3, 64, 64)),
        full("alexnet", (2, 3, 227, 227)),
        full("resnet34", (3, 3, 64, 64)),
        full("resnet50", (4, 3, 64, 64)),
        full("vgg16", (2, 3, 40, 40)),
    ],
)
def test_inference_and_a_step_match_pytorch(name, shape):
    torch.manual_seed(0)
    theirs, ours, x = torch_models.create(name), plait.models.create(name), normal(0, shape)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    before, wide = ours.state_dict(), torch.tensor(x).double()
    exact = theirs.double().eval()(wide).detach()
    assert_close(ours(x), exact, 1e-4)

    for _, part in walk(ours):
        if isinstance(part, plait.nn.Dropout):
            part.keep = 1.0
    for part in theirs.modules():
        part.train(not isinstance(part, torch.nn.Dropout))
    labels = np.indices((len(x), *exact.shape[2:])).sum(0) % 2
    loss = torch.nn.functional.cross_entropy(theirs(wide), torch.tensor(labels))
    loss.backward()
    assert plait.Network(ours, optimizer=optim.SGD(1024)).step(x, labels) == pytest.approx(
        loss.item(), rel=1e-3
    )
    # Rounding flips a few ReLUs and pooling winners, so gradients are compared by their norm.
    for key, parameter in theirs.named_parameters():
        gradient = (before[key] - ours.parameters()[key].value) / 1024
        error = np.linalg.norm(gradient - parameter.grad.numpy())
        assert error <= 0.05 * parameter.grad.norm() + 1e-4, key


@pytest.mark.parametrize(
    ("name", "size"),
    [("small", 128), ("resnet9", 8), full("resnet18", 16), full("mobilenet_v2", 16)],
)
def test_weights_after_ten_steps_have_the_same_bits_at_any_thread_count(name, size):
    found, steps = set(), batches(10, size)
    for threads in 1, 2, 3, 7:
        with configured(threads=threads):
            plait.seed(0)
            model = plait.models.create(name, channels=1)
            net = plait.Network(model, optimizer=optim.SGD(0.01, momentum=0.9))
            losses = tuple(net.step(*step) for step in steps)
            assert f"threads: {threads}," in net.plan(*steps[0]).explain()
        found.add((losses, b"".join(array.tobytes() for array in model.state_dict().values())))
    assert len(found) == 1


def test_other_sizes_and_bad_requests():
    model = plait.models.create("small", classes=3, channels=2, size=(9, 13))
    assert model(normal(0, (4, 2, 9, 13))).shape == (4, 3)
    with pytest.raises(plait.InvalidArgument, match="'big'; it must be one of 'small', 'resnet9'"):
        plait.models.create("big")
    with pytest.raises(plait.InvalidArgument, match="images are 4x4; it needs at least 8x8"):
        plait.models.create("resnet9", size=4)
