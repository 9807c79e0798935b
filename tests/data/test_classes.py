"""Sets for classification, as public ones unpack."""

import json

import pytest

import plait
from tests.data.public import Files

PETS = "cat", "dog", "fox"
SPLITS = {"train": "train", "val": "validation", "test": "test"}


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def each(count=12):
    return [(n, PETS[n % 3]) for n in range(count)]


@pytest.mark.parametrize(
    "pattern",
    [
        "{pet}/{k}.png",
        "a/b/c/d/e/f/tif/{pet}/{pet}_{n}.png",
        "images/{pet}/image_{k:04}.png",
        "{pet}/images/{n}.png",
        "{pet}/20{n:02}/{n}.png",
        "part{half}/{pet}/{n}.png",
        "images_{half}/images/{pet}/{n}.png",
        "train/{pet}.{n}.png",
        "{pet}{n}.png",
        "images/{n:03}_{pet}.png",
        "img_{pet} ({n}).png",
        "batch_{half}/{pet}_{n}.png",
    ],
)
def test_classes_in_folders_and_names(files, pattern):
    for n, pet in each():
        files.image(pattern.format(pet=pet, n=n, k=n // 3, half=n // 6), pet)
    files.text("README.txt", "Bitte nicht löschen", encoding="cp1252")
    files.text("classes.txt", *(f"{n} {pet}" for n, pet in enumerate(PETS)))
    files.check()


@pytest.mark.parametrize(
    "pattern",
    [
        "seg_{split}/seg_{split}/{pet}/{n}.png",
        "test_project/{split}/{pet}/{n}.png",
        "{split}set/{pet}/{n}.png",
        "images/{split}2017/{pet}/{n}.png",
        "Final_{split}/Images/{pet}/{n}.png",
        "{split}/{pet}/images/{n}.png",
        "{pet}/{split}/{n}.png",
        "{split}/{pet}_{n}.png",
        "{split}_{pet}/{n}.png",
        "{split}/{pet}_{split}/{n}.png",
        "a. {split} set/{pet}/{n}.png",
    ],
)
def test_splits_in_folders(files, pattern):
    for name, split in SPLITS.items():
        for n, pet in each(6):
            files.image(pattern.format(split=name, pet=pet, n=n), pet, split)
    files.image("seg_pred/seg_pred/1.png")
    assert "seg_pred/seg_pred/1.png" in str(files.check())


@pytest.mark.parametrize(
    "line", ["{pet}/{n}", "images/{pet}/{n}.png", "{n}.png", "/me/{pet}/{n}.png {k}"]
)
def test_split_lists(files, line):
    for first, (name, split) in enumerate(SPLITS.items()):
        own = [(100 + 10 * first + n, pet) for n, pet in each(6)]
        for n, pet in own:
            files.image(f"food/images/{pet}/{n}.png", pet, split)
        rows = [line.format(pet=pet, n=n, k=PETS.index(pet)) for n, pet in own]
        files.text(f"food/meta/{name}.txt", *rows)
    files.text("food/meta/labels.txt", *PETS)
    files.check()


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("phase", ["train", "val", "holdout"]),
        ("partition", ["0", "1", "2"]),
        ("is_valid", ["False", "True"]),
        ("is_training_image", ["1", None, "0"]),
    ],
)
def test_splits_in_a_column(files, title, cells):
    rows = [
        (n, pet, k)
        for n, pet in each(18)
        for k in [max(n // 3 - 3, 0)]
        if cells[k : k + 1] not in ([], [None])
    ]
    for n, pet, k in rows:
        files.image(f"{n:04}.png", pet, list(SPLITS.values())[k])
    # A spreadsheet has dropped the zeros, and the files were converted since.
    files.text("x.csv", f"file,label,{title}", *(f"{n}.jpg,{pet},{cells[k]}" for n, pet, k in rows))
    files.check()


def test_each_class_may_have_its_own_lists(files):
    for n, pet in each():
        files.image(f"{pet}/p{n}.png", pet, "train" if n < 9 else "test")
    for pet in PETS:
        own = [f"p{n}.png" for n, x in each() if x == pet]
        files.text(f"lists/{pet}_train.txt", *own[:3])
        files.text(f"lists/{pet}_test.txt", *own[3:])
    files.check()


@pytest.mark.parametrize(
    ("pattern", "copy"), [("{}/{}/{}.png", "sample/"), ("set/{1}/{0}{2}.png", "set/")]
)
def test_a_copy_of_the_set_inside_it_is_no_class(files, pattern, copy):
    for split, (n, pet) in ((split, own) for split in ("train", "test") for own in each(6)):
        name = pattern.format(split, pet, f"_{n}")
        files.image(name, pet, split)
        files.image(copy + name)
    files.check()


@pytest.mark.parametrize("classes", [("valid", "invalid"), ("ALL", "AML"), ("control", "test")])
def test_classes_named_like_splits_or_wrappers_with_folders_in_them(files, classes):
    for n in range(12):
        files.image(f"{classes[n % 2]}/camera{n // 4}/{n}.png", classes[n % 2])
    files.check()


def test_a_table_with_a_row_for_each_folder(files):
    for n in range(18):
        files.image(f"patient{n // 3}/{n % 3}.png", PETS[n // 3 % 3])
    files.text("labels.csv", "patient,label", *(f"patient{n},{pet}" for n, pet in each(6)))
    files.check()


@pytest.mark.parametrize("header", ["y,source", "size,camera", "species,label_source"])
def test_no_column_is_passed_over_for_its_title(files, header):
    for n, pet in each():
        files.image(f"p{n}.png", pet)
    files.text("labels.csv", f"file,{header}", *(f"p{n},{pet},{'ab'[n % 2]}" for n, pet in each()))
    files.check(**files.refused("could be in any of")[0])


def test_other_columns_of_a_test_table_are_not_its_labels(files):
    for n in range(12):
        files.image(f"train/a{n}.png", str(n % 2))
        files.image(f"test/b{n}.png")
    files.text("train.csv", "image,site,target", *(f"a{n},{n // 6},{n % 2}" for n in range(12)))
    files.text("test.csv", "image,site", *(f"b{n},{n // 6}" for n in range(12)))
    files.text("my_predictions.csv", "image,target", *(f"b{n},{n % 2}" for n in range(12)))
    files.check()


@pytest.mark.parametrize(
    "line", ['{"file_name": null}', "{}", '{"0.png": null}', pytest.param("[" * 10**5, id="deep")]
)
def test_json_without_labels_is_refused(files, line):
    files.image("0.png")
    files.text("metadata.jsonl", line)
    with pytest.raises(plait.DataError):
        files.loaded()


def test_folds_are_no_labels(files):
    for n in range(12):
        files.image(f"p{n}.png")
    files.text("folds.csv", "file,fold", *(f"p{n}.png,{n % 3}" for n in range(12)))
    assert files.refused("have no labels") == [{"label_column": "fold"}]


def test_two_columns_that_could_name_the_files(files):
    for n, pet in each():
        files.image(f"{11 - n}.png", pet)
    files.text("labels.csv", "id,shot,label", *(f"{n},{11 - n},{pet}" for n, pet in each()))
    files.check(**files.refused("could be in column 1 or 2")[1])


def test_attributes_divided_by_spaces_below_a_count(files):
    for n in range(12):
        files.image(f"faces/{n}.png", str(n % 2 * 2 - 1))
    rows = [f"{n}.png {n % 2 * 2 - 1:2} {n // 6 * 2 - 1:2}  1" for n in range(12)]
    files.text("list_attr.txt", 12, "Smiling Male Young", *rows)
    assert files.loaded().classes == ("Male", "Smiling", "Young")
    files.check(label_column="Smiling")


def test_a_list_for_validation_alone_and_an_image_in_two_lists(files):
    for n, pet in each():
        files.image(f"train/{pet}/p{n}.png", pet, "validation" if n < 3 else "train")
    files.text("valid.txt", "p0.png", "p1.png", "p2.png")
    files.check()
    files.text("trainval.txt", *(f"p{n}.png" for n in range(12)))
    files.text("trainval_old.txt")
    files.check()
    files.text("train.txt", *(f"p{n}.png" for n in range(2, 12)))
    data = files.loaded()
    assert (len(data.train), len(data.validation)) == (10, 2)
    assert "the train split lists it too" in data.skipped[0]


def test_of_several_folds_none_is_taken_until_one_is_named(files, caplog):
    for n, pet in each():
        files.image(f"images/{pet}/p{n}.png", pet, "train" if n < 9 else "test")
    for fold, order in ("1", range(12)), ("2", range(11, -1, -1)):
        files.text(f"labels/train{fold}.txt", *(f"{PETS[n % 3]}/p{n}.png" for n in order[:9]))
        files.text(f"labels/test{fold}.txt", *(f"{PETS[n % 3]}/p{n}.png" for n in order[9:]))
    assert files.loaded().test is None
    assert "several splits are listed" in caplog.text
    files.check(splits="train1.txt")


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file_name,label", "{n}.png,{pet}"),
        ("metadata.jsonl", None, '{{"file_name": "{n}.png", "label": "{pet}", "seen": [1, 2]}}'),
        ("_classes.csv", "filename, cat, dog, fox", "{n}.png, {0}, {1}, {2}"),
        ("truth.csv", "image,cat,dog,fox,UNK", "{n},{0}.0,{1}.0,{2}.0,0.0"),
        ("list.txt", None, "{n}.png {pet}"),
        ("info.tsv", "photo\twidth\theight\tbreed", "{n}.png\t16\t1{n}\t{pet}"),
    ],
)
def test_a_table_in_each_split(files, name, header, row):
    for folder, split in SPLITS.items():
        for n, pet in each(9):
            files.image(f"{folder}/{n}.png", pet, split)
        rows = [row.format(*(int(pet == x) for x in PETS), n=n, pet=pet) for n, pet in each(9)]
        files.text(f"{folder}/{name}", *filter(None, [header]), *rows)
    files.check()


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: [{"image": file, "class": pet} for file, pet in rows],
        dict,
        lambda rows: {pet: [file for file, own in rows if own == pet] for pet in PETS},
    ],
)
def test_labels_in_json(files, form):
    for n, pet in each():
        files.image(f"images/{n}.png", pet)
    files.text("labels.json", json.dumps(form([(f"{n}.png", pet) for n, pet in each()]), indent=1))
    files.check()


@pytest.mark.parametrize("name", ["trainLabels.csv", "labels.csv", "train.csv"])
@pytest.mark.parametrize("blank", ["id", "id,label"])
def test_a_competition_whose_test_images_have_the_same_names(files, name, blank):
    for n, pet in each():
        files.image(f"train/{n + 1}.png", pet)
        files.image(f"test/{n + 1}.png")
    files.text(name, "id,label", *(f"{n + 1},{pet}" for n, pet in each()))
    files.text("test.csv", blank, *(f"{n + 1}" + ",cat" * ("," in blank) for n in range(12)))
    files.text("sampleSubmission.csv", "id,label", *(f"{n + 1},0" for n in range(12)))
    assert all(x in str(files.check()) for x in ("test/1.png", "sampleSubmission.csv", "test.csv"))


def test_names_are_labels_and_a_sample_submission_is_not(files):
    for n, pet in each():
        files.image(f"train/{pet}.{n}.png", pet)
        files.image(f"test1/{n}.png")
    files.text("sampleSubmission.csv", "id,label", *(f"{n},0" for n in range(12)))
    files.check()
    files.text("labels.xlsx", "PK")
    assert files.refused("labels could be in labels.xlsx") == [{"labels": "names"}]


def test_a_piece_of_the_names_is_a_class_only_when_asked(files):
    for n in range(12):
        files.image(f"faces/{20 + n}_{n % 2}_2017{n}.png", str(n % 2))
    files.check(labels="names", label_column=2)


@pytest.mark.parametrize(("above", "inner"), [("", "images"), ("", "bilder"), ("cat", "x")])
def test_validation_labels_in_a_text_file_beside_class_folders(files, caplog, above, inner):
    files.root /= above
    for n, pet in each(18):
        files.image(f"train/{pet}/{inner}/{pet}_{n}.png", pet)
    for pet in PETS:
        rows = (f"{pet}_{n}.png\t{n % 2}\t0\t9\t9" for n, own in each(18) if own == pet)
        files.text(f"train/{pet}/{pet}_boxes.txt", *rows)
    for n, pet in each(6):
        files.image(f"val/{inner}/val_{n}.png", pet, "validation")
        files.image(f"test/images/test_{n}.png")
    files.text("val/val_annotations.txt", *(f"val_{n}.png\t{x}\t0\t0\t9\t9" for n, x in each(6)))
    files.text("words.txt", *(f"{pet}\ta {pet}, or the like" for pet in PETS))
    files.root = files.root.parent if above else files.root
    files.check()
    assert "test/images/test_0.png" in caplog.text


def test_tables_that_number_the_folders_classes(files):
    for n in range(12):
        files.image(f"Train/{n % 3:05}/{n}.png", f"{n % 3:05}")
        files.image(f"Test/{n}.png", f"{n % 3:05}", "test")
    for k in range(3):
        files.image(f"Meta/{k}.png")
    header = "Width,Height,Roi.X1,Roi.Y1,ClassId,Path"
    files.text(
        "Train.csv", header, *(f"16,16,1,{n},{n % 3},Train/{n % 3:05}/{n}.png" for n in range(12))
    )
    files.text("Test.csv", header, *(f"16,16,1,{n},{n % 3},Test/{n}.png" for n in range(12)))
    files.text("Meta.csv", "Path,ClassId,ShapeId", *(f"Meta/{k}.png,{k},1" for k in range(3)))
    files.check()


def test_tables_that_agree_with_the_folders_or_only_describe_the_files(files):
    for n, pet in each():
        files.image(f"images/{pet}/p{n}.png", pet)
    rows = [f"images/{pet}/p{n}.png,{pet},{PETS[n // 4]}" for n, pet in each()]
    files.text("noisy.csv", "path,noisy_labels_0,noisy_labels_5", *rows)
    files.text("images.txt", *(f"{n + 1} {pet}/p{n}.png" for n, pet in each()))
    files.text(
        "sizes.csv", "file,width,license", *(f"p{n}.png,{n % 2},cc{n % 2}" for n in range(12))
    )
    assert all(name in str(files.check()) for name in ("noisy.csv", "images.txt", "sizes.csv"))


def test_a_table_whose_files_share_names_across_its_classes(files):
    for n, pet in each():
        files.image(f"{pet}/{n // 3}.png", pet)
    files.text("labels.csv", "file,label", *(f"{n // 3}.png,{pet}" for n, pet in each()))
    files.check()
    files.check(labels="labels.csv")


def test_parts_with_a_table_of_several_columns(files):
    for n in range(30):
        files.image(f"images_part_{1 + n // 15}/IMG_{n:04}.png", PETS[n // 2 % 3])
    rows = [f"L{n // 2},IMG_{n:04},{PETS[n // 2 % 3]},{'fm'[n % 2]}" for n in range(30)]
    files.text("metadata.csv", "lesion,image_id,dx,sex", *rows)
    for task in None, "classification":
        named = files.refused("metadata.csv: the labels could be in any of dx, sex", task=task)
        assert named == [{"label_column": "dx"}, {"label_column": "sex"}]
    assert "grouped by column lesion" in str(files.check(label_column="DX"))
    with pytest.raises(plait.DataError, match=r"matches no column .* lesion, image_id, dx, sex"):
        files.loaded(label_column="age")
    (files.root / "metadata.csv").unlink()
    files.refused("named like parts of a set")


@pytest.mark.parametrize("columns", ["label", "diagnosis", "diagnosis,scanner"])
@pytest.mark.parametrize("folder", ["site{}", "{}"])
def test_folders_and_a_table_that_disagree(files, columns, folder):
    for n, pet in each():
        files.image(f"{folder.format(n // 6 if 'site' in folder else 'ab'[n // 6])}/p{n}.png", pet)
    rows = [f"p{n}.png,{pet}" + f",s{n % 2}" * ("," in columns) for n, pet in each()]
    files.text("metadata.csv", f"file,{columns}", *rows)
    folders, table, *_ = files.refused("could be the folders .*, or be in metadata.csv")
    files.check(**table)
    assert (
        len(files.loaded(**folders).classes)
        == len(files.loaded(task="classification").classes)
        == 2
    )


def test_several_tables_of_labels(files):
    for name, split in SPLITS.items():
        for n, pet in each(6):
            files.image(f"images/{name}{n}.png", f"{pet} mark II", split)
        files.text(f"images_variant_{name}.txt", *(f"{name}{n} {x} mark II" for n, x in each(6)))
        files.text(
            f"images_maker_{name}.txt", *(f"{name}{n} maker {'AB'[n % 2]}" for n in range(6))
        )
    named = files.refused("the labels could be in images_.*, images_")
    assert {"labels": "images variant"} in named
    files.check(labels="images variant")


@pytest.mark.parametrize("outer", [("art", "photo"), ("10253", "10254"), None])
def test_classes_at_either_of_two_levels(files, outer):
    for n, pet in each():
        files.image(f"{outer[n // 6] if outer else pet[0]}/{pet}/{n}.png", pet)
    assert files.refused("or the folders in those") == [{"class_level": 1}, {"class_level": 2}]
    files.check(class_level=2)


def test_a_folder_of_unlabelled_images_among_the_classes(files):
    for n, pet in each():
        files.image(f"{pet}/{n}.png", pet)
    files.image("test/1.png")
    files.check(**files.refused("test may be a class")[1])


def test_two_folders_for_one_split(files):
    for folder in "train", "test", "test_noisy":
        for n, pet in each(6):
            files.image(f"{folder}/{pet}/{n}.png", None if "_" in folder else pet, folder)
    files.check(**files.refused("two could be the same split")[-1])


def test_one_class_and_a_class_for_each_image_are_signs(files):
    for n in range(12):
        files.image(f"all/faces/{n}.png")
    files.refused("only the class 'faces'")
    rows = [json.dumps({"file_name": f"{n}.png", "text": f"face {chr(97 + n)}"}) for n in range(12)]
    files.text("all/faces/metadata.jsonl", *rows)
    files.refused("12 images would have 12 classes")


@pytest.mark.parametrize(
    ("header", "cells", "kind"),
    [
        (
            "labels",
            ["spot", "mould", "wilt", "spot mould", "mould spot", "spot wilt"],
            "multi-label",
        ),
        ("Finding Labels", ["No Finding", "Mass", "Mass|Edema", "Edema|Nodule"], "multi-label"),
        ("tags", ["a b", "a c", "a b c", "b c d", "d", "a b c d"], "multi-label"),
        ("tags", ["haze primary", "clear primary water", "cloudy"], "multi-label"),
        ("kind", ["cat;dog", "cat;fox", "dog;fox"], "multi-label"),
        ("kind", ["猫", "狗", "猫、狗"], "multi-label"),
        ("kind", ["spot", "wilt", "spot & wilt"], "multi-label"),
        ("kind", ["spot mould", "spot wilt", "mould wilt"], "multi-label"),
        ("kind", ["1 2", "2 4 5", "3"], "multi-label"),
        ("weight", [f"{n}.5 kg" for n in range(8)], "regression"),
        ("hat,smile", ["1,-1", "1,1", "-1,-1"], "multi-label"),
        ("target", ["0.5", "1.25", "3", "2,75".join('""')], "regression"),
        ("age", [str(20 + 2 * n) for n in range(12)], "regression"),
        ("label", [str(100 + 37 * n) for n in range(24)], "regression"),
    ],
)
def test_tags_and_measurements_are_never_classes(files, header, cells, kind):
    for n in range(24):
        files.image(f"train_images/p{n}.png")
    files.text(
        "train.csv", f"image,{header}", *(f"p{n},{cells[n % len(cells)]}" for n in range(24))
    )
    options = files.refused("seems to be a regression set")[0] if header == "label" else {}
    assert files.loaded(**options).task == kind.replace("-", "")


@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["hot dog", "not hot dog"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["10", "40", "2705"],
        ["T-shirt/top", "R&D", "1/2"],
        ["apple scab", "apple rust", "corn scab", "corn rust"],
    ],
)
def test_classes_that_only_look_like_tags_or_measurements(files, names):
    for n in range(12):
        files.image(f"p{n}.png", names[n % len(names)])
    files.text("x.csv", "image;kind", *(f"p{n}.png;{names[n % len(names)]}" for n in range(12)))
    files.check()


def test_a_row_for_each_tag_or_box(files):
    for n, pet in each():
        files.image(f"p{n}.png", pet)
    rows = [f"p{n}.png,{x}" for n, pet in each() for x in (pet, "collar")]
    files.text("labels.csv", "image,label", *rows)
    assert files.loaded().train.labels.sum(1).tolist() == [2] * 12
    rows = [f"p{n}.png,{pet},{x},9" for n, pet in each() for x in (1, 5)]
    files.text("labels.csv", "image,class,xmin,xmax", *rows)
    files.check(**files.refused("a row for each box")[0])


def test_sets_for_detection_are_not_read_as_classes(files):
    for split in "train", "valid":
        for n in range(6):
            files.image(f"{split}/images/{n}.png")
            files.text(f"{split}/labels/{n}.txt", "0 0.5 0.5 0.2 0.2")
    with pytest.raises(plait.DataError, match=r"no labels.*cannot read labels from train/labels/0"):
        files.loaded()
    files.text("train/_annotations.coco.json", '{"images": [], "annotations": []}')
    with pytest.raises(plait.DataError, match="cannot read labels from train/_annotations"):
        files.loaded()


@pytest.mark.parametrize(("encoding", "names"), [("gbk", "狗猫"), ("cp1252", ["café", "thé"])])
def test_other_encodings_are_shown_and_never_guessed(files, encoding, names):
    for n in range(12):
        files.image(f"images/{n}.png", names[n % 2])
    files.text(
        "labels.csv",
        "file,label",
        *(f"{n}.png,{names[n % 2]}" for n in range(12)),
        encoding=encoding,
    )
    with pytest.raises(
        plait.DataError, match=f"line 2 is.*'0.png,{names[0]}'.*--encoding {encoding}"
    ):
        files.loaded()
    files.check(encoding=encoding)


def test_odd_rows_among_one_hot_columns(files):
    for n, pet in each():
        files.image(f"p{n}.png", pet if n else None)
    rows = [f"p{n}," + ",".join(str(int(pet == x)) for x in PETS) for n, pet in each()]
    files.text("x.csv", "photo no.,cat,dog,fox", "gone,1,0,0", *rows[1:], "total,4,4,4")
    assert len(files.check().skipped) == 2
    files.text("x.csv", "image,cat,dog,fox", "p0,0,0,0", *rows[1:])
    files.check(**files.refused("line 2 has no label")[0])
    files.text("x.csv", "image,cat,dog,fox", "p0,n/a,0,1", *rows[1:])
    with pytest.raises(plait.DataError, match="line 2 has 'n/a' in column cat"):
        files.loaded()


def test_a_class_can_be_ignored_and_a_row_without_a_label_left_out(files):
    for n, pet in each():
        files.image(f"p{n}.png", pet if n and pet != "fox" else None)
    files.text("labels.csv", "file,label", *(f"p{n}.png,{pet * bool(n)}" for n, pet in each()))
    assert files.refused("line 2 has no label") == [{"ignore": ""}]
    files.check(ignore=["", "fox"])


def test_a_run_inside_the_data_is_no_class_and_names_stay_text(files):
    for n in range(4):
        files.image(f"{'ab'[n % 2]}\x1b[2J/{n}.png", f"{'ab'[n % 2]}\x1b[2J")
    files.image("runs/a/predictions.png")
    for name in "log.jsonl", "last.safetensors":
        files.text(f"runs/a/{name}")
    assert "a\\x1b[2J" in (shown := str(files.check()))
    assert "\x1b" not in shown


def test_folders_past_the_limit_of_depth_are_refused(files):
    files.image("/".join("d" * 33) + "/1.png")
    with pytest.raises(plait.DataError, match="over 32 folders deep"):
        files.loaded()


@pytest.mark.parametrize(
    "options",
    [{"task": "boxes"}, {"encoding": "klingon"}, {"encoding": "zlib"}, {"alpha": True}, {"crop": 2},
     {"masks": 1.5}, {"ignore": [None]}, {"class_level": 0},
     {"task": "classification", "masks": "m"}],
)  # fmt: skip
def test_bad_options_are_refused(files, options):
    with pytest.raises(plait.InvalidArgument, match=next(iter(options))):
        files.loaded(**options)
