import numpy as np
import pytest
import torch

import plait
from plait import nn, optim
from plait.bench.twins import networks
from plait.models.registry import fitting_size
from plait.nn.parts import walk
from tests.support import WINOGRAD_TOLERANCE, configured, full, normal

# Float64 rounds at 1e-16, and long sums and dozens of batch norms magnify that to as much as 1e-12.
# This leaves room for other orders of summing, and is far below one rounding to float32, 6e-8.
TOLERANCE = 1e-9


def batches(count, size):
    data = plait.data.fashion_mnist_sample()
    return list(data.train.take(slice(count * size)).batches(size, data.preprocessing))


def randomize(model):
    """A fresh state would hide faults behind its zeros and ones."""
    for key, tensor in model.state_dict().items():
        if tensor.ndim > 1:  # At this scale, the input still counts in the last layer.
            bound = (6 / tensor[0].numel()) ** 0.5
            tensor.uniform_(-bound, bound)
        elif key.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.uniform_(-0.5, 0.5)
        else:
            tensor.random_(1, 100)


def twins(name, size=None):
    """PyTorch's model in float64 and ours in float32, with the same random state."""
    torch.manual_seed(0)
    options = {"size": size} if name == "vit_small" else {}
    theirs, ours = networks.create(name, **options), plait.models.create(name, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    randomize(theirs)
    ours.load_state_dict(theirs.state_dict())
    return theirs.double(), ours


def widen(model):
    """Makes a model float64 in place. Its parameters keep their orders in memory."""
    state = model.state_dict()
    for _, layer in [("", model), *walk(model)]:
        if isinstance(layer, nn.BatchNorm):
            wide = nn.BatchNorm(layer.weight.shape[0], dtype="float64")
            layer.running_mean, layer.running_var = wide.running_mean, wide.running_var
        for name, part in vars(layer).items() if isinstance(layer, nn.Module) else ():
            if isinstance(part, nn.Parameter):
                order = np.argsort(np.negative(part.value.strides), kind="stable").tolist()
                setattr(layer, name, nn.Parameter(np.zeros(part.shape), order=order))
    model.load_state_dict(state)


def stop_dropout(theirs, ours):
    """The two would draw different masks, so only their rates can be compared."""
    their_layers = [x for x in theirs.modules() if isinstance(x, torch.nn.Dropout)]
    our_layers = [x for _, x in walk(ours) if isinstance(x, nn.Dropout) and x.keep < 1]
    for their_layer, our_layer in zip(their_layers, our_layers, strict=True):
        assert our_layer.keep == 1 - their_layer.p
        their_layer.p, our_layer.keep = 0.0, 1.0


def assert_matches(what, actual, exact, tolerance=TOLERANCE, scale=None):
    """The scale is by default the largest exact value."""
    exact = exact.detach().numpy()
    assert np.shape(actual) == exact.shape, what
    error = np.abs(actual - exact).max() / (np.abs(exact).max() if scale is None else scale)
    assert error <= tolerance, f"{what} is off by {error:.3g} of its scale"


def test_ten_steps_of_small_follow_pytorch():
    theirs, ours = twins("small")
    widen(ours)
    stop_dropout(theirs, ours)
    net = plait.Network(ours, loss="cross_entropy", optimizer=optim.SGD(0.001, momentum=0.9))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.001, momentum=0.9)
    for x, labels in batches(10, 8):
        x = np.asarray(x, np.float64)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        assert_matches("the loss", net.step(x, labels), loss)
    for key, array in ours.state_dict().items():
        assert_matches(key, array, theirs.state_dict()[key])


def is_cancelled(name, key):
    """Whether it is a bias that a later batch norm takes out again.

    Its gradient is then mere rounding, and is judged on the scale of its layer's weight's. Only
    MobileNetV2 has any: each block's last bias meets nothing but sums and 1x1 convolutions first.
    """
    return name == "mobilenet_v2" and key.endswith((".conv.3.bias", "features.1.conv.2.bias"))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("resnet9", (2, 3, 16, 16)),
        ("resnet18", (2, 3, 33, 50)),
        ("autoencoder", (2, 3, 13, 17)),
        full("unet", (2, 3, 32, 32)),
        ("vit_small", (2, 3, 35, 50)),
        full("convnext_tiny", (2, 3, 35, 70)),
        full("small", (4, 1, 28, 28)),
        full("mobilenet_v2", (4, 3, 64, 64)),
        full("alexnet", (2, 3, 227, 227)),
        full("resnet34", (3, 3, 64, 64)),
        full("resnet50", (4, 3, 64, 64)),
        full("vgg16", (2, 3, 40, 40)),
    ],
)
def test_inference_and_a_step_match_pytorch(name, shape):
    (theirs, ours), narrow = twins(name, shape[2:]), normal(0, shape)
    x = narrow.astype(np.float64)
    with torch.no_grad():
        exact = theirs.eval()(torch.tensor(x))
    # Float32 takes other kernels, Winograd's among them.
    assert_matches("the float32 output", ours(narrow), exact, WINOGRAD_TOLERANCE)
    widen(ours)
    assert_matches("the output", ours(x), exact)

    stop_dropout(theirs, ours)
    exact = theirs.train()(torch.tensor(x))
    labels = np.random.default_rng(1).integers(exact.shape[1], size=(len(x), *exact.shape[2:]))
    loss = torch.nn.functional.cross_entropy(exact, torch.tensor(labels))
    loss.backward()
    rate = 2.0**40  # The step dwarfs the weights, so the gradients come back with all their digits.
    assert_matches("the loss", plait.Network(ours, optimizer=optim.SGD(rate)).step(x, labels), loss)

    after, parameters = ours.state_dict(), dict(theirs.named_parameters())
    assert list(ours.parameters()) == list(parameters)
    for key, buffer in theirs.named_buffers():
        assert_matches(key, after[key], buffer)
    for key, parameter in parameters.items():
        gradient, scale = (parameter.detach().numpy() - after[key]) / rate, None
        if is_cancelled(name, key):
            scale = parameters[key.removesuffix("bias") + "weight"].grad.abs().max().item()
            assert parameter.grad.abs().max() <= TOLERANCE * scale, key
        assert_matches(f"the gradient of {key}", gradient, parameter.grad, scale=scale)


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


@pytest.mark.full
@pytest.mark.parametrize("name", ["convnext_tiny", "vit_small"])
def test_modern_networks_have_the_same_bits_at_any_thread_count(name):
    found, x, labels = set(), normal(0, (3, 3, 64, 64)), np.arange(3)
    for threads in 1, 2, 7:
        with configured(threads=threads):
            plait.seed(0)
            model = plait.models.create(name, classes=3, size=64)
            net = plait.Network(model, optimizer=optim.SGD(0.01))
            losses = tuple(net.step(x, labels) for _ in range(2))
            assert f"threads: {threads}," in net.plan(x, labels).explain()
        found.add((losses, b"".join(array.tobytes() for array in model.state_dict().values())))
    assert len(found) == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "timms"), [("convnext_tiny", "convnext_tiny"), ("vit_small", "vit_small_patch16_224")]
)
def test_timm_has_the_same_state_and_outputs(name, timms):
    import timm  # It takes seconds, which the quick suite need not spend.

    torch.manual_seed(0)
    theirs, twin = timm.create_model(timms).eval(), networks.create(name).eval()
    ours, x = plait.models.create(name), normal(0, (1, 3, 224, 224))
    randomize(theirs)
    state = theirs.state_dict()
    for model in ours, twin:
        shapes = [(key, tuple(array.shape)) for key, array in model.state_dict().items()]
        assert shapes == [(key, tuple(tensor.shape)) for key, tensor in state.items()]
        model.load_state_dict(state)
    with torch.no_grad():
        assert torch.equal(twin(torch.tensor(x)), theirs(torch.tensor(x)))
        exact = theirs.double()(torch.tensor(x).double())
    assert_matches("the output", ours(x), exact, WINOGRAD_TOLERANCE)


def test_other_sizes_and_bad_requests():
    model = plait.models.create("small", classes=3, channels=2, size=(9, 13))
    assert model(normal(0, (4, 2, 9, 13))).shape == (4, 3)
    with pytest.raises(plait.InvalidArgument, match="'big'; it must be one of 'small', 'resnet9'"):
        plait.models.create("big")
    with pytest.raises(plait.InvalidArgument, match="images are 4x4; it needs at least 8x8"):
        plait.models.create("resnet9", size=4)


def test_a_transformer_says_which_sizes_it_takes(caplog):
    model = plait.models.create("vit_small", size=(20, 32))
    assert "the images are 20x32, and it sees only their top left 16x32" in caplog.text
    with pytest.raises(plait.InvalidArgument, match=r"of 16x32 images; .* size=\(32, 16\)"):
        model(normal(0, (1, 3, 32, 16)))
    assert fitting_size("vit_small", (20, 32)) == (32, 32)
    assert fitting_size("convnext_tiny", (20, 33)) == (32, 33)
