"""ConvNeXt and the vision transformer, from weights that timm has saved."""

import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

import plait
from plait.models import positions
from tests.models.test_models import randomize
from tests.support import WINOGRAD_TOLERANCE, assert_close, normal

VIT = "vit_small_patch16_224"


def saved_by_timm(folder, architecture, **arguments):
    """A model with random weights, whose files are in the folder."""
    import timm  # It takes seconds, which the quick suite need not spend.

    torch.manual_seed(0)
    model = timm.create_model(architecture, **arguments).eval()
    randomize(model)
    timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def assert_alike(ours, theirs, shape):
    x = normal(0, shape)
    with torch.no_grad():
        assert_close(ours(x), theirs.double()(torch.tensor(x).double()), WINOGRAD_TOLERANCE)


@pytest.mark.parametrize("new", [(24, 24), (2, 2), (1, 7), (20, 3), (5, 9), (9, 5)])
def test_positions_are_resized_by_pytorchs_antialiased_bicubic(new):
    table = normal(0, (1, 1 + 5 * 9, 4), dtype="float64")
    state = {"pos_embed": table}
    state |= positions.resized(state, (5 * 16, 9 * 16), [16 * side + 3 for side in new])
    grid = torch.tensor(table[:, 1:]).reshape(1, 5, 9, 4).permute(0, 3, 1, 2)
    exact = torch.nn.functional.interpolate(grid, new, mode="bicubic", antialias=True)
    assert_close(state["pos_embed"], np.hstack([table[:, :1], exact.flatten(2).mT]))


@pytest.mark.full
@pytest.mark.parametrize(
    ("architecture", "arguments", "size"),
    [
        ("convnext_tiny", {}, (224, 224)),
        ("convnext_tiny.fb_in22k_ft_in1k", {"in_chans": 1, "num_classes": 5}, (224, 224)),
        (VIT, {"drop_path_rate": 0.1}, (224, 224)),
        (VIT, {"in_chans": 4, "img_size": (32, 48)}, (32, 48)),
        ("vit_small_patch16_384", {}, (384, 384)),
        ("deit_small_patch16_224", {}, (224, 224)),
    ],
)
def test_timms_files_give_its_logits_and_preprocessing(architecture, arguments, size, tmp_path):
    theirs = saved_by_timm(tmp_path, architecture, **arguments)
    found, about = plait.load_pretrained(tmp_path), theirs.pretrained_cfg
    assert (found.preprocessing.size, found.preprocessing.crop) == (size, about["crop_pct"])
    assert np.mean(found.preprocessing.mean) == pytest.approx(np.mean(about["mean"]))
    assert_alike(found.model(), theirs, (1, arguments.get("in_chans", 3), *size))

    before, after = theirs.state_dict(), found.model(["a", "b", "c"]).state_dict()
    changed = [key for key in before if not np.array_equal(after[key], before[key])]
    assert [len(after[key]) for key in changed] == [3, 3]


@pytest.mark.full
@pytest.mark.parametrize("size", [(32, 48), (256, 160)])
def test_a_transformer_for_another_size_gives_timms_logits(size, tmp_path):
    theirs = saved_by_timm(tmp_path, VIT)
    theirs.set_input_size(size)
    assert_alike(plait.load_pretrained(tmp_path).model(size=size), theirs, (1, 3, *size))


@pytest.mark.full
@pytest.mark.parametrize(
    ("architecture", "arguments", "message"),
    [
        (VIT, {"num_heads": 12}, "num_heads is 12, and must be 6"),
        (VIT, {"act_layer": "gelu_tanh"}, 'act_layer is "gelu_tanh"'),
        (VIT, {"global_pool": "avg", "fc_norm": False}, 'global_pool is "avg"'),
        ("convnext_tiny", {"norm_eps": 1e-5}, "norm_eps is 1e-05"),
        ("convnext_tiny", {"output_stride": 16}, "output_stride is 16"),
        ("vit_tiny_patch16_224", {}, "it is timm's vit_tiny_patch16_224"),
        ("convnextv2_atto", {}, "it is timm's convnextv2_atto"),
    ],
)
def test_look_alikes_are_made_by_timm_or_refused(
    architecture, arguments, message, tmp_path, monkeypatch
):
    theirs = saved_by_timm(tmp_path, architecture, **arguments)
    assert_alike(plait.load_pretrained(tmp_path).model(), theirs, (1, 3, 224, 224))
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(plait.DataError, match=message):
        plait.load_pretrained(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["convnext_tiny_hnf", "vit_tiny_patch16_224"])
def test_relatives_without_a_config_do_not_fit(architecture, tmp_path):
    saved_by_timm(tmp_path, architecture)
    (tmp_path / "config.json").unlink()
    with pytest.raises(plait.DataError, match="it does not fit"):
        plait.load_pretrained(tmp_path).model()


def test_without_a_config_the_positions_tell_the_size(tmp_path, caplog):
    def loaded(patches):
        state = {"blocks.0.attn.qkv.weight": np.ones(1), "pos_embed": np.ones((1, 1 + patches, 1))}
        safetensors.numpy.save_file(state, tmp_path / "model.safetensors")
        return plait.load_pretrained(tmp_path)

    assert loaded(9).preprocessing == plait.data.Preprocessing(
        (0.5,) * 3, (0.5,) * 3, size=48, crop=0.9, interpolation="bicubic", white=1
    )
    assert "taken for a ViT-S/16 with 6 heads, for 48x48 images" in caplog.text
    with pytest.raises(plait.DataError, match="positions for 6 patches make no square"):
        loaded(6)
