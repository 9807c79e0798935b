"""Sets for segmentation, as public ones unpack, and what the values of their masks mean."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

import plait
from tests.data.files import save
from tests.data.public import SIDE, Files, blob, photo


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("scans/{n}.png", "lesions/{n}.png"),
        ("Aufnahmen/{n}.png", "Befunde/{n}.png"),
        ("images_for_segmentation/{n}.png", "masks/{n:03}.png"),
        ("im/case{n}.png", "gt/case{n}seg.png"),
        ("images/t{n}_0000.png", "masks/t{n}_0000_mask.png"),
        ("Original/{n}.tif", "Ground Truth/{n}.tif"),
        ("PNGImages/Ped{n:05}.png", "PedMasks/Ped{n:05}_mask.png"),
        ("701_StillsRaw_full/seq_{n}.png", "LabeledApproved_full/seq_{n}_L.png"),
        ("images/{n:02}_training.tif", "1st_manual/{n:02}_manual1.gif"),
        ("img{n}.png", "mask{n}.png"),
        ("{n}_sat.bmp", "{n}_roads.png"),
        ("Imgs/{n}.bmp", "Imgs/{n}.png"),
        ("im{n:04}.ppm", "im{n:04}.ah.ppm"),
        ("image_2/um_{n:06}.png", "gt_image_2/um_road_{n:06}.png"),
        ("case{n}/image.png", "case{n}/mask.png"),
        ("P{n}/P{n}_Image/P{n}.bmp", "P{n}/P{n}_lesion/P{n}_lesion.bmp"),
        ("Tile {a}/images/part_{b}.png", "Tile {a}/masks/part_{b}.png"),
        ("TCGA_{a}/TCGA_{a}_{b}.tif", "TCGA_{a}/TCGA_{a}_{b}_mask.tif"),
        ("JPEGImages/480p/{w}/{b:05}.png", "Annotations/480p/{w}/{b:05}.png"),
        ("imagesTr/case_{n:03}_0000.png", "labelsTr/case_{n:03}.png"),
        ("images/{w}/{w}{b}.png", "masks/{w}{b}.png"),
        ("images/{w}{c}.png", "outlines/{w}{c}.png"),
        ("images/tile_{d}_{b}.png", "masks/tile_{d}_{b}.png"),
        ("mask_data/images/{n}.png", "mask_data/annotations/trimaps/{n}.png"),
    ],
)
@pytest.mark.parametrize("count", [6, pytest.param(48, marks=pytest.mark.full)])
def test_masks_pair_with_their_images_by_name(files, image, mask, count):
    for n in range(count):
        a, b = n % 3, n // 3
        pieces = {
            "n": n,
            "a": a,
            "b": b,
            "c": chr(97 + b),
            "d": a - 1,
            "w": ["bear", "car", "elk"][a],
        }
        files.pair(image.format(**pieces), mask.format(**pieces))
    assert not files.check().skipped


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("{split}/images/{n}.png", "{split}/gt/{n}.png"),
        ("images/{split}/{n}.png", "annotations/{split}/{n}.png"),
        ("Task1-2_{split}_Input/I_{n}.png", "Task1_{split}_GroundTruth/I_{n}_segmentation.png"),
        ("DUTS-{short}/DUTS-{short}-Image/{n}.png", "DUTS-{short}/DUTS-{short}-Mask/{n}.png"),
        ("{split}/{split}{n}.png", "masks/{split}{n}.png"),
        ("{split}A_{n}.bmp", "{split}A_{n}_anno.bmp"),
    ],
)
def test_masks_in_splits(files, image, mask):
    for split, short in ("train", "TR"), ("test", "TE"):
        for n in range(8):
            files.pair(*(x.format(split=split, short=short, n=n) for x in (image, mask)), split)
    files.check()


def test_test_images_without_masks_do_not_take_their_namesakes(files):
    for n in range(8):
        files.pair(f"train/{n}.png", f"masks/{n}.png")
        files.image(f"test/{n}.png")
    assert "test/0.png" in str(files.check())


def test_two_kinds_of_mask(files):
    for n in range(12):
        files.pair(f"images/{n:02}_training.tif", f"1st_manual/{n:02}_manual1.gif")
        files.mask(f"mask/{n:02}_training_mask.gif")
    assert files.refused("masks could be") == [{"masks": "1st_manual"}, {"masks": "mask"}]
    assert "mask/00_training_mask.gif" in str(files.check(masks="1st_manual"))
    with pytest.raises(plait.DataError, match="matches no file"):
        files.loaded(masks="2nd_manual")


def test_a_picture_of_the_masks_is_neither_mask_nor_image(files):
    for n in range(12):
        files.pair(f"{n}_json/img.png", f"{n}_json/label.png")
        files.image(f"{n}_json/label_viz.png")
    files.check()


def test_masks_of_objects_are_set_aside_only_for_masks_of_classes(files):
    for n in range(12):
        files.pair(f"images/{n}.png", f"object_masks/{n}.png")
        files.mask(f"fov/{n}.png")
    files.check(**files.refused("fov, object_masks")[1])


@pytest.mark.parametrize("follows", [True, False])
def test_with_no_name_to_go_by_masks_must_follow_their_images(files, follows):
    y, x = np.mgrid[:SIDE, :SIDE]
    for n in range(12):
        save(files.root / f"b/{n}.png", mask := blob(str(n)))
        save(files.root / f"a/{n}.png", (5 * x + 3 * y + n + mask // 4 * follows).astype("u1"))
    if not follows:
        assert files.refused("may be masks, or a class")[0] == {"masks": "b"}
    assert files.loaded(**{} if follows else {"masks": "b"}).classes == ("0", "255")


def test_lists_of_images_with_their_masks(files):
    for n in range(8):
        files.pair(f"images/p{n}.png", f"masks/p{n}.png", "train" if n < 5 else "validation")
    for name, own in ("train", range(5)), ("val", range(5, 8)):
        files.text(f"{name}.txt", *(f"images/p{n}.png masks/p{n}.png" for n in own))
    files.check()


def test_several_kinds_of_mask_with_no_name_to_go_by(files):
    for n in range(12):
        files.pair(f"fundus/case{n}.png", f"disc/case{n}.png")
        files.mask(f"cup/case{n}.png")
        files.mask(f"vessel/case{n}.png")
    files.check(**files.refused("any of cup, disc, vessel")[1])


@pytest.mark.parametrize("seed", range(6))
def test_two_classes_of_black_and_white_noise_are_no_masks(files, seed):
    random = np.random.default_rng(seed)
    for name in (f"{c}/{n}.png" for c in "01" for n in range(8)):
        save(files.root / name, random.integers(0, 2, (SIDE, SIDE), np.uint8) * 255)
    assert files.loaded().classes == ("0", "1")


def test_lists_may_name_folders(files):
    for video, n in ((video, n) for video in ("bear", "car", "elk") for n in range(4)):
        split = "validation" if video == "elk" else "train"
        files.pair(f"JPEGImages/{video}/{n}.png", f"Annotations/{video}/{n}.png", split)
    files.text("ImageSets/train.txt", "bear", "car")
    files.text("ImageSets/val.txt", "elk")
    files.check()


def test_two_raters_beside_each_image(files):
    for n in range(12):
        stem = f"Image_{n // 2:02}{'LR'[n % 2]}"
        files.pair(f"{stem}.bmp", f"{stem}_2ndHO.png")
        files.mask(f"{stem}_1stHO.png")
    files.check(**files.refused("1stHO, 2ndHO")[1])


def test_two_kinds_of_image(files):
    for n in range(12):
        files.pair(f"B/{n}.png", f"label/{n}.png")
        files.image(f"A/{n}.png")
    files.check(**files.refused("images could be any of A, B")[1])


def test_street_scenes_take_the_classes_and_not_the_instances_or_colours(files):
    for folder, split, towns in (
        ("train", "train", ("ulm", "bonn")),
        ("val", "validation", ("jena",)),
    ):
        for town, n in ((town, n) for town in towns for n in range(6)):
            stem = f"{folder}/{town}/{town}_{n:06}_000019"
            image, mask = (
                f"leftImg8bit/{stem}_leftImg8bit.png",
                f"gtFine/{stem}_gtFine_labelIds.png",
            )
            files.pair(image, mask, split, (0, 7, 26))
            ids = blob(mask, (0, 1, 2))
            save(files.root / f"gtFine/{stem}_gtFine_instanceIds.png", ids.astype(np.uint16) * 1000)
            save(
                files.root / f"gtFine/{stem}_gtFine_color.png", np.dstack([ids * 60, ids, ids * 9])
            )
            files.text(f"gtFine/{stem}_gtFine_polygons.json", '{"imgHeight": 16, "objects": [{}]}')
    assert files.check().classes == ("0", "7", "26")
    assert files.loaded(masks="instanceIds").classes == ("0", "1000", "2000")


def test_masks_in_a_folder_outside(tmp_path):
    files = Files(tmp_path / "set")
    for n in range(6):
        files.pair(f"{n}.png", f"../drawn/{n}.png")
    files.check(masks=tmp_path / "drawn")
    files.check(masks="../drawn")
    with pytest.raises(plait.DataError, match="matches no file"):
        files.loaded(masks=tmp_path)  # A folder above the set is not searched.


@pytest.mark.parametrize(
    ("image", "mask"),
    [("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask.png"), ("{c}/images/{n}.png", "{c}/masks/{n}.png")],
)
def test_class_folders_with_masks_in_them_can_be_either(files, image, mask):
    for c, n in ((c, n) for c in ("benign", "malignant") for n in range(6)):
        files.pair(image.format(c=c, n=n), mask.format(c=c, n=n))
    by_masks, by_classes = files.refused("it has both images with masks")
    files.check(**by_masks)
    data = files.loaded(**by_classes)
    assert (data.classes, len(data.train)) == (("benign", "malignant"), 12)


def test_masks_and_lists_of_classes_can_be_either(files):
    names = [f"{('Bengal', 'great_dane')[n % 2]}_{n}" for n in range(12)]
    for n, name in enumerate(names):
        split = "train" if n < 8 else "test"
        files.pair(f"images/{name}.png", f"annotations/trimaps/{name}.png", split, (2, 1, 3))
    rows = [f"{name} {1 + n % 2} {1 + n % 2} 1" for n, name in enumerate(names)]
    files.text("annotations/list.txt", "#Image CLASS-ID SPECIES BREED ID", *rows)
    files.text("annotations/trainval.txt", *rows[:8])
    files.text("annotations/test.txt", *rows[8:])
    by_masks, by_classes = files.refused("it has both")
    files.check(**by_masks)
    data = files.loaded(**by_classes)
    assert (data.classes, len(data.train), len(data.test)) == (("Bengal", "great_dane"), 8, 4)


@pytest.mark.parametrize(
    "classes",
    [
        ("cat", "dog"),
        ("mask", "no_mask"),
        ("mask", "face"),
        ("real", "fake"),
    ],
)
@pytest.mark.parametrize("drawn", [False, True])
def test_classes_with_the_same_names_are_not_masks(files, classes, drawn):
    for name in (f"{c}/{n}.png" for c in classes for n in range(6)):
        save(files.root / name, blob(name) if drawn else photo(name))
    assert files.loaded().classes == tuple(sorted(classes))


def test_a_class_whose_name_ends_in_mask(files):
    for c, n in ((c, n) for c in ("face", "face_mask") for n in range(6)):
        files.image(f"{c}/{n}.jpg", c)
    files.check()


def test_real_pictures_on_black_are_not_masks(files):
    sample = plait.data.fashion_mnist_sample().train
    for label in range(10):
        for n, image in enumerate(sample.images[sample.labels == label][:8]):
            save(files.root / f"{'abcdefghij'[label]}/{n}.png", image[0])
    assert len(files.loaded().classes) == 10
    for other in "abcdeghij":  # Sandals are the most like masks.
        assert len(files.loaded(exclude=[x for x in "abcdeghij" if x != other]).classes) == 2


def test_the_task_overrules_what_looks_like_masks(files):
    for n in range(6):
        files.pair(f"photo/{n}.png", f"sketch/{n}.png")
    assert files.loaded(task="classification").classes == ("photo", "sketch")


def test_a_mask_for_each_object_is_not_taken_for_samples(files):
    for n in range(12):
        files.image(f"id{n}/images/id{n}.png")
        for k in range(3):
            files.mask(f"id{n}/masks/nucleus{n}x{k}.png")
    with pytest.raises(plait.DataError):
        files.loaded()


def test_a_table_of_images_and_masks_with_splits(files):
    for n in range(8):
        files.pair(f"a/{n}.png", f"b/{7 - n}.png", "train" if n < 6 else "test")
    rows = [f"{n},{'train' if n < 6 else 'test'},a/{n}.png,b/{7 - n}.png" for n in range(8)]
    files.text("metadata.csv", "image_id,split,sat_image_path,mask_path", *rows)
    files.text("class_dict.csv", "name,r,g,b", "land,0,0,0", "road,255,255,255")
    files.check()


@pytest.mark.parametrize("order", ["columns", "rows"])
def test_run_lengths_need_their_order(files, order):
    rows = []
    for n in range(8):
        mask = blob(str(n), (0, 1) if n else (0,))
        files.image(f"train/p{n}.png", mask.astype(np.int64).tobytes())
        edges = np.flatnonzero(
            np.diff(np.r_[0, (mask.T if order == "columns" else mask).ravel(), 0])
        )
        rows.append(f"p{n}.png," + " ".join(f"{a + 1} {b - a}" for a, b in edges.reshape(-1, 2)))
    files.text("train_masks.csv", "img,rle_mask", *rows)
    assert {"pixel_order": order} in files.refused("run lengths")
    assert files.check(pixel_order=order).classes == ("0", "255")


def with_palette(ids, colours):
    palette = np.zeros((256, 3), np.uint8)
    palette[list(colours)] = list(colours.values())
    (image := Image.fromarray(ids)).putpalette(palette.tobytes())
    return image


VOC = {1: (128, 0, 0), 2: (0, 128, 0), 255: (224, 224, 192)}


def test_a_void_border_and_the_lists_that_fit_the_masks(files):
    for n in range(30):
        files.image(f"VOC/JPEGImages/{n}.jpg")
    for n in range(20):
        ids = np.zeros((SIDE, SIDE), np.uint8)
        ids[3:13, 3:13], ids[4:12, 4:12] = 255, 1 + n % 2
        for kind in "Class", "Object":
            save(files.root / f"VOC/Segmentation{kind}/{n}.png", with_palette(ids, VOC))
    for folder, lists in (
        ("Segmentation", (range(10), range(10, 20))),
        ("Main", (range(0, 30, 2), range(1, 30, 2))),
    ):
        for name, own in (
            ("train", lists[0]),
            ("val", lists[1]),
            ("trainval", [*lists[0], *lists[1]]),
        ):
            files.text(f"VOC/ImageSets/{folder}/{name}.txt", *own)
    files.text(
        "VOC/ImageSets/Main/cat_train.txt",
        *(f"{n} {(-1, 1)[n % 4 > 0]:2}" for n in range(0, 30, 2)),
    )
    data = files.loaded(hold_out=None)
    assert (data.classes, len(data.train), len(data.validation)) == (
        ("0", "#008000", "#800000"),
        10,
        10,
    )
    assert ((data.train.labels[:] == data.ignore_index).sum((1, 2)) == 36).all()
    assert len(files.loaded(ignore="none").classes) == 4
    assert files.loaded(ignore=[255, "#800000"]).classes == ("0", "#008000")


def written(files, masks, suffix=".png", **options):
    for n, mask in enumerate(masks):
        save(files.root / f"images/{n}.png", photo(str(n), np.shape(mask)[0]))
        save(files.root / f"masks/{n}{suffix}", mask, **options)
    return files


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ((0, 1, 255), "0 1"),
        ((0, 7, 26, 255), "0 7 26"),
        ((0, 255), "0 255"),
        ((1, 255), "1 255"),
        ((0, 29, 255), "0 29 255"),
        ((0, 128, 255), "0 128 255"),
        ((0, 64, 128, 192, 255), "0 64 128 192 255"),
    ],
)
def test_255_is_ignored_only_among_small_numbers(files, values, classes):
    data = written(files, [blob(str(n), values) for n in range(6)]).loaded()
    assert data.classes == tuple(classes.split())
    assert data.ignore_index == (None if "255" in classes else 255)


def test_255_that_is_never_beside_another_class_is_unclear(files):
    written(files, [blob(str(n), (0, (1, 255)[n % 2])) for n in range(6)])
    *_, merged = files.refused("none has both")
    assert files.loaded(**merged).train.labels[:].sum() == 6 * 25


def test_a_dummy_palette_and_palettes_in_any_order(files):
    ids = [blob(str(n), (0, 1, 2)[: 2 + n % 2]) for n in range(6)]
    data = written(files, [with_palette(x, {1: (9, 9, 9), 2: (9, 9, 9)}) for x in ids]).loaded()
    np.testing.assert_array_equal(data.train.labels[:], ids)
    ids = [blob(str(n), (0, 1)) for n in range(6)]
    masks = [with_palette(x ^ n % 2, {1 - n % 2: (255, 0, 0)}) for n, x in enumerate(ids)]
    np.testing.assert_array_equal(written(files, masks).loaded().train.labels[:], ids)


def discs(side, values=(255,)):
    y, x = np.mgrid[:side, :side] / side
    return [
        (((y - 0.4 - n / 40) ** 2 + (x - 0.5) ** 2 < 0.08) * values[n % len(values)]).astype("u1")
        for n in range(8)
    ]


@pytest.mark.parametrize("side", [16, 96])
@pytest.mark.parametrize(
    ("how", "suffix", "options"),
    [
        (Image.Resampling.BILINEAR, ".png", {}),
        (Image.Resampling.BOX, ".png", {}),
        (Image.Resampling.LANCZOS, ".gif", {}),
        (Image.Resampling.NEAREST, ".jpg", {}),
        (Image.Resampling.BICUBIC, ".jpg", {"quality": 50}),
        (Image.Resampling.NEAREST, ".webp", {}),
        ("blur", ".png", {}),
        ("red", ".jpg", {}),
    ],
)
def test_soft_edges_and_noise_leave_two_classes(files, side, how, suffix, options):
    masks = list(map(Image.fromarray, discs(side)))
    if how == "blur":
        masks = [mask.filter(ImageFilter.GaussianBlur(side / 32)) for mask in masks]
    elif how == "red":
        masks = [Image.merge("RGB", [mask, *[Image.new("L", mask.size)] * 2]) for mask in masks]
    else:
        masks = [Image.fromarray(x).resize((side, side), how) for x in discs(2 * side)]
    data = written(
        files, [*masks, Image.new(masks[0].mode, (side, side))], suffix, **options
    ).loaded()
    assert (len(data.classes), data.ignore_index) == (2, None)
    assert how == "red" or data.classes == ("0", "255")
    assert np.mean(data.train.labels[:8] == np.array(discs(side)) // 255) > 0.95


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_several_blurred_classes_need_their_values(files, suffix):
    masks = [
        Image.fromarray(x).resize((64, 64), Image.Resampling.BILINEAR)
        for x in discs(128, (120, 255))
    ]
    snapping, *_ = written(files, masks, suffix).refused("JPEG changes|smooth resizing")
    assert snapping == {"mask_values": [0, 120, 255]}
    labels, wanted = files.loaded(**snapping).train.labels[:], np.array(discs(64, (1, 2)))
    assert np.mean(labels == wanted) > 0.94
    assert np.mean((labels != wanted) & (labels != 255)) < 0.01


def test_soft_masks_in_other_colours_and_beside_masks_of_0_and_1(files):
    soft = [
        np.asarray(Image.fromarray(x).resize((48, 48), Image.Resampling.BILINEAR))
        for x in discs(96)
    ]
    for masks in (
        [np.dstack([x * 0 + 255, ~x, ~x]) for x in soft],
        [(x * (38 / 255)).round().astype("u1") for x in soft],
        [x.astype("u2") * 257 for x in soft],
        [*soft[:4], *discs(48, (1,))[4:]],
    ):
        data = written(files, masks).loaded()
        assert len(data.classes) == 2
        assert np.mean(data.train.labels[:] == np.array(discs(48, (1,)))) > 0.98


def test_numbers_of_classes_in_a_jpeg_are_refused(files):
    written(files, discs(32, (1, 2)), ".jpg")
    with pytest.raises(plait.DataError, match="JPEG changes"):
        files.loaded()


def test_many_thin_classes_stay_classes(files):
    masks = np.zeros((6, 32, 32), np.uint8)
    masks[:, 3:28:5] = np.arange(50, 251, 50)[:, None]
    assert len(written(files, masks).loaded().classes) == 6
    masks[:, 20:, 20:] = 255
    assert len(written(files, masks).loaded().classes) == 7
    masks = np.random.default_rng(0).integers(0, 150, (6, 32, 32), np.uint8)
    masks[:, 0] = 255
    assert len(written(files, masks).loaded().classes) == 150


def test_masks_in_arrays_follow_the_same_rules(tmp_path):
    masks = np.array([blob(str(n), (0, 1, 2, 3)) for n in range(6)], np.int8)
    masks[masks == 3] = -1
    np.savez(tmp_path / "s.npz", images=[photo(str(n)) for n in range(6)], masks=masks)
    data = plait.data.load(tmp_path, hold_out=0)
    assert data.classes == ("0", "1", "2")
    np.testing.assert_array_equal(data.train.labels[:], masks.astype(np.uint8))
