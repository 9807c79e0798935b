"""Comparing a layer with its twin in PyTorch, in float64."""

import numpy as np
import torch

from tests.support import assert_close, normal

WIDE = {"dtype": "float64"}


def assert_twins(ours, theirs, *inputs, call=None):
    """With the same random parameters, they give the same output and the same gradients.

    `call` takes the inputs as tensors and runs PyTorch's layer, if that needs other arguments.
    """
    torch.manual_seed(0)
    for parameter in theirs.double().parameters():
        torch.nn.init.uniform_(parameter, -1, 1)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    tensors = [x if x is None else torch.tensor(x, requires_grad=x.dtype == float) for x in inputs]
    exact = (call or theirs)(*tensors)
    assert_close(ours(*inputs), exact.detach())

    dy = normal(1, exact.shape, **WIDE)
    exact.backward(torch.tensor(dy))
    dx, found = ours.gradients(inputs, dy)
    for gradient, tensor in zip(dx, tensors, strict=True):
        if tensor is not None and tensor.requires_grad:
            assert_close(gradient, tensor.grad)
    assert list(found) == [name for name, _ in theirs.named_parameters()]
    for name, parameter in theirs.named_parameters():
        assert np.any(found[name]), name
        assert_close(found[name], parameter.grad)
