import json
import re
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

import plait
from plait.bench.twins import networks as twins
from plait.models.registry import ends_of
from tests.support import normal

HUB_ID = "timm/resnet18.a1_in1k"


def test_timms_resnet18_gives_pytorchs_logits_and_its_own_preprocessing():
    found, theirs = plait.load_pretrained(HUB_ID), twins.create("resnet18").eval()
    theirs.load_state_dict(
        safetensors.torch.load_file(hf_hub_download(HUB_ID, "model.safetensors"))
    )
    x = normal(0, (2, 3, 224, 224))
    np.testing.assert_allclose(found.model()(x), theirs(torch.tensor(x)).detach(), 0, 1e-3)
    assert found.preprocessing == plait.data.Preprocessing(
        (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), size=224, crop=0.95,
        interpolation="bicubic", white=1,
    )  # fmt: skip


@pytest.mark.parametrize("name", [n for n in plait.models.names() if n != "vgg16"])
def test_the_first_and_last_layers_are_the_ones_that_the_table_names(name):
    layers = [key.rpartition(".")[0] for key in plait.models.create(name).parameters()]
    layers = list(filter(None, layers))  # A transformer's tokens belong to no layer.
    assert ends_of(name) == (layers[0], layers[-1])


def in_timms_naming(name):
    """Its MobileNetV2 numbers blocks within stages, and names their layers."""
    stages = [(s, n) for s, depth in enumerate((1, 2, 3, 4, 3, 3, 1)) for n in range(depth)]
    if match := re.fullmatch(r"features\.(\d+)\.conv\.(.+)\.(\w+)", name):
        stage, n = stages[int(match[1]) - 1]
        ours = ["0.0", "0.1", "1.0", "1.1", "2", "3"] if stage else ["0.0", "0.1", "1", "2"]
        own = "conv_pw bn1 conv_dw bn2 conv_pwl bn3" if stage else "conv_dw bn1 conv_pw bn2"
        return f"blocks.{stage}.{n}.{own.split()[ours.index(match[2])]}.{match[3]}"
    layer, _, leaf = name.removeprefix("features.").rpartition(".")
    ends = {"0.0": "conv_stem", "0.1": "bn1", "18.0": "conv_head", "18.1": "bn2"}
    return f"{ends.get(layer, 'classifier')}.{leaf}"


@pytest.mark.parametrize(
    ("name", "rename"),
    [
        ("resnet34", "module.{}".format),
        ("mobilenet_v2", str),
        ("mobilenet_v2", in_timms_naming),
        pytest.param("resnet50", str, marks=pytest.mark.full),
        pytest.param("vgg16", str, marks=pytest.mark.full),
    ],
)
def test_a_file_tells_its_network_and_only_the_head_is_replaced(name, rename, tmp_path):
    state = {key: x.numpy() for key, x in twins.create(name).state_dict().items()}
    safetensors.numpy.save_file({rename(key): x for key, x in state.items()}, tmp_path / "w")
    found = plait.load_pretrained(tmp_path / "w")
    assert (found.name, found.preprocessing.crop) == (name, 0.875)
    ours = found.model(["a", "b", "c"], size=64).state_dict()
    changed = [key for key in state if not np.array_equal(ours[key], state[key])]
    assert [len(ours[key]) for key in changed] == [3, 3]


def test_weights_that_do_not_fit_are_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    state, path = plait.models.create("resnet18").state_dict(), tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"w": np.ones(1)}, path)
    with pytest.raises(plait.DataError, match="not named like torchvision's or timm's"):
        plait.load_pretrained(path)
    safetensors.numpy.save_file({k: x for k, x in state.items() if k != "bn1.bias"}, path)
    with pytest.raises(plait.DataError, match=r"does not fit resnet18: 'bn1\.bias' is missing"):
        plait.load_pretrained(tmp_path).model()
    with pytest.raises(plait.DataError, match="weights of resnet18, not of resnet50"):
        plait.load_pretrained(path, model="resnet50")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnetblur18"}))
    with pytest.raises(plait.DataError, match="it is timm's resnetblur18"):
        plait.load_pretrained(path)
    with pytest.raises(plait.DataError, match="there is no such run folder or file"):
        plait.load_pretrained("weights/typo.safetensors")
