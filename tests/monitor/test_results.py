"""The page's mistakes, classes and curves for each task, in headless Chromium."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import plait
from plait import nn, optim
from plait.data import Dataset, Split
from plait.train.log import listings
from tests.cli.support import inside
from tests.monitor.support import curves, panel, rows, until, watching


def names(card):
    return card.locator(".file").all_text_contents()


def sizes(page, card):
    """The widths of its pictures, once all are loaded. A missing one has none."""
    script = (
        """own => own.map((x) => ((x.loading = "eager"), x.complete ? x.naturalWidth : null))"""
    )
    until(page, lambda: None not in card.locator("img").evaluate_all(script))
    return list(filter(None, card.locator("img").evaluate_all(script)))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, random = tmp_path_factory.mktemp("results"), np.random.default_rng(0)
    for split, count in {"train": 90, "val": 30, "test": 240}.items():
        for n in range(count):
            kind, label = n % 3, (n + (split == "train" and n == 4)) % 3
            pixels = random.integers(0, 60, (8, 8), np.uint8)
            pixels[2 * kind] += np.uint8(150 * (split == "train" or random.random() < 0.6))
            (folder := home / "set" / split / "abc"[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{n}.png")
    (home / "set/train/a/broken.png").write_text("no")
    inside("train", home / "set", "--epochs", 6, "--out", home / "run")
    return home


def test_mistakes_are_listed_by_file_and_a_cell_opens_its_images(home):
    saved, told = plait.load_checkpoint(home / "run"), {}
    with watching(home / "run") as page:
        card = panel(page, "mistakes")
        for split, folder in ("Validation", "val"), ("Test", "test"):
            page.get_by_role("button", name=split, exact=True).click()
            card.get_by_text(f"{split.lower()} split, epoch {saved.epoch}").wait_for()
            answers = saved.predict(home / "set" / folder)
            told = {str(Path(x.file).relative_to(home / "set")): x.label for x in answers}
            wrong = {name for name, label in told.items() if f"/{label}/" not in name}
            if len(wrong) > 24:
                assert len(names(card)) == 24
                card.get_by_text("Show all").click()
            assert set(names(card)) == wrong
        assert len(wrong) > 24

        true, guess = (first := min(wrong)).split("/")[1], told[first]
        cell = page.locator(f'[title^="{true} taken for {guess}:"] button')
        cell.click()
        if card.get_by_text("Show all").count():
            card.get_by_text("Show all").click()
        assert set(names(card)) == {x for x in wrong if f"/{true}/" in x and told[x] == guess}
        assert len(names(card)) == int(cell.inner_text())
        card.get_by_role("searchbox").fill(first)
        card.get_by_label(f"Enlarge {first}").click()
        address = page.locator("dialog img").evaluate("image => image.src")
        assert ".png" not in address
        picture = Image.open(io.BytesIO(page.request.get(address).body()))
        np.testing.assert_array_equal(picture, Image.open(home / "set" / first))


def test_the_curves_the_mislabels_and_how_the_data_was_read(home):
    report = plait.evaluate(home / "run", home / "set").as_dict()
    with watching(home / "run") as page:
        drawn = curves(page, "ROC curves and their areas")
        for row in rows(panel(page, "scores")):
            own = report["per_class"][name := row["Class"]]
            assert float(row["recall"][:-1]) == pytest.approx(100 * own["recall"], abs=0.051)
            curve = drawn[f"{name} · {own['roc_auc']:.1%}"]
            assert np.trapezoid(curve["y"], curve["x"]) == pytest.approx(own["roc_auc"], abs=0.01)
        assert len(curves(page, "precision and its average")) == 3
        until(page, lambda: names(panel(page, "mislabels")))
        assert names(panel(page, "mislabels"))[0] == "train/c/4.png"
        text = panel(page, "data").inner_text()
        assert ("class folders" in text, "skipped train/a/broken.png" in text) == (True, True)
    inside("report", home / "run")
    assert str(home) not in (home / "run/report.html").read_text()


def test_pictures_come_from_the_files_until_those_move_or_change(home, tmp_path):
    shutil.copytree(home / "set", tmp_path / "set"), shutil.copytree(home / "run", tmp_path / "run")
    listing = json.loads((path := tmp_path / "run/monitor-test.json").read_text())
    assert (len(listing["rows"]), len(listing["pictures"])) == (240, 200)
    # The last one now names another picture, which the run never read.
    Image.new("L", (8, 8)).save(tmp_path / "private.png")
    listing["rows"][-1]["name"] = str(tmp_path / "private.png")
    path.write_text(json.dumps(listing | {"root": str(tmp_path / "set")}))
    with watching(tmp_path / "run") as page:
        card = panel(page, "mistakes")
        for count in 239, 200:
            card.get_by_label("Right ones too").check()
            card.get_by_text("Show all").click()
            assert (len(names(card)), len(sizes(page, card))) == (240, count)
            until(page, lambda: card.locator(".no-picture").count() == 240 - len(sizes(page, card)))
            assert ("have moved or changed" in card.inner_text()) == (count == 200)
            shutil.rmtree(tmp_path / "set", ignore_errors=True)
            page.reload()


def trained(folder, model, loss, x, labels, classes, **options):
    data = Dataset(Split(x, labels), validation=Split(x, labels), classes=classes)
    net = plait.Network(model, loss=loss, optimizer=optim.SGD(0))
    return plait.fit(net, data, epochs=1, out=folder, progress=False, **options)


def copying(width):
    """Its outputs are its standardised pixels."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(width, width))
    model.load_state_dict({"1.weight": np.eye(width, dtype="f"), "1.bias": np.zeros(width, "f")})
    return model


def test_of_hundreds_of_classes_the_weakest_and_the_most_confused_show(tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "_PICTURE_BYTES", 20_000)
    classes = [f"a long name that every one of the classes begins with, {n}" for n in range(300)]
    labels = np.arange(1200) % 300
    guesses = np.where(labels == 7, 250, np.where(np.arange(1200) < 40, labels + 1, labels))
    x = (255 * np.eye(300, dtype=np.uint8))[guesses].reshape(-1, 1, 15, 20)
    trained(tmp_path, copying(300), "cross_entropy", x, labels, classes)
    stored = json.loads((tmp_path / "monitor-validation.json").read_text())["pictures"]
    assert 20_000 < sum(map(len, stored.values())) < 21_000
    with watching(tmp_path) as page:
        assert (
            rows(panel(page, "scores"))[0].items()
            >= {"Class": classes[7], "recall": "0.0%"}.items()
        )
        pair = rows(panel(page, "pairs"))[0]
        assert list(pair.values()) == [classes[7], classes[250], "4", "100.0%"]
        panel(page, "pairs").get_by_role("button", name="4", exact=True).click()
        assert set(names(panel(page, "mistakes"))) == {f"sample {7 + 300 * n}" for n in range(4)}
        labels = page.locator(".matrix th span, .rows .name")
        is_cut = "x => x.scrollWidth > x.clientWidth + 1 || x.scrollHeight > x.clientHeight + 2"
        assert (labels.count() > 48, labels.evaluate_all(f"own => own.some({is_cut})")) == (
            True,
            False,
        )
        assert len(curves(page, "ROC curves and their areas, for the weakest 10")) == 10


def test_tags_values_masks_and_a_pipeline_have_their_own_results(tmp_path):
    random = np.random.default_rng(0)
    tags = random.random((40, 2)) < 0.5
    seen = tags ^ (np.arange(40)[:, None] == [-1, np.flatnonzero(tags[:, 1])[0]])
    x = (255 * seen).astype(np.uint8).reshape(40, 1, 1, 2)
    trained(tmp_path / "tags", copying(2), "binary_cross_entropy", x, tags, ["rust", "wilt"])

    values = random.normal(size=(40, 2))
    values[5] += 30
    trained(tmp_path / "values", copying(2), "huber", x, values, ["mass", "length"])

    masks = random.integers(2, size=(6, 8, 8))
    images = np.stack([1 - masks, masks], 1)[:, [0, 1, 1]].astype(np.uint8) * np.uint8(255)
    masks[3, :4] = 1 - masks[3, :4]
    model = nn.Conv(3, 2, 1)
    model.load_state_dict(
        {"weight": np.eye(2, 3, dtype="f")[..., None, None], "bias": np.zeros(2, "f")}
    )
    trained(tmp_path / "masks", model, "cross_entropy", images, masks, ["background", "crack"])

    own = [(np.float32([[[n % 2, 1 - n % 2]]]), n % 2 if n == 9 else 1 - n % 2) for n in range(20)]
    net = plait.Network(copying(2), optimizer=optim.SGD(0))
    plait.fit(net, own, validation=own, epochs=1, workers=0, out=tmp_path / "own", progress=False)

    with watching(tmp_path) as page:
        card = panel(page, "mistakes")

        def worst(run):
            page.get_by_role("button", name=run, exact=True).click()
            until(page, lambda: names(card))
            return card.locator("figcaption").first.inner_text().splitlines()

        assert worst("own")[:2] == ["sample 9", "is 1"]
        assert (len(names(card)), sizes(page, card)) == (1, [2])

        name, told, said = worst("tags")
        assert name == f"sample {np.flatnonzero(tags[:, 1])[0]}"
        assert ("wilt" in told, "wilt" in said) == (True, False)
        for tag, missed in ("wilt", [name]), ("rust", []):
            panel(page, "scores").get_by_role("button", name=tag).click()
            assert names(card) == missed
        assert len(curves(page, "precision and its average")) == 2

        assert worst("values")[0] == "sample 5"
        assert curves(page, "mass: predicted against true")[""]["x"] == pytest.approx(values[:, 0])
        assert {row["Value"] for row in rows(panel(page, "scores"))} == {"mass", "length"}

        name, _, said = worst("masks")
        found, true = images[3, 1] > 0, masks[3] > 0
        assert (name, said) == (
            "sample 3",
            f"IoU {(found & true).sum() / (found | true).sum():.1%}",
        )
        page.locator('[title^="crack taken for background"] button').click()
        assert (names(card), sizes(page, card)) == (["sample 3"], [24])
        assert "Validation accuracy" not in page.inner_text("#progress")
