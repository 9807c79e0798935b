"""Each task goes through every command, and learns what chance cannot."""

import csv
import io
import json
import re
import tracemalloc

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import plait
from plait import nn, optim
from tests.cli.support import inside
from tests.data.files import save
from tests.monitor.support import browser_page, latest, opened

TAGS = "blue", "green", "red"


def records(*words):
    return [json.loads(line) for line in inside("predict", *words, "--json").splitlines()]


def exported(run, path, *words):
    inside("export", run, path, *words)
    session = onnxruntime.InferenceSession(path)
    return session, {
        k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()
    }


def pixels_of(path):
    with Image.open(path) as image:
        return np.atleast_3d(image).transpose(2, 0, 1)[None].astype(np.float32)


def shown(run, *texts):
    inside("report", run)
    with browser_page() as page:
        page.goto((run / "report.html").as_uri())
        for text in texts:
            page.get_by_text(text).filter(visible=True).first.wait_for()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Images with up to three coloured squares. A table has their tags, and another two values."""
    folder, random = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)
    tags, values = ["file,tags,split"], ["file;year;mass;split"]
    for n in range(400):
        pixels, present = (
            random.integers(0, 60, (12, 12, 3), np.uint8),
            random.random(3) < (0.15, 0.4, 0.5),
        )
        for channel in np.flatnonzero(present):
            top, left = random.integers(0, 8, 2)
            pixels[top : top + 4, left : left + 4, 2 - channel] += 150
        split = "test" if n >= 320 else "val" if n >= 260 else "train"
        for name in "tags", "values":
            save(folder / f"{name}/images/{n}.png", pixels)
        tags.append(f"{n}.png,{'|'.join(np.array(TAGS)[present])},{split}")
        numbers = f"{1990 + 4 * present.sum()};{0.002 * present[2] + 0.001:.3f} kg".replace(
            ".", ","
        )
        values.append(f"{n}.png;{numbers};{split}")
    (folder / "tags/labels.csv").write_text("\n".join(tags))
    (folder / "values/labels.csv").write_text("\n".join(values))
    return folder


def test_tags(home, tmp_path):
    run, data = tmp_path / "run", home / "tags"
    said = inside("train", data, "--epochs", 8, "--out", run)
    report = json.loads(inside("evaluate", run, data, "--json"))
    assert f"test mean average precision {report['mean_average_precision']:.2%}" in said
    assert report["mean_average_precision"] > 0.9  # Chance is near 0.4.
    thresholds = plait.load_checkpoint(run).thresholds
    assert thresholds == {tag: own["threshold"] for tag, own in report["per_class"].items()}

    loaded = plait.data.load(data)
    for split in loaded.validation, loaded.test:
        found = records(run, *split.files)
        chances = np.array([list(own["probabilities"].values()) for own in found])
        given = np.array([[tag in own["tags"] for tag in TAGS] for own in found])
        np.testing.assert_array_equal(given, chances >= list(thresholds.values()))
        for tag, true, own, ours in zip(TAGS, split.labels.T, chances.T, given.T, strict=True):
            f1, *others = (
                2 * (x & true).sum() / (x.sum() + true.sum())
                for x in [ours, *(own >= own[:, None])]
            )
            assert f1 == pytest.approx(
                max(others) if split is loaded.validation else report["per_class"][tag]["f1"]
            )

    session, notes = exported(run, tmp_path / "m.onnx")
    assert (notes["task"], notes["thresholds"]) == ("multilabel", thresholds)
    logits = session.run(None, {"input": pixels_of(split.files[0])})[0][0]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), chances[0], atol=1e-4)
    assert "with" in inside("review", run, data)
    assert all(
        own["tags"][-1] == "red" for own in records(run, *split.files[:5], "--threshold", "RED=0")
    )
    shown(run, "Test mean average precision", "Validation mean average precision", "Predictions")


@pytest.mark.parametrize("columns", [["year"], ["year", "mass"]])
def test_values(home, tmp_path, columns):
    run, data = tmp_path / "run", home / "values"
    words = [word for name in columns for word in ("--label-column", name)]
    said = inside("train", data, "--task", "regression", *words, "--epochs", 10, "--out", run)
    report = json.loads(inside("evaluate", run, data, "--json"))
    assert report["relative_error"] < 0.4
    loaded = plait.data.load(data, task="regression", label_column=columns)
    guesses = np.array([list(own["values"].values()) for own in records(run, *loaded.test.files)])
    errors, plain = (
        abs(x - loaded.test.labels).mean(0) for x in (guesses, loaded.train.labels.mean(0))
    )
    for name, error, by_guessing in zip(columns, errors, plain, strict=True):
        own = report["per_value"][name]
        assert (own["mean_absolute_error"], own["guessing_the_mean"]) == pytest.approx(
            (error, by_guessing), 1e-3
        )
        assert (
            f"off by {own['mean_absolute_error']:.4g}, and guessing the mean by {by_guessing:.4g}"
            in said
        )
    low, high = report["intervals"]["relative_error"]
    assert low < report["relative_error"] < high

    session, notes = exported(run, tmp_path / "m.onnx")
    made = session.run(None, {"input": pixels_of(loaded.test.files[0])})[0][0]
    np.testing.assert_allclose(made, guesses[0], 1e-4)
    assert (notes["task"], notes["classes"]) == ("regression", columns)
    rows = list(csv.DictReader(io.StringIO(inside("predict", run, *loaded.test.files, "--csv"))))
    assert [float(row["year"]) for row in rows] == guesses[:, 0].tolist()
    worst = latest(opened(run), "images", "worst mistakes")["images"][0]["caption"]
    assert re.match(r"(1,9|2,0)\d\d.*\nis (1,9|2,0)\d\d", worst)
    if len(columns) == 1:
        shown(run, "Test mean absolute error", "Validation relative error")
        assert "step:" in inside("summary", run)
        assert "relative error on 80 test images" in inside(
            "export", run, tmp_path / "8.onnx", "--int8"
        )
        inside("train", data, "--resume", "--epochs", 11, "--out", run)
        tuned = inside(
            "train",
            data,
            "--task",
            "regression",
            *words,
            "--weights",
            run,
            "--lr",
            0,
            "--epochs",
            1,
            "--out",
            tmp_path / "b",
        )
        assert float(tuned.split()[4]) < 0.5 * plain[0]


def scratched(size, seed):
    """Lines one pixel wide, over 1% of the pixels."""
    random, mask = np.random.default_rng(seed), np.zeros(size, np.uint8)
    for _ in range(mask.size // 4000):
        row, column = random.integers(0, np.subtract(size, 40))
        mask[
            (row, slice(column, column + 40))
            if random.random() < 0.5
            else (slice(row, row + 40), column)
        ] = 255
    return (random.integers(120, 200, size) - mask // 3).astype(np.uint8), mask


def test_thin_lines_are_learned_from_patches_and_predicted_by_tiles(tmp_path):
    data, run = tmp_path / "set", tmp_path / "run"
    for n in range(12):
        split, (image, mask) = (
            "test" if n > 9 else "train",
            scratched((260 + n, 330) if n < 11 else (70, 600), n),
        )
        save(data / f"{split}/images/{n}.png", image), save(data / f"{split}/masks/{n}.png", mask)
    assert "in patches of 128x128" in inside("data", data)
    options = "--model", "unet_resnet18", "--patch", 64, "--lr", 0.01, "--out", run
    said = inside("train", data, *options, "--epochs", 7)
    report = json.loads(inside("evaluate", run, data, "--json"))
    assert f"test mean IoU {report['mean_iou']:.2%} on 2 images" in said
    assert report["mean_iou"] > 0.7

    inside("predict", run, data / "test/images", "--out", tmp_path / "made")
    ours, theirs = (
        np.concatenate([pixels_of(folder / f"{n}.png").ravel() for n in (10, 11)]) > 0
        for folder in (tmp_path / "made", data / "test/masks")
    )
    assert (ours & theirs).sum() / (ours | theirs).sum() == pytest.approx(
        report["mean_iou"], abs=1e-3
    )
    (own,) = plait.load_checkpoint(run).predict(scratched((70, 600), 11)[0])
    np.testing.assert_array_equal(own.mask_image(), pixels_of(tmp_path / "made/11.png")[0, 0])

    session, notes = exported(run, tmp_path / "m.onnx")
    assert notes["preprocessing"]["tiled"]
    assert session.get_inputs()[0].shape[1:] == [1, 64, 64]
    assert "mean IoU" in inside("train", data, "--resume", "--epochs", 7, "--out", run)
    assert latest(opened(run), "images", "predictions")["images"]
    save(data / "test/masks/10.png", scratched((270, 330), 99)[1])
    assert plait.review(run, data)[0].file.endswith("test/images/10.png")
    assert plait.explain(run, data / "test/images/11.png").heat.shape == (70, 600)


def test_tiles_take_little_memory_beside_the_image_and_its_mask(tmp_path):
    images, masks = (
        np.stack(own) for own in zip(*(scratched((90, 90), n) for n in range(4)), strict=True)
    )
    data = plait.data.Dataset(plait.data.Split(images[:, None], masks // 255), patch=64)
    net = plait.Network(
        nn.Conv(1, 2, 5, padding=2), loss="dice_cross_entropy", optimizer=optim.Adam(0.1)
    )
    plait.fit(net, data, epochs=5, out=tmp_path, progress=False)
    saved, image = plait.load_checkpoint(tmp_path), scratched((6000, 5000), 0)[0]
    tracemalloc.start()
    try:
        (found,) = saved.predict(image)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * image.size  # The logits of the whole image would take twice that.
    whole = net.predict(saved.preprocessing(image[None, None, :300, :300])).argmax(1)[0]
    assert np.mean(found.mask[:290, :290] == whole[:290, :290]) > 0.9999


def test_a_u_net_gets_a_pretrained_encoder_by_default(tmp_path):
    for n in range(6):
        image, mask = scratched((72, 72), n)
        save(tmp_path / f"set/images/{n}.png", image), save(tmp_path / f"set/masks/{n}.png", mask)
    inside(
        "train", tmp_path / "set", "--epochs", 1, "--freeze", "layer*", "--out", tmp_path / "run"
    )
    saved, weights = (
        plait.load_checkpoint(tmp_path / "run"),
        plait.load_pretrained("timm/resnet18.a1_in1k"),
    )
    assert (saved.description.name, saved.preprocessing.size) == ("unet_resnet18", (72, 72))
    np.testing.assert_array_equal(*(own.state["layer3.1.conv2.weight"] for own in (saved, weights)))


def test_the_options_for_training_reach_fit(home, tmp_path):
    every = "shrink,crop,flip,colour,vertical-flip,rotate=30,scale,resized-crop,erase,mixup,cutmix"
    options = (
        "--augment",
        every,
        "--average",
        "--taper",
        0.1,
        "--optimizer",
        "muon",
        "--best",
        "loss",
    )
    inside("train", home / "tags", *options, "--epochs", 1, "--out", tmp_path)
    inside("train", home / "tags", "--resume", "--epochs", 2, "--out", tmp_path)
    own = plait.load_checkpoint(tmp_path / "last.safetensors").settings
    assert (len(own["augmentation"]), own["augmentation"]["rotate"]) == (11, 30)
    assert (own["average"], own["optimiser"], own["best"]) == (0.999, "Muon", "the lowest loss")
    assert own["optimiser settings"]["taper"] == 0.1
