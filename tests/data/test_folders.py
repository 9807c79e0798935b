import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import plait
from tests.data.files import CLASSES, class_folders, contents, expected, pictures, save, squares


def load(path, **options):
    return plait.data.load(path, hold_out=0, **options)


def test_class_folders_with_all_that_people_leave_in_them(tmp_path, caplog):
    root = class_folders(tmp_path / "download" / "pets")
    for stray in ".DS_Store", "cat/._000.png", "cat/Thumbs.db", "dog/notes.txt", "about.csv":
        (root / stray).write_text("junk")
    for hidden in ".ipynb_checkpoints", "cat/.ipynb_checkpoints", "__MACOSX":
        save(root / hidden / "x.png", pictures()[0][0])
    (root / "cat/000.png").rename(root / "cat/Mon chat été.PNG")
    (root / "cat/003.png").rename(root / "cat/no extension")
    (root / "dog/2019").mkdir()
    (root / "dog/001.png").rename(root / "dog/2019/really a png.jpg")
    (root / "dog/loop").symlink_to(root)
    (root / CLASSES[2]).rename(root / unicodedata.normalize("NFD", CLASSES[2]))
    for path in root, tmp_path:
        data = load(path)
        assert (data.classes, data.skipped, caplog.text) == (CLASSES, (), "")
        assert contents(data.train, data.classes) == expected(*pictures())


def test_unreadable_images_are_named_skipped_and_counted(tmp_path, caplog):
    class_folders(tmp_path)
    (tmp_path / "cat/half.png").write_bytes((tmp_path / "cat/000.png").read_bytes()[:80])
    (tmp_path / "dog/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "dog/gone.jpg").symlink_to("nowhere")
    for _ in "cold", "warm":
        caplog.clear()
        data = load(tmp_path)
        assert contents(data.train, data.classes) == expected(*pictures())
        assert len(data.skipped) == 3
        assert all(x in caplog.text for x in ("half.png", "phone.HEIC", "gone.jpg", "3 files"))


def test_mixed_sizes_and_grey_with_colour(tmp_path):
    class_folders(tmp_path)
    save(tmp_path / "cat/a.png", np.full((40, 90), 77, np.uint8))
    data = load(tmp_path)
    assert data.train.images.shape == (13, 3, 8, 8)
    assert (data.train.images[4] == 77).all()
    assert load(tmp_path, size=(5, 6), channels=1).train.images[:2].shape == (2, 1, 5, 6)


def test_grey_files_give_one_channel_and_large_ones_are_reduced(tmp_path):
    for name in "2", "10":
        save(tmp_path / name / "x.jpg", np.zeros((300, 400), np.uint8))
    data = load(tmp_path)
    assert (data.train.images.shape, data.classes) == ((2, 1, 112, 144), ("2", "10"))


def test_splits_match_classes_by_name(tmp_path):
    for n, split in enumerate(("Train", "valid", "test")):
        class_folders(tmp_path / split, seed=n)
    shutil.rmtree(tmp_path / "test/cat")
    shutil.rmtree(tmp_path / "test/dog")
    data = plait.data.load(tmp_path)
    assert contents(data.validation, CLASSES) == expected(*pictures(seed=1))
    assert (len(data.train), data.test.labels.tolist()) == (12, [2] * 4)
    save(tmp_path / "test/fox/x.png", pictures()[0][0])
    with pytest.raises(plait.DataError, match="test split has the class 'fox', which the train"):
        plait.data.load(tmp_path)


def test_a_test_folder_without_labels_is_left_out(tmp_path, caplog):
    class_folders(tmp_path / "train")
    save(tmp_path / "test/x.png", pictures()[0][0])
    assert load(tmp_path).test is None
    assert "left out" in caplog.text


def test_a_small_set_still_gets_a_validation_image_of_each_class(tmp_path):
    data = plait.data.load(class_folders(tmp_path))
    assert set(data.validation.labels) == set(data.train.labels) == {0, 1, 2}


@pytest.mark.parametrize("folders", [[""], ["train", "test"]])
def test_images_without_labels_are_refused(tmp_path, folders):
    for folder in folders:
        save(tmp_path / folder / "x.png", pictures()[0][0])
    with pytest.raises(plait.DataError, match="its images have no labels"):
        load(tmp_path)


def as_palette(mask):
    image = Image.fromarray(mask // 255).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 64])
    return image


@pytest.mark.parametrize(
    ("image_path", "mask_path", "stored", "names"),
    [
        ("images/{}.png", "masks/{}.png", np.copy, ("0", "255")),
        ("train/images/{}.bmp", "train/masks/{}_mask.gif", np.copy, ("0", "255")),
        ("images/train/{}.png", "annotations/train/{}.png", lambda m: m // 255, ("0", "1")),
        ("train/{}.png", "train_masks/{}_mask.png", np.copy, ("0", "255")),
        ("images/{}.png", "ground_truth/{}.png", np.copy, ("0", "255")),
        ("case {0}/{0}.png", "case {0}/{0}_mask.png", np.copy, ("0", "255")),
        ("{}.png", "{}_mask.png", lambda m: m > 0, ("0", "255")),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png", as_palette, ("0", "#800040")),
        ("images/{}.png", "masks/{}.png", lambda m: m.repeat(2, 0).repeat(2, 1), ("0", "255")),
    ],
)
def test_images_with_masks(tmp_path, image_path, mask_path, stored, names):
    images, masks = squares()
    for n, (image, mask) in enumerate(zip(images, masks, strict=True)):
        save(tmp_path / image_path.format(n), image)
        save(tmp_path / mask_path.format(n), stored(mask))
    save(tmp_path / image_path.format("alone"), images[0])
    data = load(tmp_path)
    assert (data.classes, len(data.skipped)) == (names, 1)
    np.testing.assert_array_equal(data.train.images[:], images[:, None])
    np.testing.assert_array_equal(data.train.labels[:], masks // 255)


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("0.png", np.arange(256, dtype=np.uint8).reshape(16, 16), "over 200 values"),
        ("0.png", np.zeros((16, 32), np.uint8), "it is 32x16, and its image 16x16"),
        ("other.png", squares()[1][0], "no mask here has the name of an image"),
    ],
)
def test_masks_that_cannot_be_right(tmp_path, name, mask, message):
    save(tmp_path / "images/0.png", squares()[0][0])
    save(tmp_path / "masks" / name, mask)
    with pytest.raises(plait.DataError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "pattern",
    ["pets_{split}/{name}", "{split}2017/{name}", "{name}/{split}", "{split}/{split}/{name}"],
)
def test_other_ways_to_mark_splits(tmp_path, pattern):
    for seed, split in enumerate(("train", "test")):
        for n, (image, label) in enumerate(zip(*pictures(seed=seed), strict=True)):
            save(tmp_path / pattern.format(split=split, name=CLASSES[label]) / f"{n}.png", image)
    data = load(tmp_path)
    assert contents(data.train, data.classes) == expected(*pictures())
    assert contents(data.test, data.classes) == expected(*pictures(seed=1))


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["bus/2019", "car/2019", "train/2019", "train/2020"], ["bus", "car", "train"]),
        (["bullet train", "steam train", "test tube", "tram"], None),
        (["car", "train"], None),
        (["mask", "no_mask"], None),
        (["a/images", "a/masks", "b/images", "b/masks"], ["a", "b"]),
    ],
)
def test_classes_with_misleading_names(tmp_path, folders, classes):
    for folder in folders:
        save(tmp_path / folder / "x.png", pictures()[0][0])
    data = load(tmp_path)
    assert list(data.classes) == (classes or folders)
    assert len(data.train) == sum(not folder.endswith("masks") for folder in folders)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "id,name\n000,stop\n001,go\n"),
        ("../labels.csv", "id,name\n000,stop\n001,go\n002,wait\n"),
        ("../metadata.csv", "key,value\nby,me\n"),
    ],
)
def test_what_lies_beside_class_folders_does_not_take_over(tmp_path, name, content):
    (class_folders(tmp_path / "set") / name).write_text(content)
    if "metadata" in name:
        save(tmp_path / "docs/preview.png", pictures()[0][0])
    assert contents(load(tmp_path).train, CLASSES) == expected(*pictures())
