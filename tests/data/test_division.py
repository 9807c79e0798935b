"""No picture, and no group, is both trained on and scored."""

import random
import shutil

import numpy as np
import pytest
from PIL import Image

import plait
from plait import nn, optim
from plait.data import scoring
from plait.data.dataset import record_of
from plait.data.feeding.splits import DatasetSupply
from plait.data.framing import Wishes
from plait.data.options import Options
from tests.data.files import save
from tests.data.public import Files, photo


def pictures_in(split):
    return {image.tobytes() for image in split.images[:]} if split else set()


def test_a_side_depends_on_no_option_name_or_other_file(tmp_path):
    for n in range(120):
        save(tmp_path / f"{'ab'[n % 2]}/{n}.jpg", photo(str(n), 64))

    def held(**options):
        data = plait.data.load(tmp_path, **options)
        pool, chosen = data.loaded_from.division.members["validation"]
        return {pool.part.images[n].read_bytes() for n in np.flatnonzero(chosen)}

    before = held()
    assert 4 < len(before) < 24
    assert held(size=8) == held(channels=1, size=(9, 7), crop=0.5) == before
    for path in list(tmp_path.glob("a/*")):
        path.rename(path.with_name(f"x{path.name[::-1]}.jpg"))
    new = save(tmp_path / "a/0000.jpg", photo("new", 64))
    assert held() - {new.read_bytes()} == before


def test_copies_in_any_format_are_on_one_side_and_named(tmp_path, caplog):
    for n in range(100):
        with Image.open(save(tmp_path / f"{'ab'[n % 2]}/{n}.jpg", photo(str(n), 64))) as image:
            save(tmp_path / f"{'ab'[n % 2 and n > 1]}/copy{n}.png", image.convert("RGBA"))
    data = plait.data.load(tmp_path, size=4)
    pool, chosen = data.loaded_from.division.members["validation"]
    numbers = [pool.part.images[n].stem.removeprefix("copy") for n in np.flatnonzero(chosen)]
    assert len(numbers) == 2 * len(set(numbers)) > 0
    assert (
        f"copies with different labels: {tmp_path}/a/copy1.png, {tmp_path}/b/1.jpg" in caplog.text
    )
    assert "copies: " in str(data)


def test_copies_across_given_splits_are_left_out_of_the_score(tmp_path, caplog):
    for split, numbers in ("train", range(10)), ("val", range(8, 14)), ("test", (0, 13, 14, 15)):
        for n in numbers:
            save(tmp_path / f"{split}/{'ab'[n % 2]}/{split}{n}.png", photo(str(n)))
    data = plait.data.load(tmp_path)
    assert (len(data.train), len(data.validation), len(data.test)) == (10, 4, 2)
    assert f"test0.png: it is a copy of {tmp_path}/train/a/train0.png" in caplog.text


@pytest.mark.parametrize(
    ("title", "option"), [("who", "who"), ("Patient ID", None), ("who", "folder")]
)
def test_a_group_is_on_one_side(tmp_path, title, option):
    files = Files(tmp_path)
    for n in range(120):
        save(tmp_path / f"{'ab'[n % 2]}/case{n // 4}/{n}.png", np.full((2, 2), n, np.uint8))
    files.text("info.csv", f"file,{title}", *(f"{n}.png,P{n // 4}" for n in range(120)))
    options = {"labels": "folders"} if option == "folder" else {}
    data = plait.data.load(tmp_path, group_column=option, **options)
    trained, held = ({*(x.images[:, 0, 0, 0] // 4)} for x in (data.train, data.validation))
    assert held
    assert not trained & held


def test_a_group_in_two_given_splits_is_left_out_of_the_score(tmp_path):
    files = Files(tmp_path)
    for n in range(12):
        files.image(f"{n}.png")
    rows = [f"{n}.png,{n % 2},{'train' if n < 7 else 'test'},{'abcd'[n // 3]}" for n in range(12)]
    files.text("x.csv", "file,label,split,who", *rows)
    assert len(files.loaded(group_column="who").test) == 3


def test_patients_do_not_cross_given_splits_or_come_back_in_other_data(tmp_path):
    files = Files(tmp_path / "set")
    for n in range(24):
        files.image(f"{n}.png")
    for name, own in ("train", range(14)), ("test", range(14, 24)):
        files.text(f"{name}.csv", "file,label,patient_id", *(f"{n},{n % 2},P{n // 4}" for n in own))
    data = files.loaded()
    assert len(data.test) == 8
    assert len(files.loaded(group_column="none").test) == 10
    model = scoring.Model(
        "classification", "01", Wishes(preprocessing=data.preprocessing), record_of(data)
    )
    assert scoring.load(files.root / "test.csv", model, Options(), {}).left_out == 2


def test_a_history_goes_with_the_weights_into_splits_of_ones_own(caplog):
    whole = plait.data.Split(np.array([photo(str(n), 4).T for n in range(12)]), np.arange(12) % 3)
    net = plait.Network(nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), optimizer=optim.SGD(0.1))
    fresh = net.state_dict()

    def validated(train, validation):
        data = plait.data.Dataset(whole.take(train), validation=whole.take(validation))
        return plait.fit(net, data, epochs=1, batch_size=1, progress=False)[0].validation.samples

    assert validated(slice(6), slice(6, 12)) == 6
    assert validated(slice(9, 12), slice(4, 9)) == 3
    assert "has 3 images in place of 5" in caplog.text
    net.load_state_dict(fresh)
    assert validated(slice(6, 12), slice(6)) == 6


def changed(folder, r):
    """Adds, renames, copies and moves some files."""
    for _ in range(r.randint(1, 6)):
        old, name = r.choice(sorted(folder.glob("*/*"))), f"{r.random()}"
        new = folder / r.choice("aabc") / f"{name}.png"
        match r.choice(["add", "rename", "copy", "convert"]):
            case "add":
                save(new, photo(name, 4))
            case "rename":
                old.rename(old.with_stem(name))
            case "copy":
                shutil.copy(old, new.with_suffix(old.suffix))
            case "convert":
                with Image.open(old) as image:
                    save(new.with_suffix(".bmp"), image)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.full) for n in range(4, 40))]
)
def test_no_trained_image_is_ever_scored(tmp_path, seed, monkeypatch):
    """Over a line of runs, each of which starts from the one before, while the files change."""
    r, folder, trained, scored = random.Random(seed), tmp_path / "set", set(), []
    for name, count in {"a": r.randint(5, 30), "b": r.randint(1, 4), "c": 2}.items():
        for n in range(count):
            save(folder / f"{name}/{n}.png", photo(f"{seed}{name}{n}", 4))
    epoch, validation = DatasetSupply.epoch, DatasetSupply.validation

    def validating(supply, *more):
        scored.append(pictures_in(supply.data.validation))
        return validation(supply, *more)

    def training(supply, *more):
        trained.update(pictures_in(supply.data.train))
        return epoch(supply, *more)

    monkeypatch.setattr(DatasetSupply, "validation", validating)
    monkeypatch.setattr(DatasetSupply, "epoch", training)
    model, compared = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), 0
    for generation in range(6):
        run, data = tmp_path / str(generation), plait.data.load(folder)
        net = plait.Network(model, optimizer=optim.SGD(0.1))
        plait.fit(net, data, epochs=1, batch_size=1, out=run, progress=False)
        changed(folder, r)
        saved = plait.load_checkpoint(run)
        wishes = Wishes(preprocessing=saved.preprocessing)
        about = scoring.Model("classification", "abc", wishes, saved.record)
        found = scoring.load(folder, about, Options(), {})
        for own in *scored, pictures_in(found.split):
            assert not own & trained
            compared += len(own)
        scored.clear()
        if generation % 2:  # Otherwise the model itself remembers.
            model = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
            model.load_state_dict(saved.state)
    assert compared > 6
