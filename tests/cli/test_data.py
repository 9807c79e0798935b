"""Sets in the shapes that people bring, from `plait data` to a score."""

import json
import shlex

import numpy as np
import pytest
from PIL import Image

import plait
from tests.cli.support import accuracy, command
from tests.data.files import CLASSES, class_folders, pictures, save
from tests.data.public import Files, blob


def printed(*words, cwd):
    done = command(*words, "--json", cwd=cwd)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_data_prints_the_reading_and_draws_a_sheet(tmp_path):
    class_folders(tmp_path / "set/train", 30)
    save(tmp_path / "set/test/x.png", pictures()[0][0])
    save(tmp_path / "set/train/cat/again.bmp", pictures(30)[0][0])
    (tmp_path / "set/train/cat/bad.jpg").write_text("junk")
    facts = printed("data", "set", "--size", "6x10", "--crop", cwd=tmp_path)
    assert (facts["task"], facts["shape"], facts["crop"]) == ("classification", [3, 6, 10], 1)
    assert [sum(own[name] for own in facts["counts"].values()) for name in CLASSES] == [11, 10, 10]
    assert facts["copies"] == [["set/train/cat/000.png", "set/train/cat/again.bmp"]]
    assert (facts["unused"], len(facts["skipped"])) == ({"without a label": ["test/x.png"]}, 1)
    for _ in "new", "again":
        done = command("data", "set", "--out", "sheet.png", cwd=tmp_path)
        assert all(
            x in done.stdout for x in ("class folders", "test/x.png", "bad.jpg", "again.bmp")
        )
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert len(sheet.getcolors(1 << 20)) > 1000
    assert (
        "exists already" in command("data", "set", "--out", "set/test/x.png", cwd=tmp_path).stderr
    )


@pytest.mark.full
def test_a_table_of_dim_deep_images_trains_and_the_run_remembers_how(tmp_path):
    files, random, (y, x) = Files(tmp_path / "set"), np.random.default_rng(0), np.mgrid[:16, :16]
    for n in range(90):
        pixels = 65 + 35 * ((x if n % 2 else y) // 2 % 2) + random.integers(-8, 9, (16, 16))
        pixels[0, 0] = 1023
        save(files.root / f"part_{n // 45}/IMG_{n}.tif", pixels.astype(np.uint16))
    rows = [f"IMG_{n},{'狗猫'[n % 2]},{'fm'[n // 2 % 2]},P{n // 3}" for n in range(90)]
    files.text("metadata.csv", "image,dx,sex,who", *rows, encoding="gbk")
    flags = ["--group-column", "who"]
    for wanted in "--encoding gbk", "--label-column dx":
        assert f"({wanted})" in command("train", "set", *flags, cwd=tmp_path).stderr
        flags += shlex.split(wanted)
    done = command("train", "set", *flags, "--epochs", 8, cwd=tmp_path)
    assert accuracy(done) == 100
    assert "classification, from the labels in column dx of metadata.csv" in done.stderr
    report = printed("evaluate", "runs/set", "set", cwd=tmp_path)
    assert (report["accuracy"], report["samples"] + report["left_out"]) == (1, 90)
    assert f"on {report['samples']} images" in done.stdout
    assert (
        printed("evaluate", "runs/set", "set", "--include-trained", cwd=tmp_path)["samples"] == 90
    )
    assert accuracy(command("train", "set", "--resume", "--epochs", 9, cwd=tmp_path)) == 100
    assert printed("predict", "runs/set", "set/part_0/IMG_1.tif", cwd=tmp_path)["label"] == "猫"
    assert (
        "grouped by column who"
        in command("data", "set", *flags[2:], "--weights", "runs/set", cwd=tmp_path).stdout
    )
    # Other data need not have what the options named.
    for n, name in enumerate("狗猫"):
        save(tmp_path / f"other/{name}/1.png", (65 + 35 * ((x if n else y) // 2 % 2)).astype("u2"))
    assert printed("evaluate", "runs/set", "other", cwd=tmp_path)["samples"] == 2


@pytest.mark.full
def test_a_segmenter_with_four_bands_and_a_void_trains_and_scores_what_counts(tmp_path):
    random, voids = np.random.default_rng(0), 0
    for split, count in ("train", 32), ("val", 6):
        for n in range(count):
            ids = np.pad(blob(f"{split}{n}", (0, 1, 2, 255)), (0, 1))
            bands = random.integers(0, 60, (17, 17, 4), np.uint8)
            bands[..., 3] += np.minimum(ids, 2) * 90
            save(tmp_path / f"set/tiles/{split}/{n}.tif", bands)
            save(tmp_path / f"set/cover/{split}/{n}_ids.png", ids)
            voids += (ids == 255).sum() * (split == "val")
    score = accuracy(
        command("train", "set", "--epochs", 10, "--lr", 0.01, cwd=tmp_path), "mean IoU"
    )
    report = printed("evaluate", "runs/set", "set", cwd=tmp_path)
    assert score == pytest.approx(100 * report["mean_iou"], abs=0.01)
    assert min(own["iou"] for own in report["per_class"].values()) > 0.8
    assert (report["classes"], np.sum(report["confusion"])) == (
        ["0", "1", "2"],
        6 * 17 * 17 - voids,
    )
    assert len(plait.load_checkpoint(tmp_path / "runs/set").preprocessing.mean) == 4
    assert command("data", "set", "--out", "sheet.png", cwd=tmp_path).returncode == 0
