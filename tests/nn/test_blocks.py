import numpy as np
import pytest
import torch

import plait
from plait import nn, optim
from tests.support import assert_close, kernels, normal

F = torch.nn.functional
SIZES = {  # For an odd kernel and for an even one.
    "Neutral": (lambda n: n, lambda n: n),
    "Compression": (lambda n: (n - 1) // 2 + 1, lambda n: n // 2),
    "Decompression": (lambda n: 2 * n - 1, lambda n: 2 * n),
}


def output_shape(block, shape):
    with plait.graph.trace.tracing():
        return block(np.zeros(shape, np.float32)).shape


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in SIZES), ("Neutral", {"transposed": True})]
)
def test_sizes_match_the_table(name, options):
    for kernel in [(f,) for f in range(1, 7)] + [(3, 2), (4, 5, 2)]:
        block = getattr(nn, name)(2, (3, 1, 2, 1), kernel, **options)
        for n in range(2, 12):
            sizes = [SIZES[name][1 - f % 2](n) for f in kernel]
            assert output_shape(block, (1, 2, *[n] * len(kernel))) == (1, 7, *sizes)


def peer_block(name, transposed, kernel, x, weights):
    if name in ("Vanilla", "Output"):
        y = getattr(F, f"conv{len(kernel)}d")(x, weights["weight"], weights["bias"], padding=1)
        return F.leaky_relu(y) if name == "Vanilla" else y
    stride, branches = 1 if name == "Neutral" else 2, []
    conv = getattr(F, f"conv{'_transpose' * (transposed or name == 'Decompression')}{len(kernel)}d")
    for i in range(3):
        d = [i + 1 if f % 2 else 2 * (i + 1) if stride == 1 else 2 * i + 1 for f in kernel]
        padding = [((f - 1) * e + f % 2) // 2 for f, e in zip(kernel, d, strict=True)]
        w, b = weights[f"convs.{i}.weight"], weights[f"convs.{i}.bias"]
        branches.append(conv(x, w, b, stride, padding, dilation=d))
    return F.leaky_relu(torch.cat(branches, 1))


@pytest.mark.parametrize("kernel", [(4,), (3, 3), (2, 3, 2)])
@pytest.mark.parametrize("name", [*SIZES, "Neutral transposed", "Vanilla", "Output"])
def test_each_block_follows_pytorch_over_several_steps(name, kernel):
    name, *transposed = name.split()
    options = {"transposed": True} if transposed else {} if name in SIZES else {"padding": 1}
    widths = (4, 2, 3) if name in SIZES else 5
    block = getattr(nn, name)(3, widths, kernel, dtype="float64", **options)
    weights = {k: torch.tensor(v, requires_grad=True) for k, v in block.state_dict().items()}
    net = plait.Network(block, loss="mse", optimizer=optim.SGD(0.5, momentum=0.9))
    optimizer = torch.optim.SGD(weights.values(), 0.5, momentum=0.9)
    for step in range(3):
        x = normal(step, (2, 3, *[6, 7, 5][: len(kernel)]), dtype="float64")
        y = peer_block(name, bool(transposed), kernel, torch.tensor(x), weights)
        target = normal(step + 9, y.shape, dtype="float64")
        optimizer.zero_grad()
        (loss := F.mse_loss(y, torch.tensor(target))).backward()
        optimizer.step()
        assert net.step(x, target) == pytest.approx(loss.item(), rel=1e-12)
    for key, array in block.state_dict().items():
        assert_close(array, weights[key].detach())


def test_each_branch_is_one_kernel_that_writes_into_the_concat():
    block, x = nn.Compression(16, (16, 16, 16), 3), normal(0, (2, 9, 9, 16)).transpose(0, 3, 1, 2)
    assert kernels(block, x) == [("conv", "add", "leaky_relu")] * 3


def test_activations_go_by_name_and_a_learned_one_covers_all_channels():
    x = normal(0, (2, 3, 8))
    plain = nn.Neutral(3, (2, 4), (3,), activation=None)
    y = plain(x)
    for activation, expected in [
        (("leaky_relu", 0.5), np.maximum(y, y / 2)),
        (nn.Tanh(), np.tanh(y)),
        (("prelu", 0.1), np.maximum(y, y / 10)),
    ]:
        block = nn.Neutral(3, (2, 4), (3,), activation=activation)
        block.load_state_dict(block.state_dict() | plain.state_dict())
        assert_close(block(x), expected)
    assert block.activation.weight.shape == (6,)


def test_an_offset_shifts_the_padding():
    assert output_shape(nn.Neutral(1, (1, 1), 3, offset=2), (1, 1, 5, 5)) == (1, 2, 7, 7)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Neutral(3, (4, 4), 3, offset=-4), r"branch 0 the padding \(-1, -1\)"),
        (lambda: nn.Compression(3, 8, 3), "channels is 8; it must list each branch's"),
        (lambda: nn.Compression(3, (8, 0), 3), "a branch's channels is 0"),
        (lambda: nn.Decompression(3, (8,), (3,) * 4), "number of spatial axes is 4"),
        (lambda: nn.Vanilla(3, 8, 3, activation="swish"), "activation is 'swish'"),
        (lambda: nn.Vanilla(3, 8, 3, activation=("tanh", 1)), "takes no option"),
    ],
)
def test_bad_blocks_are_refused(make, message):
    with pytest.raises(plait.InvalidArgument, match=message):
        make()
