"""Layers and networks at the sizes that get the tuned kernels, beside PyTorch on the same GPU."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import plait
from plait import ops
from plait.backends.steps import timing
from plait.bench.contestant import plait_network
from plait.bench.twins import networks as twins
from plait.bench.workloads import LEARNING_RATE, WORKLOADS
from tests.cli.support import accuracy, command
from tests.support import with_gradients

pytestmark = pytest.mark.real_gpu
F = torch.nn.functional


def small_integers(*shape):
    values = torch.randint(-2, 3, shape, device="cuda").double()
    return values.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("images", "inputs", "side", "outputs", "taps", "stride", "groups"),
    [
        (32, 3, 224, 64, 7, 2, 1),
        (64, 64, 56, 64, 3, 1, 1),
        (64, 64, 56, 256, 1, 1, 1),
        (64, 128, 56, 128, 3, 2, 1),
        (128, 512, 7, 512, 3, 1, 1),
        (13, 96, 27, 200, 5, 1, 1),
        (16, 144, 56, 144, 3, 2, 144),
    ],
)
def test_all_passes_of_a_convolution_round_the_exact_sum(
    images, inputs, side, outputs, taps, stride, groups
):
    torch.manual_seed(0)
    x = small_integers(images, inputs, side, side).requires_grad_()
    w = small_integers(outputs, inputs // groups, taps, taps).requires_grad_()
    options = {"stride": stride, "padding": taps // 2, "groups": groups}
    dy = small_integers(*(y := F.conv2d(x, w, **options)).shape)
    exact = [own.detach().bfloat16() for own in (y, *torch.autograd.grad(y, (x, w), dy))]

    def function(x, w, dy):
        passes = with_gradients(lambda x, w: ops.conv(x, w, **options))(x, w, dy)
        return *passes, *ops.batch_norm_statistics(passes[0])

    arrays = [own.detach().bfloat16() for own in (x, w, dy)]
    *passes, mean, variance = map(torch.from_dlpack, plait.plan(function, *arrays)(*arrays))
    assert [torch.equal(a, b) for a, b in zip(passes, exact, strict=True)] == [True] * 3
    expected = torch.var_mean(exact[0].double(), (0, 2, 3), correction=0)
    torch.testing.assert_close((variance.double(), mean.double()), expected, rtol=1e-5, atol=1e-5)


def exact_and_rough_gradients(model, x, labels):
    for dtype in torch.float64, torch.float32:
        own = copy.deepcopy(model).to("cuda", dtype)
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
            y = own(torch.tensor(x, dtype=dtype, device="cuda"))
            F.cross_entropy(y, torch.tensor(labels, device="cuda")).backward()
        yield {name: p.grad.double().cpu().numpy() for name, p in own.named_parameters()}


@pytest.mark.parametrize(("name", "images"), [("resnet18", 64), ("resnet9", 64)])
def test_a_bfloat16_step_is_as_close_to_float64_as_pytorchs_and_repeats_its_bits(name, images):
    workload = WORKLOADS[name]._replace(shape=(images, *WORKLOADS[name].shape[1:]))
    torch.manual_seed(0)
    model, batch, ends = twins.create(name), workload.batch(), []
    start = {key: value.numpy() for key, value in model.state_dict().items()}
    for watch in nullcontext, timing:
        net = plait_network(workload, precision="bfloat16", device="cuda")
        net.load_state_dict(start)
        with watch():
            net.step(*batch)
            first = net.state_dict()
            losses = [net.step(*batch) for _ in range(5)]
        ends.append((losses, [x.tobytes() for x in net.state_dict().values()]))
    assert ends[0] == ends[1]
    exact, rough = exact_and_rough_gradients(model, *batch)
    for key, gradient in exact.items():
        ours = np.linalg.norm((start[key] - first[key]) / LEARNING_RATE - gradient)
        theirs = np.linalg.norm(rough[key] - gradient)
        assert ours <= 2 * theirs + 0.01 * np.linalg.norm(gradient), key


def test_the_demo_learns_and_saves_the_same_bytes_each_time(tmp_path):
    for name in "ab":
        done = command(
            "demo", "--device", "cuda", "--precision", "bfloat16", "--out", tmp_path / name
        )
        assert accuracy(done) >= 86
    first, second = (tmp_path / name / "last.safetensors" for name in "ab")
    assert first.read_bytes() == second.read_bytes()
