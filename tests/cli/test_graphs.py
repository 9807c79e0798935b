"""The commands on runs whose model is only a graph: a user's class, an ONNX file, PyTorch's."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import timm

import plait
from plait import nn, ops, optim
from tests.cli.support import inside
from tests.data.files import class_folders

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Mine(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Conv(3, 8, 3, stride=2), nn.BatchNorm(8), nn.Dropout(keep=0.9))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(ops.relu(self.body(x)).reshape(len(x), 8, -1).mean(2))


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    class_folders(folder / "train", 36, side=16)
    class_folders(folder / "test", 6, side=16, seed=1)
    return folder


def trained(model, pets, out, **options):
    net = plait.Network(model, optimizer=optim.Adam(0.02))
    settings = {"epochs": 2, "batch_size": 8, "out": out, "progress": False} | options
    plait.fit(net, plait.data.load(pets), **settings)
    return net


def assert_every_command_works(run, pets, tmp_path):
    checkpoint, file = plait.load_checkpoint(run), pets / "test/dog/001.png"
    assert json.loads(inside("evaluate", run, pets, "--json"))["samples"] == 6
    pixels = checkpoint.preprocessing.read(file)[0][None]
    logits = checkpoint.model()(checkpoint.preprocessing(pixels))
    line = json.loads(inside("predict", run, file, "--json"))
    assert line["label"] == checkpoint.classes[logits.argmax()]
    inside("export", run, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    exported = session.run(None, {"input": pixels.repeat(3, 0)})[0]
    np.testing.assert_allclose(exported, logits.repeat(3, 0), rtol=1e-3, atol=1e-4)


def test_a_users_own_model_needs_no_code(pets, tmp_path):
    trained(Mine(), pets, run := tmp_path / "run", balance=True)
    assert_every_command_works(run, pets, tmp_path)
    assert "conv" in inside("profile", run, "--inference", "--repeats", 1)
    assert "16x16" in inside("summary", run)
    tuned = plait.load_pretrained(run).model(["a", "b"])
    assert tuned(np.zeros((1, 3, 20, 20), np.float32)).shape == (1, 2)


def test_the_stored_model_resumes_to_the_bits_of_the_code(pets, tmp_path):
    for name in "code", "graph":
        plait.seed(0)
        trained(Mine(), pets, tmp_path / name, epochs=1)
    trained(Mine(), pets, tmp_path / "code", resume=True)
    trained(
        plait.load_checkpoint(tmp_path / "graph").model(), pets, tmp_path / "graph", resume=True
    )
    assert len({(tmp_path / x / "last.safetensors").read_bytes() for x in ("code", "graph")}) == 1


def test_a_part_in_python_is_named_and_the_weights_are_saved(pets, tmp_path):
    class Halve(nn.NumpyLayer):
        def forward(self, x):
            return x / 2

        def backward(self, y, dy, x):
            return dy / 2

    net = trained(nn.Sequential(Mine(), Halve()), pets, tmp_path, epochs=1)
    np.testing.assert_equal(dict(plait.load_checkpoint(tmp_path).state), net.state_dict())
    with pytest.raises(plait.DataError, match=r"layer 1 is Python code \(Halve\).*load_state_dict"):
        inside("predict", tmp_path, pets)


def test_the_best_checkpoint_has_no_moments_and_a_damaged_last_one_loses_none(
    pets, tmp_path, caplog
):
    for name in "whole", "cut", "lost":
        plait.seed(0)
        trained(Mine(), pets, tmp_path / name, epochs=1)
    assert not any(
        "optimizer/" in n for n in safetensors.numpy.load_file(tmp_path / "cut/best.safetensors")
    )
    for file in "cut/last", "lost/last", "lost/best-optimizer":
        (tmp_path / f"{file}.safetensors").write_bytes(b"damaged")
    whole, cut = (trained(Mine(), pets, tmp_path / x, resume=True) for x in ("whole", "cut"))
    np.testing.assert_equal(cut.state_dict(), whole.state_dict())
    assert "afresh" not in caplog.text
    trained(Mine(), pets, tmp_path / "lost", resume=True)
    assert "the optimiser starts afresh" in caplog.text


@pytest.mark.parametrize("bias", [True, False])
def test_an_onnx_file_gets_a_head_for_the_data_and_resumes_without_the_file(bias, pets, tmp_path):
    model = Mine()
    model.head = nn.Linear(8, 7, bias=bias)
    plait.onnx.save(model, file := tmp_path / "start.onnx", (3, 12, 12))
    inside("train", pets, "--model", file, "--epochs", 1, "--out", run := tmp_path / "run")
    file.unlink()
    inside("train", pets, "--epochs", 2, "--resume", "--out", run)
    assert plait.load_checkpoint(run).preprocessing.size == (12, 12)
    assert_every_command_works(run, pets, tmp_path)


@pytest.mark.parametrize(
    "name", ["test_vit", pytest.param("test_efficientnet", marks=pytest.mark.full)]
)
def test_a_timm_name_trains_and_resumes_without_pytorch(name, pets, tmp_path, monkeypatch):
    options = "--model", name, "--size", 32, "--out", (run := tmp_path / "run")
    inside("train", pets, *options, "--epochs", 1)
    for package in "timm", "torch":
        monkeypatch.setitem(sys.modules, package, None)
    inside("train", pets, *options, "--epochs", 2, "--resume")
    assert_every_command_works(run, pets, tmp_path)
    with pytest.raises(plait.InvalidArgument, match=r"one of small, .*pip install '\.\[timm\]'"):
        inside("train", pets, "--model", name, "--out", tmp_path / "other")


def test_a_misspelt_name_gets_timms_nearest_and_a_name_of_weights_is_no_model(pets, tmp_path):
    with pytest.raises(plait.InvalidArgument, match=r"pass --weights timm/resnet50\.a1_in1k"):
        inside("train", pets, "--model", "resnet50.a1_in1k", "--out", tmp_path)
    with pytest.raises(plait.InvalidArgument, match="or one of timm's, such as efficientnet_b"):
        inside("train", pets, "--model", "eficientnet_b0", "--out", tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "facebook/dinov2-small"])
def test_published_models_of_transformers_are_fine_tuned(name, pets, tmp_path):
    """These images are noise. `benchmarks.fine_tuning` shows how well real ones are learned."""
    options = "--weights", name, "--size", 56, "--epochs", 10, "--out", (run := tmp_path / "run")
    inside("train", pets, *options)
    first, *_, last = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"] - 0.05
    assert_every_command_works(run, pets, tmp_path)


@pytest.mark.parametrize(
    ("name", "from_scratch", "to_tune"),
    [
        ("resnet18", 1e-3, 1e-3),
        ("test_efficientnet", 1e-3, 1e-3),
        ("test_vit", 1e-4, 2e-5),
        ("test_convnext", 1e-3, 1e-4),
        ("test_nfnet", 1e-3, 1e-4),
    ],
)
def test_the_rates_suit_the_family(name, from_scratch, to_tune, pets, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("plait.cli.train.train_and_test", lambda *given: seen.append(given[2]))
    timm.models.save_for_hf(timm.create_model(name), tmp_path / "weights", safe_serialization=True)
    for options in ("--model", name), ("--weights", tmp_path / "weights"):
        inside("train", pets, *options, "--size", 32, "--out", tmp_path / "run")
    head = None if to_tune == 1e-3 else 1e-3
    assert [(own.lr, own.head_lr) for own in seen] == [(from_scratch, None), (to_tune, head)]
