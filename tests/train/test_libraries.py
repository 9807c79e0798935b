"""Weights of timm and transformers that none of Plait's own networks takes."""

import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image

import plait
from benchmarks import zoo
from tests.support import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
CLASSES = ["a", "b", "c"]


def test_timms_arguments_and_preprocessing_are_followed(tmp_path):
    arguments = {"depth": 1, "global_pool": "avg", "img_size": 32}
    model = zoo.unsettled(timm.create_model("test_vit", num_classes=3, **arguments)).eval()
    about = {"label_names": CLASSES}
    timm.models.save_for_hf(model, tmp_path, about, arguments, safe_serialization=True)
    found, x = plait.load_pretrained(tmp_path), normal(0, (2, 3, 32, 32))
    assert (found.name, found.classes) == ("test_vit", tuple(CLASSES))
    assert (found.preprocessing.size, found.preprocessing.std) == ((32, 32), (0.5,) * 3)
    assert_close(found.model()(x), model(torch.from_numpy(x)).detach(), 1e-4)
    renewed = found.model(CLASSES[::-1], size=48).state_dict()
    assert renewed["pos_embed"].shape[1] == 10
    same = {n for n, y in model.state_dict().items() if np.array_equal(y, renewed[n])}
    assert renewed.keys() - same == {"pos_embed", "head.weight", "head.bias"}


def test_weights_without_a_configuration_take_timms_name(tmp_path):
    state = timm.create_model("test_convnext").state_dict()
    safetensors.torch.save_file(state, file := tmp_path / "model.safetensors")
    assert plait.load_pretrained(file, model="test_convnext").preprocessing.size == (160, 160)
    with pytest.raises(plait.DataError, match="Missing key"):
        plait.load_pretrained(file, model="test_resnet").model(CLASSES)


def saved_by_transformers(folder, processor, **changes):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    config = transformers.ViTConfig(**sizes, intermediate_size=8, id2label=dict(enumerate(CLASSES)))
    model = zoo.unsettled(transformers.ViTForImageClassification(config)).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return model


SQUARE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "crop"),
    [
        ("ViT", {"size": SQUARE}, None),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": SQUARE}, 0.8),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.5, "resample": 3}, 0.5),
    ],
)
def test_a_picture_gets_the_logits_of_transformers_own_pipeline(kind, settings, crop, tmp_path):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    model, found = saved_by_transformers(tmp_path, processor), plait.load_pretrained(tmp_path)
    assert (found.name, found.classes, found.preprocessing.crop) == ("vit", tuple(CLASSES), crop)
    rows, columns = np.mgrid[:128, :128]
    Image.fromarray(np.dstack([rows, 2 * columns, 250 - rows]).astype(np.uint8)).save(
        file := tmp_path / "x.png"
    )
    with Image.open(file) as picture:
        exact = model(**processor(picture, return_tensors="pt")).logits.detach()
    pixels = found.preprocessing.read(file)[0][None]
    assert_close(found.model()(found.preprocessing(pixels)), exact, 0.01)
    assert found.model(["x", "y"], size=48)(normal(0, (1, 3, 48, 48))).shape == (1, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "runs no code"),
        ({"num_hidden_layers": 2}, "its weights lack"),
    ],
)
def test_a_repository_with_code_of_its_own_or_too_few_weights_is_refused(
    changes, message, tmp_path
):
    saved_by_transformers(tmp_path, transformers.ViTImageProcessor(size=SQUARE), **changes)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(plait.DataError, match=message):
        plait.load_pretrained(tmp_path).model(CLASSES)
    assert not (tmp_path / "ran").exists()
