import numpy as np
import pytest
import torch

import plait
from benchmarks import torch_models
from plait import optim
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


def test_resnet9_follows_pytorchs_losses():
    torch.manual_seed(0)
    steps = [(normal(n, (16, 3, 32, 32)), np.arange(16) % 10) for n in range(3)]
    follow(torch_models.create("resnet9"), plait.models.create("resnet9"), steps, 2e-3)


@pytest.mark.parametrize(
    ("name", "shape"), [("small", (3, 1, 28, 28)), ("resnet9", (3, 3, 32, 32))]
)
def test_inference_matches_pytorch(name, shape):
    theirs, ours, x = torch_models.create(name), plait.models.create(name), normal(0, shape)
    theirs(torch.tensor(x))  # Moves the running statistics.
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), theirs.eval().double()(torch.tensor(x).double()).detach(), 1e-4)


@pytest.mark.parametrize(("name", "size"), [("small", 128), ("resnet9", 8)])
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
