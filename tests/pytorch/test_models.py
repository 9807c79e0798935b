"""Real models through both doors, with every parameter and statistic random."""

import copy

import pytest
import torch

from benchmarks import zoo

pytestmark = pytest.mark.filterwarnings("ignore")
# In float32, the mean error against float64 is at most this many times PyTorch's own.
FLOAT32_MULTIPLE = 4


def prepared(name):
    model, usual = zoo.create(name)
    # At another size, these resize their positions in float32 whatever their own type.
    side = usual if name in ("test_vit", "transformers/Dinov2") else zoo.least_side(model, usual)
    model, x = zoo.unsettled(model).double(), torch.randn(2, 3, side, side).double()
    twin = copy.deepcopy(model)
    return model, x, zoo.pytorch_results(twin, twin, x)


@pytest.mark.parametrize(
    "name",
    ["test_vit", *(pytest.param(x, marks=pytest.mark.full) for x in zoo.TWENTY + zoo.OTHERS)],
)
def test_float64_results_are_pytorchs(name):
    model, x, exact = prepared(name)
    converted = zoo.converted_results(model, x)
    error, where = zoo.worst(zoo.compiled_results(model, x, fallback=False), exact)
    assert error < 1e-9, where
    # EdgeNeXt works out its positions in float32. Only `torch.compile` has PyTorch do that.
    error, where = zoo.worst(converted, exact)
    assert error < (1e-6 if name == "edgenext_xx_small" else 1e-9), where


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["resnet18", "efficientnet_b0", "convnext_atto", "vit_tiny_patch16_224"]
)
def test_float32_errs_little_more_than_pytorchs(name):
    model, x, exact = prepared(name)
    model, x = model.float(), x.float()
    twin = copy.deepcopy(model)
    ours = zoo.errors(zoo.compiled_results(model, x, fallback=False), exact)
    theirs = zoo.errors(zoo.pytorch_results(twin, twin, x), exact)
    assert sum(ours.values()) < FLOAT32_MULTIPLE * sum(theirs.values())
