import json
import sys

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

import plait

REVISION = "0123456789" * 4
VIT = "vit_small_patch16_224"
# A name that tells each network, and those of its first and last layers.
LAYERS = {
    "resnet18": ("layer4.1.conv1", "conv1", "fc"),
    "vgg16": ("features.28", "features.0", "head.fc"),
    "mobilenetv2_100": ("conv_head", "conv_stem", "classifier"),
    "convnext_tiny": ("stages.0.blocks.0.conv_dw", "stem.0", "head.fc"),
    VIT: ("blocks.0.attn.qkv", "patch_embed.proj", "head"),
}
USUAL = {"input_size": [3, 160, 192], "interpolation": "bicubic", "crop_pct": 0.95}
USUAL |= {"crop_mode": "center", "mean": [0.2, 0.4, 0.9], "std": [0.5] * 3}


def write_weights(folder, architecture="resnet18", channels=3):
    mark, first, head = LAYERS[architecture]
    shapes = {f"{mark}.weight": 1, f"{first}.weight": (1, channels, 1, 1), f"{head}.bias": 2}
    shapes |= {"pos_embed": (1, 1 + 10 * 12, 1)} if architecture == VIT else {}
    arrays = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")


def write_config(folder, architecture="resnet18", inner=None, **outer):
    config = {"architecture": architecture, "pretrained_cfg": USUAL | (inner or {}), **outer}
    (folder / "config.json").write_text(json.dumps(config))


def loaded(folder, architecture="resnet18", channels=3, **fields):
    write_weights(folder, architecture, channels)
    write_config(folder, architecture, **fields)
    return plait.load_pretrained(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"global_pool": "max"}, 'global_pool is "max", and must be "avg"'),
        ({"inner": {"global_pool": "avgmax"}}, 'global_pool is "avgmax"'),
        ({"model_args": {"global_pool": ""}}, 'model_args.global_pool is ""'),
        ({"model_args": {"output_stride": 8}}, "model_args.output_stride is 8, and must be 32"),
        ({"model_args": {"act_layer": "relu6"}}, 'act_layer is "relu6", and must be "relu"'),
        ({"model_args": {"aa_layer": "blur"}}, 'aa_layer is "blur", and must be left out'),
        ({"model_args": {"in_chans": 1}}, "in_chans is 1, and must be 3"),
        ({"model_args": {"num_classes": 9}}, "num_classes is 9, and must be 2"),
        ({"architecture": "mobilenetv2_100", "model_args": {"bn_eps": 0.001}}, "bn_eps is 0.001"),
        ({"architecture": "mobilenetv2_100", "model_args": {"pad_type": "same"}}, "pad_type"),
        ({"architecture": "vgg16", "inner": {"input_size": [3, 224, 256]}}, "below 256"),
        ({"architecture": "convnext_tiny", "global_pool": "max"}, 'global_pool is "max"'),
        ({"architecture": "convnext_tiny", "model_args": {"norm_layer": "rmsnorm2d"}}, "rmsnorm"),
        ({"architecture": VIT, "global_pool": "avg"}, 'global_pool is "avg", and must be "token"'),
        ({"architecture": VIT, "model_args": {"num_heads": 12}}, "num_heads is 12, and must be 6"),
        ({"architecture": VIT, "model_args": {"img_size": 32}}, "32x32 have 4 patches, .* for 120"),
        ({"inner": {"crop_mode": "border"}}, 'crop_mode is "border"'),
        ({"inner": {"crop_mode": "squash"}}, '"squash", crop_pct is 0.95, and must be 1'),
        ({"inner": {"crop_pct": 1.15}}, "crop_pct is 1.15, and must be at most 1"),
        ({"inner": {"interpolation": "hamming"}}, 'interpolation is "hamming"'),
        ({"inner": {"label_offset": 1}}, "label_offset is 1"),
    ],
)
def test_what_cannot_be_followed_without_timm_is_refused(fields, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(plait.DataError, match=f"(cannot follow|differs from).*: .*{message}"):
        loaded(tmp_path, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"global_pool": "avg", "model_args": None, "num_classes": 2},
        {"model_args": {"drop_rate": 0.2, "drop_path_rate": 0.1, "aa_layer": None}},
        {"model_args": {"in_chans": 3, "num_classes": 2, "global_pool": "fast"}},
        {"model_args": {"layers": [2, 2, 2, 2], "output_stride": 32, "act_layer": "relu"}},
        {"architecture": "mobilenetv2_100", "model_args": {"act_layer": "relu6", "bn_eps": 1e-5}},
        {"architecture": "vgg16", "inner": {"crop_mode": None}},
        {"architecture": "convnext_tiny", "model_args": {"ls_init_value": 1, "norm_eps": 1e-6}},
        {"architecture": VIT, "global_pool": "token", "model_args": {"attn_drop_rate": 0.1}},
        {
            "architecture": VIT,
            "model_args": {"img_size": [160, 192]},
            "inner": {"input_size": [3, 224, 224]},
        },
        {"inner": {"test_input_size": [3, 288, 288], "test_crop_pct": 1.0}},
    ],
)
def test_what_changes_nothing_is_accepted(fields, tmp_path):
    assert loaded(tmp_path, **fields).preprocessing == plait.data.Preprocessing(
        (0.2, 0.4, 0.9), (0.5,) * 3, size=(160, 192), crop=0.95, interpolation="bicubic", white=1
    )


def test_squashing_other_channels_and_class_names_are_followed(tmp_path):
    squashed = loaded(tmp_path, inner={"crop_mode": "squash", "crop_pct": 1.0, "std": [0.25]})
    assert (squashed.preprocessing.crop, squashed.preprocessing.std) == (None, (0.25,) * 3)
    grey = loaded(tmp_path, channels=1, model_args={"in_chans": 1})
    assert grey.preprocessing.mean == pytest.approx((0.5,))
    assert loaded(tmp_path, label_names=["cat", "dog"]).classes == ("cat", "dog")
    assert loaded(tmp_path, label_names={"1": "dog", "0": "cat"}).classes == ("cat", "dog")
    assert loaded(tmp_path, label_names={"1": "dog"}).classes is None


def test_a_config_of_another_library_is_named(tmp_path, caplog):
    write_weights(tmp_path)
    (tmp_path / "config.json").write_text('{"architectures": ["ResNetModel"], "crop_pct": 0.5}')
    assert plait.load_pretrained(tmp_path).preprocessing.crop == 0.875
    assert "config.json is not timm's" in caplog.text


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The folder of the repository own/net in a cache, with the client offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--own--net"
    for folder in "refs", f"snapshots/{REVISION}", f".no_exist/{REVISION}":
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(REVISION)
    write_weights(repository / "snapshots" / REVISION)
    return repository


def test_offline_a_repository_without_a_config_loads(cached, caplog):
    (cached / ".no_exist" / REVISION / "config.json").touch()
    assert plait.load_pretrained("own/net").preprocessing.crop == 0.875
    assert not caplog.text


def test_offline_a_config_that_may_exist_is_missed_aloud(cached, caplog):
    assert plait.load_pretrained("own/net").preprocessing.crop == 0.875
    assert "own/net: its config.json is not in the cache" in caplog.text


def test_offline_a_cached_config_is_followed_and_other_weights_are_refused(cached, caplog):
    write_config(cached / "snapshots" / REVISION)
    assert plait.load_pretrained("own/net").preprocessing.crop == 0.95
    assert not caplog.text
    with pytest.raises(plait.DataError, match="cannot be fetched"):
        plait.load_pretrained("own/other")
