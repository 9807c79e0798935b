"""PyTorch's exports of real networks, in small sizes."""

import warnings

import numpy as np
import pytest
import timm
import torch
import torchvision
from timm.models.byobnet import ByoBlockCfg, ByobNet, ByoModelCfg

import plait
from plait import optim
from tests.onnx.peer import run_in_onnxruntime
from tests.support import assert_close, normal

SIDE = 32
pytestmark = pytest.mark.full


def mobilevit():
    mixing = {"transformer_dim": 16, "transformer_depth": 1, "patch_size": 2}
    blocks = (
        ByoBlockCfg("bottle", 1, 16, 2, gs=1, br=2.0, block_kwargs={"bottle_in": True}),
        ByoBlockCfg("mobilevit", 1, 16, 1, block_kwargs=mixing),
    )
    sizes = ByoModelCfg(blocks, stem_chs=8, stem_type="3x3", stem_pool="", act_layer="silu")
    return ByobNet(sizes, num_classes=5)


NETWORKS = {
    "convnext": lambda: timm.models.ConvNeXt(num_classes=5, depths=[1] * 4, dims=[8, 16, 16, 24]),
    "vit": lambda: timm.models.VisionTransformer(
        SIDE, 8, num_classes=5, embed_dim=16, depth=2, num_heads=2
    ),
    "swin": lambda: timm.models.SwinTransformer(
        SIDE, 4, num_classes=5, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=2
    ),
    "mobilevit": mobilevit,
    "group_norm_resnet": lambda: timm.models.ResNet(
        timm.models.resnet.BasicBlock, [1] * 4, 5, channels=[64] * 4, norm_layer="groupnorm"
    ),
    "torchvision_vit": lambda: torchvision.models.VisionTransformer(
        SIDE, 8, 1, 2, 16, 32, num_classes=5
    ),
    "torchvision_swin": lambda: torchvision.models.SwinTransformer(
        [4, 4], 8, [2, 2], [2, 2], [2, 2], stochastic_depth_prob=0, num_classes=5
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
    ours, logits, labels = plait.onnx.load(path), theirs(torch.tensor(x)), np.arange(3)
    for count in declared or 2, 3:
        assert_close(ours(x[:count]), logits[:count].detach(), 1e-4)
    plait.onnx.save(ours, tmp_path / "again.onnx", x.shape[1:])
    assert_close(run_in_onnxruntime(tmp_path / "again.onnx", x)[0], logits.detach(), 1e-4)

    # Frozen batch norms keep to their running statistics, as PyTorch's do in evaluation.
    for layer, module in theirs.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            ours.freeze(f"{layer}.weight", f"{layer}.bias")
            module.requires_grad_(False)
    torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels)).backward()
    plait.Network(ours, optimizer=optim.SGD(1.0)).step(x, labels)
    after = ours.state_dict()
    trained = {key: p for key, p in theirs.named_parameters() if p.requires_grad}
    largest = max(p.grad.abs().max().item() for p in trained.values())
    for key, p in trained.items():
        moved = p.detach().numpy() - after[key]
        np.testing.assert_allclose(moved, p.grad, 0, 1e-4 * largest, err_msg=key)
