"""Curves, intervals, thresholds, tables, bad labels and explanations."""

import csv
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import plait
from plait import nn, optim
from plait.cli.spreadsheet import as_text
from plait.data import Dataset, Split
from plait.train.tasks.classification import LabelScores
from plait.train.tasks.ranking import Ranking
from plait.train.trust.intervals import Units, intervals
from tests.cli.support import inside
from tests.data.files import save

NAMES = "=fine()", "defect"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A defect is a faint spot. Each part was photographed four times."""
    folder, random = tmp_path_factory.mktemp("trust"), np.random.default_rng(0)
    rows = ["file,label,patient,split"]
    for n in range(800):
        pixels, is_bad = random.normal(100, 10, (12, 12)), n // 4 % 3 == 0
        top, left = random.integers(0, 10, 2)
        pixels[top : top + 3, left : left + 3] += is_bad * random.uniform(0, 60)
        save(folder / f"set/images/{n}.png", pixels.clip(0, 255).astype(np.uint8))
        split = "test" if n >= 640 else "val" if n >= 480 else "train"
        rows.append(f"{n}.png,{NAMES[is_bad]},P{n // 4},{split}")
    (folder / "set/labels.csv").write_text("\n".join(rows))
    inside("train", folder / "set", "--epochs", 4, "--out", folder / "run")
    return folder


def chances_of(home, split):
    return np.array(
        [
            x.probabilities["defect"]
            for x in plait.load_checkpoint(home / "run").predict(split.files)
        ]
    )


@pytest.mark.parametrize("seed", range(5))
def test_areas_and_thresholds_follow_their_definitions_with_ties_too(seed):
    random = np.random.default_rng(seed)
    truths = random.random(60) < 0.3
    chances = (random.random(60) * 0.7 + 0.3 * truths).round(1 + seed % 2 * 9)
    ranking, pairs = Ranking(truths, chances), np.sign(chances[truths, None] - chances[~truths])
    assert ranking.roc_auc() == pytest.approx((pairs.mean() + 1) / 2)
    assert ranking.average_precision() == pytest.approx(
        np.mean([truths[chances >= x].mean() for x in chances[truths]])
    )
    times = random.integers(0, 3, 60)
    again = Ranking(truths.repeat(times), chances.repeat(times))
    assert ranking.average_precision(times) == pytest.approx(again.average_precision())
    for wanted in 0.1, 0.5, 0.9, 1:
        given = chances >= ranking.threshold_for(wanted)
        assert given[truths].mean() >= wanted > (chances > chances[given].min())[truths].mean()


def interval_of(are_right, groups):
    scores = LabelScores("ab", np.zeros(len(are_right), int), 1 - are_right)
    return intervals(scores.weighted, Units(groups, True), scores.trials)["accuracy"]


def test_an_interval_covers_the_truth_when_the_errors_come_in_groups():
    random, groups, covers = np.random.default_rng(0), np.arange(200) // 10, np.zeros(2)
    for _ in range(40):
        are_right = (random.random(200) < random.beta(1.6, 0.4, 20)[groups]).astype(int)
        for n, units in enumerate([groups, np.arange(200)]):
            low, high = interval_of(are_right, units)
            covers[n] += low <= 0.8 <= high
    assert covers[1] < 32 < 35 < covers[0]


def test_a_perfect_score_still_has_an_interval():
    assert interval_of(np.ones(100, int), np.arange(100)) == pytest.approx((0.963, 1), abs=1e-3)
    assert interval_of(np.ones(100, int), np.arange(100) // 20)[0] < 0.6


def test_evaluate_gives_areas_curves_and_an_interval_by_groups(home, tmp_path):
    words = "evaluate", home / "run", home / "set"
    report, test = json.loads(inside(*words, "--json")), plait.data.load(home / "set").test
    chances, truths = chances_of(home, test), test.labels == 1
    area = np.mean(chances[truths, None] > chances[~truths])
    assert 0.8 < area < 1
    assert [report["roc_auc"], report["per_class"]["defect"]["roc_auc"]] == pytest.approx(
        [area] * 2
    )
    curve = report["curves"]["defect"]
    for threshold, *point in zip(*curve.values(), strict=True):
        given = chances >= threshold * (1 - 1e-9)
        assert point == pytest.approx(
            [given[truths].mean(), truths[given].mean(), given[~truths].mean()]
        )
    low, high = report["intervals"]["balanced_accuracy"]
    assert (low < report["balanced_accuracy"] < high, report["groups"]) == (True, 40)
    said = inside(*words, "--out", tmp_path / "curves.png")
    assert "resampling 40 groups" in said
    assert f"ROC AUC {area:.2%}" in said
    with Image.open(tmp_path / "curves.png") as picture:
        assert picture.width > 500
    for data in home / "set", plait.data.load(home / "set"):
        ours = plait.evaluate(plait.load_checkpoint(home / "run"), data)
        assert (json.loads(json.dumps(ours.as_dict())), f"{ours}\n") == (report, said)


def test_a_threshold_is_found_on_validation_and_tried_on_test(home, tmp_path):
    words, data = (
        ("evaluate", home / "run", home / "set", "--recall", "defect=95%"),
        plait.data.load(home / "set"),
    )
    found = json.loads(inside(*words, "--json"))["recall"]["defect"]
    on_validation = np.sort(chances_of(home, data.validation)[data.validation.labels == 1])
    missed = int(0.05 * len(on_validation))
    assert on_validation[missed - 1] < found["threshold"] <= on_validation[missed]
    flags = shlex.split(re.search("FILES (.*)", inside(*words))[1])
    lines = inside("predict", home / "run", *data.test.files, *flags).splitlines()
    given, truths = (
        np.array([line.split("\t")[1] == "defect" for line in lines]),
        data.test.labels == 1,
    )
    assert (found["test"]["recall"], found["test"]["precision"]) == (
        given[truths].mean(),
        truths[given].mean(),
    )
    low, high = found["test"]["recall_interval"]
    assert low < found["test"]["recall"] <= high
    assert (
        json.loads(inside(*words[:3], *flags, "--json"))["per_class"]["defect"]["recall"]
        == given[truths].mean()
    )

    for name, split in ("new", data.test), ("same", data.validation):
        for file, label in zip(split.files, split.labels, strict=True):
            (tmp_path / name / NAMES[label]).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, tmp_path / name / NAMES[label])
    assert (
        plait.evaluate(home / "run", tmp_path / "new", recall=0.95).thresholds["defect"]
        == found["threshold"]
    )
    assert "these figures flatter them" in inside(
        "evaluate", home / "run", tmp_path / "same", "--recall", 0.95
    )
    for given, cause in (
        ("0.5", "needs the name of its class"),
        ("dent=0.5", "has no 'dent'"),
        ("defect=2", "from 0 to 1"),
    ):
        with pytest.raises(plait.InvalidArgument, match=cause):
            inside("predict", home / "run", data.test.files[0], "--threshold", given)


def test_python_predicts_what_the_command_does(home):
    saved, files = (
        plait.load_checkpoint(home / "run"),
        [home / f"set/images/{n}.png" for n in range(3)],
    )
    wanted = [
        json.loads(line) for line in inside("predict", home / "run", *files, "--json").splitlines()
    ]
    assert [own.as_dict() for own in saved.predict(files)] == wanted
    images = [Image.open(io.BytesIO(file.read_bytes())) for file in files]
    arrays = np.stack(images)
    for given in (
        images,
        list(arrays),
        arrays[:, None],
        arrays[..., None],
        torch.tensor(arrays[:, None]),
    ):
        assert [own.probabilities for own in saved.predict(given)] == [
            own["probabilities"] for own in wanted
        ]
    for one in str(files[0]), images[0], arrays[0], np.dstack([arrays[0]] * 3):
        assert [own.probabilities for own in saved.predict(one)] == [
            pytest.approx(wanted[0]["probabilities"], 1e-4)
        ]
    assert saved.predict([]) == []
    for bad in (
        5,
        np.zeros((2, 5, 7, 9)),
        arrays[0] / 255,
        np.full((12, 12), np.nan),
        home / "none.png",
    ):
        with pytest.raises(plait.Error):
            saved.predict(bad)


def test_a_final_softmax_is_not_applied_twice(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (8, 1, 2, 2), np.uint8)
    net = plait.Network(
        nn.Sequential(nn.Flatten(), nn.Linear(4, 2), nn.Softmax()), optimizer=optim.SGD(1)
    )
    data = Dataset(Split(x, np.arange(8) % 2))
    plait.fit(net, data, epochs=1, out=tmp_path, progress=False)
    found = [list(own.probabilities.values()) for own in plait.load_checkpoint(tmp_path).predict(x)]
    np.testing.assert_allclose(found, net.predict(data.preprocessing(x)), atol=1e-6)
    assert "gives logits" in inside("export", tmp_path, tmp_path / "a.onnx")
    logits = plait.onnx.load(tmp_path / "a.onnx")(x.astype(np.float32))
    np.testing.assert_allclose(plait.ops.softmax(logits), found, atol=1e-5)


def test_the_table_keeps_names_as_text(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["@SUM(1).png", 'a,"b";=1+1.png', "é\n.png"]
    for n, name in enumerate(names):
        shutil.copy(home / f"set/images/{4 + n}.png", name)
    inside("predict", home / "run", *names, "--csv", "t.csv")
    text = Path("t.csv").read_text("utf-8-sig")
    assert text == inside("predict", home / "run", "--csv", *names)
    header, *rows = csv.reader(io.StringIO(text))
    assert header == ["file", "label", "probability of =fine()", "probability of defect"]
    assert [row[:2] for row in rows] == [
        [x, "'=fine()"] for x in ("'@SUM(1).png", 'a,"b";\'=1+1.png', "é\\n.png")
    ]
    assert float(rows[0][2]) + float(rows[0][3]) == pytest.approx(1)
    with pytest.raises(plait.DataError, match="exists already"):
        inside("predict", home / "run", *names, "--csv", "t.csv")
    changed = (
        "007",
        "1-2",
        "1e5",
        "3.10",
        "12:30",
        "MARCH1",
        "TRUE",
        "-a",
        " +b",
        "1234567890123456",
        "5%",
    )
    assert [as_text(x) for x in changed] == [f"'{x}" for x in changed]
    assert all(as_text(x) == x for x in ("0", "42", "cat", "1.png", "a-b", "2 cats", "marble"))


def with_wrong_labels(folder, count):
    data, random = plait.data.fashion_mnist_sample(), np.random.default_rng(0)
    labels, changed = data.train.labels[:count].copy(), random.permutation(count)[: count // 20]
    labels[changed] = (labels[changed] + random.integers(1, 10, len(changed))) % 10
    for n, label in enumerate(labels):
        save(folder / f"{label}/{n}.png", data.train.images[n, 0])
    return {str(folder / f"{labels[n]}/{n}.png"): str(data.train.labels[n]) for n in changed}


@pytest.mark.parametrize(
    "options",
    [
        "--model small --epochs 40 --batch-size 50 --lr 0.002",
        pytest.param(
            "--weights timm/resnet18.a1_in1k --size 64 --epochs 25", marks=pytest.mark.full
        ),
    ],
)
def test_review_finds_the_labels_that_a_model_has_learned_by_heart(tmp_path, options, caplog):
    data, run = tmp_path / "set", tmp_path / "run"
    changed = with_wrong_labels(data, 1000)
    inside("train", data, *options.split(), "--augment", "none", "--out", run)
    last = plait.load_checkpoint(run / "last.safetensors")
    trained = [file for file in plait.data.load(data).train.files if file in changed]
    assert np.mean([x.label == Path(x.file).parent.name for x in last.predict(trained)]) > 0.9
    found = [json.loads(line) for line in inside("review", run, data, "--json").splitlines()]
    hits = [own for own in found[:50] if own["file"] in changed]
    print(len(hits), "of the first fifty")
    assert len(hits) >= 25
    right = np.mean([own["suggestion"] == changed[own["file"]] for own in hits])
    print(f"{right:.0%} of the guesses are right")
    assert right > 0.4
    held = [own["file"] for own in found if own["evidence"] == "held-out prediction"]
    assert len(set(held) & changed.keys()) >= len(changed) - len(trained) - 1

    worst = Path(hits[0]["file"])
    worst.rename(data / changed[str(worst)] / worst.name)
    said = inside("review", run, data, "--top", 5, "--out", tmp_path / "sheet.png")
    assert f"/{worst.name}" not in said
    assert hits[1]["file"] in said
    assert "1 training images are not judged" in caplog.text


@pytest.mark.parametrize(("top", "left"), [(1, 8), (8, 2)])
def test_explain_marks_the_spot(home, tmp_path, top, left, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).normal(100, 10, (12, 12))
    pixels[top : top + 3, left : left + 3] += 70
    file = save(tmp_path / "part.png", pixels.astype(np.uint8))
    heat = plait.explain(home / "run", file).heat
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert (top <= row < top + 3, left <= column < left + 3, heat.max()) == (True, True, 1)
    assert np.median(heat) < 0.2
    assert "say defect, in part-explained.png" in inside("explain", home / "run", file)
    with Image.open("part-explained.png") as picture:
        red, green, _ = picture.getpixel((392 + 32 * left + 48, 32 * top + 48))
    assert red > green + 50
    with pytest.raises(plait.DataError, match="it is an input too"):
        inside("explain", home / "run", file, "--out", file)


def test_things_print_something_useful_and_names_stay_text(home):
    saved, data = plait.load_checkpoint(home / "run"), plait.data.load(home / "set")
    data.classes, model = ("<b>\x1b[1m", "defect"), saved.model()
    net = plait.Network(model, optimizer=optim.Adam())
    wanted = {
        "Sequential with 93,026 parameters": model,
        "0.0: Conv(weight 32x1x3x3, padding=1)": model,
        "CrossEntropy; Adam(lr=0.001,": net,
        "480 train, 160 validation": data,
        "Split(images: uint8 160x1x12x12": data.test,
        "small for classification, after": saved,
        "epoch 1  loss": plait.fit(net, data, epochs=1, progress=False),
        "0.png  ": saved.predict(data.train.files[:2]),
        "95% interval": plait.evaluate(saved, home / "set"),
        "perhaps": plait.review(home / "run", home / "set"),
        "red marks": plait.explain(saved, data.test.files[0]),
    }
    for text, thing in wanted.items():
        assert text in repr(thing) == str(thing)
        page = getattr(thing, "_repr_html_", str)()
        assert not re.search("<b>|\x1b", page)
    assert "&lt;b&gt;" in data._repr_html_()
    assert "<img" in data._repr_html_()
