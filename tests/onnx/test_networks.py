"""PyTorch's exports of real networks, in small sizes."""

import warnings

import numpy as np
import pytest
import torch
from torchvision import models
from torchvision.models.convnext import CNBlockConfig

import plait
from plait import optim
from tests.onnx.peer import run_in_onnxruntime
from tests.support import assert_close, normal

SIDE = 32
pytestmark = pytest.mark.full


NETWORKS = {
    "convnext": lambda: models.ConvNeXt(
        [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 2)], num_classes=5
    ),
    "vit": lambda: models.VisionTransformer(SIDE, 8, 2, 2, 16, 32, num_classes=5),
    "swin": lambda: models.SwinTransformer(
        [4, 4], 8, [2, 2], [2, 2], [3, 3], stochastic_depth_prob=0, num_classes=5
    ),
    "group_norm_resnet": lambda: models.ResNet(
        models.resnet.BasicBlock, [1] * 4, 5, norm_layer=lambda n: torch.nn.GroupNorm(4, n)
    ),
}


def randomised(name):
    torch.manual_seed(0)
    model = NETWORKS[name]().eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.ndim > 1 else 0.3)
    return model


@pytest.mark.parametrize(("declared", "opset"), [(1, 17), (2, 14), (None, 20)])
@pytest.mark.parametrize("name", NETWORKS)
def test_results_and_gradients_are_those_of_pytorch(name, declared, opset, tmp_path):
    theirs, x, path = randomised(name), normal(0, (3, 3, SIDE, SIDE)), tmp_path / "m.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            theirs, (torch.tensor(x[: declared or 2]),), path, input_names=["x"],
            opset_version=opset, dynamic_axes=None if declared else {"x": {0: "N"}},
            do_constant_folding=False, dynamo=False,
        )  # fmt: skip
    ours, labels = plait.onnx.load(path), np.arange(3)
    logits = theirs.double()(torch.tensor(x).double())
    for count in declared or 2, 3:
        assert_close(ours(x[:count]), logits[:count].detach(), 1e-4)
    plait.onnx.save(ours, tmp_path / "again.onnx", x.shape[1:])
    assert_close(run_in_onnxruntime(tmp_path / "again.onnx", x)[0], logits.detach(), 1e-4)

    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    plait.Network(ours, optimizer=optim.SGD(1.0)).step(x, labels)
    after = ours.state_dict()
    trained = dict(theirs.named_parameters())
    largest = max(p.grad.abs().max().item() for p in trained.values())
    for key, p in trained.items():
        moved = p.detach().numpy() - after[key]
        np.testing.assert_allclose(moved, p.grad, 0, 1e-4 * largest, err_msg=key)
