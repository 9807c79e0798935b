"""The figures that the commands show are true, and so are the labels that they give."""

import dataclasses
import json
import re
import tracemalloc

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import plait
from plait.data.feeding.supply import Portion
from plait.train.tasks import TASKS
from tests.cli.support import inside
from tests.data.files import save
from tests.monitor.support import latest, opened

SHARE, DISTANCE = 0.05, 1.5


def parts(count, seed):
    """A flat image whose brightness is normal, and `DISTANCE` deviations higher with a defect."""
    random = np.random.default_rng(seed)
    labels = (np.arange(count) < SHARE * count).astype(int)
    level = 100 + 20 * (random.normal(size=count) + DISTANCE * labels)
    return (level[:, None, None] + random.normal(0, 2, (count, 4, 4))).round().astype("u1"), labels


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, arrays = tmp_path_factory.mktemp("defects"), {}
    for seed, (split, count) in enumerate([("train", 4000), ("val", 1000), ("test", 2000)]):
        arrays[f"x_{split}"], arrays[f"y_{split}"] = parts(count, seed)
    np.savez(folder / "set.npz", **arrays, class_names=["good", "defect"])
    for n, image in enumerate(arrays["x_test"][::4]):
        save(folder / f"files/{n:04}.png", image)
    words = "train", folder / "set.npz", "--epochs", 4, "--batch-size", 100, "--out"
    said = {
        "on": inside(*words, folder / "on"),
        "off": inside(*words, folder / "off", "--no-balance"),
    }
    return folder, said, arrays


def test_the_decision_is_corrected_and_the_training_is_not(home):
    folder, said, _ = home
    on, off = (
        json.loads(inside("evaluate", folder / x, folder / "set.npz", "--json")) for x in said
    )
    assert off["per_class"]["defect"]["recall"] < 0.3 < 0.65 < on["per_class"]["defect"]["recall"]
    for report, text in zip((on, off), said.values(), strict=True):
        recalls = [own["recall"] for own in report["per_class"].values()]
        assert report["balanced_accuracy"] == pytest.approx(np.mean(recalls))
        assert f"balanced accuracy {report['balanced_accuracy']:.2%}; weakest class" in text
    assert "weakest class: defect" in said["off"]
    on, off = (plait.load_checkpoint(folder / x / "last.safetensors") for x in said)
    assert [n for n in on.state if not np.array_equal(on.state[n], off.state[n])] == ["8.bias"]
    assert (off.shift, on.shift.tolist()) == (None, pytest.approx([0, np.log(19)]))


@pytest.mark.parametrize("run", ["on", "off"])
def test_the_balanced_accuracy_picks_the_best_epoch(home, run):
    log = [
        json.loads(x)["validation"] for x in (home[0] / run / "log.jsonl").read_text().splitlines()
    ]
    merits = [(own["balanced_accuracy"], -own["loss"]) for own in log]
    assert plait.load_checkpoint(home[0] / run).epoch == 1 + merits.index(max(merits))


def test_every_way_gives_one_label(home):
    folder, _, arrays = home
    lines = list(
        map(json.loads, inside("predict", folder / "on", folder / "files", "--json").splitlines())
    )
    saved, images = plait.load_checkpoint(folder / "on"), arrays["x_test"][::4, None]
    labels = [saved.classes.index(line["label"]) for line in lines]
    own = plait.models.create("small", classes=2, size=4)
    own.load_state_dict(dict(saved.state))
    inside("export", folder / "on", folder / "on.onnx")
    session = onnxruntime.InferenceSession(folder / "on.onnx")
    for logits in (
        saved.model()(saved.preprocessing(images)),
        own(saved.preprocessing(images)),
        session.run(None, {"input": images.astype(np.float32)})[0],
    ):
        assert logits.argmax(1).tolist() == labels
    assert json.loads(session.get_modelmeta().custom_metadata_map["shift"]) == saved.shift.tolist()
    assert np.mean(labels) > 3 * SHARE


def test_the_probabilities_are_calibrated(home):
    """Beside those that Bayes' rule gives, for the model at the end of its schedule."""
    folder, _, arrays = home
    lines = inside("predict", folder / "on/last.safetensors", folder / "files", "--json")
    chances = np.array([json.loads(line)["probabilities"]["defect"] for line in lines.splitlines()])
    deviations = (arrays["x_test"][::4].mean((1, 2)) - 100) / 20
    exact = 1 / (1 + (1 - SHARE) / SHARE * np.exp(DISTANCE * (DISTANCE / 2 - deviations)))
    assert np.abs(chances - exact).mean() < 0.02
    assert chances.mean() == pytest.approx(SHARE, abs=0.015)


def test_a_corrected_run_resumes_to_the_same_bytes_and_lends_its_true_bias(home, monkeypatch):
    folder, step, count = home[0], plait.Network.step, iter(range(10**6))
    monkeypatch.setattr(plait.Network, "step", lambda *x: step(*x) / (next(count) != 90))
    words = "train", folder / "set.npz", "--out", folder / "cut"
    with pytest.raises(ZeroDivisionError):
        inside(*words, "--epochs", 4, "--batch-size", 100)
    with pytest.raises(plait.DataError, match="with --no-balance: it had --balance"):
        inside(*words, "--resume", "--no-balance")
    inside(*words, "--resume")
    for name in "best.safetensors", "last.safetensors":
        assert (folder / "cut" / name).read_bytes() == (folder / "on" / name).read_bytes()
    inside(*words, "--overwrite", "--weights", folder / "on", "--lr", 0, "--epochs", 1)
    biases = (plait.load_checkpoint(folder / run).state["8.bias"] for run in ("on", "cut"))
    np.testing.assert_array_equal(*biases)


def scores_of(classes, matrix, of_masks=False):
    pairs = [cell for cell, n in np.ndenumerate(matrix) for _ in range(n)]
    labels, guesses = np.array(pairs).T
    outputs, samples = np.eye(len(classes), dtype=np.float32)[guesses], np.arange(len(labels))
    task = TASKS["segmentation" if of_masks else "classification"](classes)
    if of_masks:
        labels, outputs, samples = labels[None], outputs.T[None], samples[:1]
    task = dataclasses.replace(task, measured=task.measure(labels, True))
    return task.scores(task.count(Portion(None, labels, samples, len(samples)), outputs))


@pytest.mark.parametrize(
    ("matrix", "last"),
    [
        (
            [[95, 0], [5, 0]],
            "this is no better than always guessing one class, which scores 50.00%",
        ),
        ([[60, 35], [3, 2]], "on so few images, this may be luck, and no better than"),
        (
            [[80, 15], [1, 4]],
            "balanced accuracy 82.11%; weakest class: b, with 80.0% of its 5 found",
        ),
        ([[1, 0], [0, 1]], "balanced accuracy 100.00%"),
        ([[3, 1], [0, 0]], "not scored, since these images have none: b"),
    ],
)
def test_it_says_when_a_model_is_no_better_than_guessing(matrix, last):
    assert scores_of("ab", matrix).verdict("", "")[-1].startswith(last)


@pytest.mark.parametrize(
    ("classes", "matrix", "figure"),
    [
        (["0", "255"], [[90, 0], [8, 2]], 0.2),
        (["0", "255"], [[2, 8], [0, 90]], 0.2),
        (["0", "255"], [[30, 10], [0, 60]], 6 / 7),
        (["crack", "Background"], [[2, 8], [0, 90]], 0.2),
        (["1", "2"], [[90, 0], [8, 2]], (90 / 98 + 0.2) / 2),
        (["0", "1", "2"], [[90, 0, 0], [8, 2, 0], [0, 0, 0]], 0.2),
        (["0", "1"], [[90, 0], [0, 0]], 1),
    ],
)
def test_the_mean_iou_leaves_out_the_background_where_there_is_one(classes, matrix, figure):
    assert scores_of(classes, matrix, True).merit == pytest.approx(figure)


def test_the_iou_is_summed_over_the_split_at_the_masks_own_sizes(tmp_path):
    random = np.random.default_rng(0)
    for n in range(32):
        mask = np.zeros((side := 40 + 9 * (n % 3), side), np.uint8)
        top, left = random.integers(0, side - 14, 2)
        mask[top : top + 6 + n % 8, left : left + 14], mask[n] = 255, 255
        split = "train" if n < 24 else "val"
        save(
            tmp_path / f"set/{split}/images/{n}.png",
            mask // 2 + random.integers(0, 60, mask.shape, "u1"),
        )
        save(tmp_path / f"set/{split}/masks/{n}.png", mask)
    run, data = tmp_path / "run", tmp_path / "set"
    said = inside(
        "train",
        data,
        "--model",
        "autoencoder",
        "--size",
        17,
        "--epochs",
        12,
        "--lr",
        0.003,
        "--augment",
        "none",
        "--out",
        run,
    )
    for _ in "new", "again":
        inside("predict", run, data / "val/images", "--out", tmp_path / "made")
    true, made = (
        np.concatenate(
            [np.asarray(Image.open(folder / f"{n}.png")).ravel() > 0 for n in range(24, 32)]
        )
        for folder in (data / "val/masks", tmp_path / "made")
    )
    iou = (true & made).sum() / (true | made).sum()
    report = json.loads(inside("evaluate", run, data, "--json"))
    assert (report["mean_iou"], report["background"]) == (pytest.approx(iou), "0")
    assert report["per_class"]["255"]["support"] == true.sum()
    assert said.startswith(f"validation mean IoU {iou:.2%} on 8 images")
    log = [
        json.loads(x)["validation"]["mean_iou"]
        for x in (run / "log.jsonl").read_text().splitlines()
    ]
    assert max(log) == pytest.approx(iou) != 0
    assert latest(opened(run), "confusion")["counts"] == report["confusion"]

    # Neither the true masks, nor its input, nor a mask that someone has corrected.
    Image.open(tmp_path / "made/24.png").rotate(90).save(tmp_path / "made/24.png")
    for files, out in (
        (data / "val/images", data / "val/masks"),
        (data / "val/images", tmp_path / "made"),
    ):
        with pytest.raises(plait.DataError, match="is not as plait predict made it"):
            inside("predict", run, files, "--out", out)
    with pytest.raises(plait.DataError, match="it is an input too"):
        inside("predict", run, tmp_path / "made/25.png", "--out", tmp_path / "made")


def test_many_classes_take_no_memory_by_their_square(tmp_path):
    count = 5000
    images = np.random.default_rng(0).integers(0, 256, (count + 200, 4, 4), np.uint8)
    arrays = {"x_train": images[:count], "x_val": images[count:], "y_val": np.arange(200)}
    np.savez(tmp_path / "set.npz", **arrays, y_train=np.arange(count))
    words = tmp_path / "set.npz", "--task", "classification"
    tracemalloc.start()
    try:
        inside("train", *words, "--epochs", 1, "--batch-size", 200, "--out", tmp_path / "run")
        training = tracemalloc.get_traced_memory()[1]
        tracemalloc.clear_traces()
        report = json.loads(inside("evaluate", tmp_path / "run", *words, "--json"))
        evaluation = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert training < 4 * count**2  # A matrix of 32-bit counts would take that much by itself.
    assert evaluation < 2 * count**2
    assert report["confusion"] is None
    assert [(x["true"], x["count"]) for x in report["confusions"]] == [
        (str(n), 1) for n in range(200)
    ]
    assert re.search("weakest of 5,000 classes", inside("evaluate", tmp_path / "run", *words))
