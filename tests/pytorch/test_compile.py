"""`torch.compile(backend="plait")` in the loops that people write, beside plain PyTorch."""

import copy
import gc
import os
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.utils.checkpoint import checkpoint

import plait
from benchmarks import zoo
from plait.backends.cpu import program
from plait.pytorch import pieces
from tests.support import configured


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.mix, self.again, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.again.weight = self.mix.weight

    def forward(self, x):
        y = F.relu(self.norm(self.conv(x)), inplace=True).mean((2, 3))
        y += self.mix(y.clone()).tanh()
        return self.head(self.again(y))


def strict(function):
    return torch.compile(function, backend="plait", options={"fallback": False})


def notices(caplog):
    return [text for logger, _, text in caplog.record_tuples if logger == "plait"]


def images(count=4, seed=0):
    return torch.randn(count, 3, 5, 5, generator=torch.Generator().manual_seed(seed)).double()


def assert_alike(loop, make=Net, compile=strict):
    """`loop(model, call)` gives the same results, state and gradients on both sides."""
    ours, found = zoo.unsettled(make()).double(), []
    theirs = copy.deepcopy(ours)
    for model, call in (ours, compile(ours)), (theirs, theirs):
        results = loop(model, call)
        found.append((results, model.state_dict(), [p.grad for p in model.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-11)


def test_training_with_accumulation_clipping_validation_and_a_short_last_batch():
    def loop(model, call):
        optimizer, seen = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3), []
        for step, count in enumerate([4, 4, 3, 4, 2, 1]):
            model.train()
            F.cross_entropy(call(images(count, step)), torch.arange(count) % 3).backward()
            if step % 2:
                seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
                optimizer.step()
                optimizer.zero_grad()
            model.eval()
            with torch.no_grad() if step % 2 else torch.inference_mode():
                seen.append(call(images()))
                assert not seen[-1].requires_grad
        return seen

    assert_alike(loop)


def test_two_forward_passes_frozen_parameters_and_input_gradients():
    def loop(model, call):
        model.conv.bias.requires_grad_(False)
        a, b = images(seed=1).requires_grad_(), images(seed=2).requires_grad_()
        (call(a) * call(b)).sum().backward()
        return a.grad, b.grad

    assert_alike(loop)


def test_new_weights_are_seen_however_they_are_written():
    def loop(model, call):
        seen, state = [], copy.deepcopy(model.eval().state_dict())
        with torch.no_grad():
            seen.append(call(images()))
            model.conv.weight.data.mul_(2)
            seen.append(call(images()))
            model.head.weight.data = model.head.weight.data.flip(0)
            seen.append(call(images()))
            model.load_state_dict(state)
            seen.append(call(images()))
        return seen

    assert_alike(loop)


def test_results_and_gradients_have_pytorchs_memory_order():
    def loop(model, call):
        plain = call(images())
        model.to(memory_format=torch.channels_last)
        y = call(images().contiguous(memory_format=torch.channels_last))
        y.square().sum().backward()
        return plain.view(-1), y, plain.stride(), y.stride(), model[0].weight.grad.stride()

    assert_alike(loop, lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU()))


def test_a_second_backward_pass_needs_retain_graph():
    def loop(model, call):
        y = call(images())
        y[:, 0].square().sum().backward(retain_graph=True)
        y[:, 1].square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            y.sum().backward()

    assert_alike(loop)


def test_an_unused_output_gives_no_gradient_and_spoils_none():
    class Two(Net):
        def forward(self, x):
            y = self.conv(x).mean((2, 3))
            return self.head(y), self.mix((y * 0).sqrt()), y.argmax(1), y.detach()

    def loop(model, call):
        for _ in range(2):
            outputs = call(images())
            outputs[0].sum().backward()
        return outputs, [y.requires_grad for y in outputs]

    assert_alike(loop, Two)


def test_an_output_that_the_model_goes_on_to_use_gets_its_whole_gradient():
    class Featuring(Net):
        def forward(self, x):
            maps = self.conv(x)
            return maps, self.head(maps.tanh().mean((2, 3)))

    def loop(model, call):
        maps, logits = call(images())
        return torch.autograd.grad(logits.square().sum() + maps.sum(), maps)

    assert_alike(loop, Featuring)


def test_writes_reach_inputs_and_every_view():
    class Writing(Net):
        def forward(self, x, total):
            y = self.conv(x)
            flat, (low, high) = y.flatten(1), (y[:, :2], y[:, 2:])
            low.mul_(3)
            y.transpose(1, 3)[:, 1::2] = high.sum()
            y.detach()[0].add_(1)
            y[y > 2] = 0.5
            total += flat.sum(1)
            return y, y.flatten(1), x[0], total

    def loop(model, call):
        x, total = images(), torch.zeros(4).double()
        y, flat, first, same = call(x, total)
        assert same is total
        assert (first.data_ptr(), flat.data_ptr()) == (x.data_ptr(), y.data_ptr())
        y += 1
        (flat.square().sum() + total.sum()).backward()
        return flat, total

    assert_alike(loop, Writing)


def test_inputs_that_share_memory_see_each_others_writes(caplog):
    def add(a, b):
        a.add_(1)
        return b * 2

    x, call = torch.zeros(6), torch.compile(add, backend="plait")
    assert call(x[:3], x[3:]).tolist() == [0, 0, 0]
    assert not notices(caplog)
    assert call(x[:3], x[2:5]).tolist() == [4, 0, 0]


def test_a_change_of_strides_in_place_reaches_a_tensor_that_pytorch_made():
    def turn(x):
        y = torch.lgamma(x)
        y.transpose_(2, 3)
        return y

    torch.testing.assert_close(torch.compile(turn, backend="plait")(images()), turn(images()))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_an_input_that_is_overwritten_passes_no_gradient():
    weight = torch.tensor([-1.0, 2.0], requires_grad=True)
    strict(lambda x: x.gt_(0))(x := weight * 1)
    (x * weight).sum().backward()
    assert weight.grad.tolist() == [0, 1]


def test_a_forward_pass_is_freed_without_a_backward_pass():
    x = images()
    y = strict(nn.Conv2d(3, 3, 1).double())(x)
    x += y
    run = weakref.ref(y.grad_fn.run)
    del x, y
    gc.collect()
    assert run() is None


def test_a_tensors_hook_gets_the_gradients_of_earlier_uses_too():
    def hooked(x):
        y = x * 5
        z = y * 2
        y.register_hook(lambda grad: -grad)
        return z + y

    torch.compile(hooked, backend="plait")(x := torch.ones((), requires_grad=True)).backward()
    assert x.grad == -15


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it.
def test_graph_breaks_grad_modes_and_checkpointing():
    class Broken(Net):
        def forward(self, x):
            y = self.conv(x)
            with torch.no_grad():
                scale = y.abs().mean()
                y.clamp_(-1, 1)
            if y.sum() > -1e9:
                y = checkpoint(lambda y: (y * scale).sin(), y, use_reentrant=False)
            return self.head(self.norm(y).amax((2, 3)))

    assert_alike(lambda model, call: call(images()).square().sum().backward(), Broken)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


class Odd(Net):
    def forward(self, x):
        y = torch.lgamma(self.conv(x).square() + 1)
        y = Reversed.apply(self.norm(torch.lgamma(y.square() + 1)))
        return self.head(y[:, :, 0, 0])


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
def test_what_plait_lacks_runs_in_pytorch_with_one_notice_each(caplog):
    def loop(model, call):
        for count in 4, 3:
            call(images(count)).square().sum().backward()

    assert_alike(loop, Odd, lambda model: torch.compile(model, backend="plait"))
    assert len(notices(caplog)) == 2
    assert "aten.lgamma" in notices(caplog)[0]
    assert "autograd.Function" in notices(caplog)[1]
    with pytest.raises(plait.Unsupported, match=r"aten\.lgamma, and fallback is off"):
        strict(Odd().double())(images())


def test_a_float_on_a_schedule_does_not_compile_the_model_at_every_step(caplog, monkeypatch):
    def leaky(x, slope):
        return F.leaky_relu(x.sin(), slope).cos()

    call, x = torch.compile(leaky, backend="plait"), images()
    for step in range(8):
        if step == 6:
            monkeypatch.setattr(pieces.CompiledGraph, "_made", None)
        torch.testing.assert_close(call(x, step / 10), leaky(x, step / 10))
    assert "leaky_relu (it takes a Python float that keeps changing)" in notices(caplog)[0]


def test_what_cannot_be_right_is_an_error():
    model, x = Net().double(), images().requires_grad_()
    with pytest.raises(plait.Unsupported, match="no second derivative"):
        torch.autograd.grad(strict(model)(x).sum(), x, create_graph=True)
    y = strict(model)(x)
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with pytest.raises(plait.InvalidArgument, match=r"indices\[1\] is 7"):
        strict(nn.Embedding(5, 2))(torch.tensor([1, 7]))
    with pytest.raises(Exception, match="no setting 'fast'"):
        torch.compile(torch.sin, backend="plait", options={"fast": True})(x)


def test_manual_seed_fixes_random_numbers_and_the_backward_pass_has_the_same():
    def draw(x):
        kept = F.dropout(x, 0.25), F.dropout2d(x, 0.25), x * x.new_empty(x.shape).bernoulli_(0.75)
        return torch.stack(
            [*kept, torch.rand_like(x), torch.randn_like(x), x.new_empty(x.shape).normal_(1, 2)]
        )

    call, x = strict(draw), torch.ones(50, 40, 2, 2, requires_grad=True)
    first, second = (torch.manual_seed(3), call(x))[1], call(x)
    assert torch.equal(first, (torch.manual_seed(3), call(x))[1])
    assert all(not torch.equal(a, b) for a, b in zip(first, second, strict=True))
    assert not torch.equal(first[0] > 0, first[2] > 0)
    assert torch.equal(first[1], first[1, :, :, :1, :1].expand_as(x))
    means, spreads = first.detach().flatten(1).mean(1), first.detach().flatten(1).std(1)
    assert means.tolist() == pytest.approx([1, 1, 0.75, 0.5, 0, 1], abs=0.07)
    assert spreads[3:].tolist() == pytest.approx([12**-0.5, 1, 2], rel=0.05)
    first[:3].sum().backward()
    torch.testing.assert_close(x.grad, first[:3].detach().sum(0))


def test_a_transformer_encoder_and_weight_norm_need_no_fallback():
    def make():
        layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(5, 4)), layer).eval()

    assert_alike(torch.no_grad()(lambda model, call: call(images()[0])), make)


def test_autocast_gives_pytorchs_types():
    model, x = Net(), images().float()
    with torch.autocast("cpu"):
        y, exact = strict(copy.deepcopy(model))(x), model(x)
    torch.testing.assert_close(y, exact, rtol=0.03, atol=0.01)


def test_autocast_reaches_the_bfloat16_instructions_in_all_three_passes(monkeypatch):
    model = nn.Sequential(nn.Conv2d(16, 16, 2), nn.GELU(), nn.Flatten(), nn.Linear(16 * 49, 16))
    x, found = torch.randn(16, 16, 8, 8, requires_grad=True), []
    calls, lower = [], program.lower
    monkeypatch.setattr(program, "lower", lambda *a: calls.append(lower(*a)) or calls[-1])
    with configured(target="avx512_bf16"):
        for call in strict(model), model:
            with torch.autocast("cpu"):
                y = call(x)
            found.append(torch.autograd.grad(y.float().square().sum(), [x, *model.parameters()]))
    products = [call.detail for own in calls for call in own if call.flops]
    assert len(products) == 6
    assert all(name.endswith("on vdpbf16ps") for name in products)
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).abs().max() <= 0.02 * theirs.abs().max()


def test_it_uses_pytorchs_threads_and_gives_the_same_bits_on_any_number():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)), torch.randn(8, 8, 40, 40)
    before, usual, found = threading.active_count(), torch.get_num_threads(), []
    try:
        for threads in 1, 3, 5:
            torch.set_num_threads(threads)
            y = strict(model)(x)
            assert y.grad_fn.run._passes._place.threads == threads
            found.append(torch.autograd.grad(y.sin().mul(x[..., 2:, 2:]).sum(), model[0].weight)[0])
    finally:
        torch.set_num_threads(usual)
    assert all(torch.equal(found[0], other) for other in found)
    assert threading.active_count() == before


DISTRIBUTED = """
    import copy, sys, torch
    from torch import nn, distributed
    from torch.nn.parallel import DistributedDataParallel as Parallel

    rank = int(sys.argv[1])
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = nn.Linear(6, 300), nn.BatchNorm1d(300), nn.Linear(300, 600), nn.Linear(600, 2)
    models = [nn.Sequential(*copy.deepcopy(layers)).double() for _ in range(3)]
    settings = {"backend": "plait", "options": {"fallback": False}}
    calls = [
        Parallel(models[0]),
        torch.compile(Parallel(models[1], bucket_cap_mb=1), **settings),
        Parallel(torch.compile(models[2], **settings)),
    ]
    for model, call in zip(models, calls):
        torch.manual_seed(rank)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            call(torch.randn(5, 6).double()).square().mean().backward()
            optimizer.step()
        exact = models[0].state_dict()
        torch.testing.assert_close(model.state_dict(), exact, rtol=1e-9, atol=1e-11)
    distributed.destroy_process_group()
"""


def test_distributed_data_parallel_in_a_program_that_does_not_import_plait(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(DISTRIBUTED)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, own, tmp_path / "meet"], env=environment) for own in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
