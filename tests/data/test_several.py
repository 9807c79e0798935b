"""Sets whose images have tags or measurements."""

import numpy as np
import pytest

import plait
from tests.data.public import Files

TAGS = [["rust"], ["leaf spot", "rust"], [], ["wilt", "leaf spot"], ["wilt"], ["rust", "wilt"]]


@pytest.fixture
def files(tmp_path):
    made = Files(tmp_path)
    for n in range(12):
        made.image(f"images/p{n}.png")
    return made


def table(files, header, cells, name="labels.csv", mark=","):
    rows = (f"p{n}.png{mark}{cells[n % len(cells)]}" for n in range(12))
    files.text(name, *[f"file{mark}{header}"] * bool(header), *rows)


def labels_of(data, name="train"):
    split = getattr(data, name)
    return split.labels[
        np.argsort([int(file.rpartition("p")[0].rpartition("/p")[2][:-1]) for file in split.files])
    ]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("tags", ["|".join(own) for own in TAGS]),
        ("Labels", [f'"{", ".join(own)}"' for own in TAGS]),
        ("tags", [f'"{own}"' for own in TAGS]),
        (
            "leaf spot,rust,wilt",
            [",".join(str(int(x in own)) for x in ("leaf spot", "rust", "wilt")) for own in TAGS],
        ),
        (
            "wilt,rust,leaf spot",
            [",".join("TRUE" * (x in own) for x in ("wilt", "rust", "leaf spot")) for own in TAGS],
        ),
    ],
)
@pytest.mark.parametrize("task", [None, "multilabel"])
def test_tags_in_any_form(files, header, cells, task):
    table(files, header, cells)
    data = files.loaded(task=task)
    assert (data.task, data.classes) == ("multilabel", ("leaf spot", "rust", "wilt"))
    assert labels_of(data).tolist() == [[tag in own for tag in data.classes] for own in TAGS * 2]
    assert files.loaded(ignore="rust", task=task).classes == ("leaf spot", "wilt")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.5", "-2", "3e2", ".25"], [1.5, -2, 300, 0.25]),
        (["1,5", "1.200,25", "\u22123", "4"], [1.5, 1200.25, -3, 4]),
        (["1,200.5", "12,000", "7"], [1200.5, 12000, 7]),
        (["1 200,5", "1'300", "0,125"], [1200.5, 1300, 0.125]),
        (["1.5 kg", "2kg", "3", "4 KG"], [1.5, 2, 3, 4]),
        (["$1.50", "-$2", "$3.25"], [1.5, -2, 3.25]),
        (["12%", "7.5%", "0%"], [12, 7.5, 0]),
    ],
)
def test_numbers_as_people_write_them(files, cells, values):
    table(files, "weight", cells, mark=";")
    data = files.loaded(task="regression")
    assert data.classes == ("weight",)
    assert labels_of(data)[: len(values), 0].tolist() == values


@pytest.mark.parametrize(
    ("task", "header", "cells", "cause"),
    [
        ("regression", "weight", ["1,200", "3,450"], "line 2 has '1,200', whose mark could be"),
        ("regression", "weight", ["1.5 kg", "700 g"], "line 3 has '700 g', and others are in kg"),
        (
            "regression",
            "weight",
            ["1.5", "2,5", "2.500"],
            "line 4 has '2.500', whose mark",
        ),
        ("regression", "weight", ["1.5", "2.5", "heavy"], "line 4 has 'heavy'; expected a number"),
        ("regression", "weight", ["1.5", "2.5", "1e99"], "over 1e\\+30, the limit"),
        ("regression", "weight", ["1.5", "2.5", "NaN"], "line 4 has no value, only 'NaN'"),
        ("multilabel", "tags", ["rust|wilt", "Rust"], "spell each tag one way"),
        ("multilabel", "tags", ["rust|wilt", "rust."], "spell each tag one way"),
        ("multilabel", "tags", ["rust|wilt", "rust, mold"], "use one mark between tags"),
        (
            "regression",
            "weight",
            ["98", "1O5", "103"],
            "line 3 has '1O5', and most others are bare",
        ),
        ("regression", "weight", ["0.1", "0.2", "45%"], "line 4 has '45%', and most others"),
        ("multilabel", "rust;wilt", ["1;0", "0;1", "-1;1"], "line 4 has '-1' in column rust"),
    ],
)
def test_what_is_unclear_is_refused(files, task, header, cells, cause):
    table(files, header, cells, mark=";")
    with pytest.raises(plait.DataError, match=cause):
        files.loaded(task=task)


@pytest.mark.parametrize(
    ("title", "form"),
    [
        ("y", "{},{:03}.00"),
        ("y", "{}.{:03},00"),
        ("y", "{} {:03},0"),
        ("y", "${},{:03}.0"),
        ("price", "{} {:03}"),
        ("y", "{}'{:03} €"),
        ("y", "{},{:03}.00 kg"),
    ],
)
def test_amounts_with_marks_between_thousands_are_not_taken_for_tags(files, title, form):
    amounts = [1033 + 211 * n for n in range(12)]
    table(files, title, [form.format(*divmod(x, 1000)) for x in amounts], mark=";")
    data = files.loaded()
    assert (data.task, labels_of(data)[:, 0].tolist()) == ("regression", amounts)


@pytest.mark.parametrize(
    ("header", "cells", "tags"),
    [
        ("tags", ["rust (leaf)|wilt", "wilt|rust (leaf)", "wilt"], ["rust (leaf)", "wilt"]),
        ("tags", ["C|C++", "HER2+|C"], ["C", "C++", "HER2+"]),
        ("tags", ["a+b", "b + C++", "a"], ["a", "b", "C++"]),
        ("tags", ["red car", "blue sky"], ["blue sky", "red car"]),
        ("tags", ["haze water", "haze", "road water"], ["haze", "road", "water"]),
        (
            "tags",
            ["['sea lion']", "['red, dark', 'blue']", "[]"],
            ["blue", "red, dark", "sea lion"],
        ),
        ("rust;wilt", ["Y;N", "N;Y", "Y;Y"], ["rust", "wilt"]),
        ("rust;wilt", ["x;", ";X", "x;x"], ["rust", "wilt"]),
    ],
)
def test_the_names_of_tags_stay_whole(files, header, cells, tags):
    table(files, header, cells, mark=";")
    assert set(files.loaded(task="multilabel").classes) == set(tags)


def test_a_measured_width_is_a_value_and_two_tables_need_one_unit(files):
    table(files, "width,height,mass", ["1.5,2.5,3.5", "2.5,1.5,4.5"])
    assert files.loaded(task="regression").classes == ("width", "height", "mass")
    table(files, "width,height,mass", ["8,8,3.5 kg", "8,8,4.5 kg"])
    assert files.loaded(task="regression").classes == ("mass",)
    files.text("test.csv", "file,mass", "p0.png,3500 g", "p1.png,4500 g")
    with pytest.raises(plait.DataError, match="use one unit"):
        files.loaded(task="regression")


def test_rows_without_a_value_can_be_left_out(files):
    table(files, "weight,note", ["1.5,a", "2.5,a", ",b"])
    assert len(files.loaded(**files.refused("has no").pop()).train) == 8


def test_several_columns_of_values_are_picked_by_name(files):
    table(files, "length,mass,patient", [f"{n}.5,{n * n}.25,P{n // 2}" for n in range(12)])
    assert files.refused("regression set")[0] == {"task": "regression"}
    data = files.loaded(task="regression", hold_out=0.3)
    assert data.classes == ("length", "mass")
    assert not set(data.train.groups) & set(data.validation.groups)
    turned = files.loaded(label_column=["mass", "length"])
    assert (turned.classes, labels_of(turned)[3].tolist()) == (("mass", "length"), [9.25, 3.5])
    assert files.loaded(label_column="mass").classes == ("mass",)


def test_splits_are_matched_by_name_and_a_blank_test_table_is_no_split(files):
    table(files, "a,b", ["1,0", "1,1", "0,1"], "train.csv")
    for n in range(12, 16):
        files.image(f"images/p{n}.png")
    files.text("val.csv", "b,file,a", "1,p12.png,0", "1,p13.png,1")
    files.text("test.csv", "file,a,b", "p14.png,,", "p15.png,,")
    data = files.loaded()
    assert (labels_of(data, "validation").tolist(), data.test) == ([[0, 1], [1, 1]], None)


def test_folders_and_names_may_be_values_or_tags(tmp_path):
    made = Files(tmp_path)
    for n, name in enumerate(["10", "25", "31"] * 2):
        made.image(f"{name}/p{n}.png")
    assert sorted(made.loaded(task="regression").train.labels[:, 0]) == [10, 10, 25, 25, 31, 31]
    for name, new in {"10": "cat", "25": "cat+dog", "31": "dog"}.items():
        (tmp_path / name).rename(tmp_path / new)
    assert made.loaded(task="multilabel").train.labels.sum(0).tolist() == [4, 4]


def test_a_rare_tag_gets_an_image_to_validate_on(files):
    table(files, "tags", ["a|rare", "a", "a|b", "b"])
    data = files.loaded(hold_out=0.01)
    assert data.validation.labels.any(0).all()
    assert data.train.labels.any(0).all()
