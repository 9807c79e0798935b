import numpy as np
import pytest

import plait
from tests.data.files import CLASSES, contents, expected, pictures, save

IMAGES, LABELS = pictures(12, 4)
GREY = IMAGES[..., :1].copy()
GREY[:, 0, 0] = 0


def text(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


FORMS = {
    "plain": lambda rows: text(rows).encode(),
    "BOM and CRLF": lambda rows: text(rows, end="\r\n").encode("utf-8-sig"),
    "semicolons": lambda rows: ("sep=;\n" + text(rows, ";")).encode(),
    "tabs in UTF-16": lambda rows: text(rows, "\t").encode("utf-16"),
    "blank rows": lambda rows: ("\n" + text(rows, end="\n,,\n\n")).encode(),
    "a title": lambda rows: ("My pets,,\n\n" + text(rows)).encode(),
    "a title with a comma": lambda rows: ("Pets, 2026\n" + text(rows, ";")).encode(),
    "quotes and spaces": lambda rows: text([[f'"{x}"' for x in r] for r in rows], ", ").encode(),
    "empty columns": lambda rows: text([["", *row, ""] for row in rows]).encode(),
}


def loaded(folder, content, name="labels.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else text(content).encode())
    data = plait.data.load(folder, hold_out=0)
    return contents(data.train, data.classes)


@pytest.fixture
def folder(tmp_path):
    for n, image in enumerate(IMAGES):
        save(tmp_path / "photos" / f"né {n}.png", image)
    return tmp_path


def listing(name="photos/né {}.png"):
    return [[name.format(n), CLASSES[label]] for n, label in enumerate(LABELS)]


@pytest.mark.parametrize("header", [[], [["file", "kind"]]], ids=["bare", "header"])
@pytest.mark.parametrize("form", FORMS)
def test_a_list_of_files_in_each_form(folder, form, header):
    assert loaded(folder, FORMS[form](header + listing())) == expected(IMAGES, LABELS)


@pytest.mark.parametrize(
    "name", ["né {}.png", "né {}", "photos\\NÉ {}.PNG", "C:\\me\\photos\\né {}.png"]
)
def test_files_are_found_however_they_are_named(folder, name):
    rows = [["id", "Label", "image", "note"]]
    rows += [[n, label, file, "seen"] for n, (file, label) in enumerate(listing(name))]
    assert loaded(folder, rows) == expected(IMAGES, LABELS)


def test_a_missing_file_is_named_and_a_split_column_is_obeyed(folder):
    rows = [[*row, "train" if n < 9 else "Test"] for n, row in enumerate(listing())]
    (folder / "x.csv").write_text(
        text([["file", "label", "split"], *rows, ["gone.png", "cat", "val"]])
    )
    data = plait.data.load(folder / "x.csv", hold_out=0)
    assert contents(data.test, CLASSES) == expected(IMAGES[9:], LABELS[9:])
    assert data.skipped == (f"{folder}/x.csv: line 14: there is no file 'gone.png'",)


def pixel_rows(images=GREY, last=False):
    rows = zip(LABELS, images.reshape(12, -1), strict=True)
    return [[*pixels, label] if last else [label, *pixels] for label, pixels in rows]


PIXEL_HEADER = ["label", *(f"pixel{n}" for n in range(16))]


@pytest.mark.parametrize("header", [[], [PIXEL_HEADER]], ids=["bare", "header"])
@pytest.mark.parametrize("form", FORMS)
def test_pixel_rows_in_each_form(tmp_path, form, header):
    assert loaded(tmp_path, FORMS[form](header + pixel_rows())) == expected(GREY, LABELS, "012")


def test_pixel_rows_in_other_arrangements(tmp_path):
    plain = expected(GREY, LABELS, "012")
    assert loaded(tmp_path, pixel_rows(last=True)) == plain
    assert (
        loaded(tmp_path, [["", *PIXEL_HEADER], *([n, *r] for n, r in enumerate(pixel_rows()))])
        == plain
    )
    backward = [[*row[::-1], "seen"] for row in [PIXEL_HEADER, *pixel_rows()]]
    assert loaded(tmp_path, backward) == plain
    assert loaded(tmp_path, [list(range(17)), *pixel_rows()]) == plain
    assert loaded(tmp_path, [[f"{x:.18e}" for x in row] for row in pixel_rows()]) == plain
    assert (
        loaded(tmp_path, text([[f"{x},0" for x in r] for r in pixel_rows()], ";").encode()) == plain
    )
    assert loaded(tmp_path, pixel_rows(IMAGES)) == expected(IMAGES, LABELS, "012")


def test_pixels_in_one_cell(tmp_path):
    rows = [[label, " ".join(map(str, pixels)), "Training"] for label, *pixels in pixel_rows()]
    assert loaded(tmp_path, [["emotion", "pixels", "Usage"], *rows]) == expected(
        GREY, LABELS, "012"
    )


def test_a_competitions_folder(tmp_path, caplog):
    (tmp_path / "test.csv").write_text(text([row[1:] for row in [PIXEL_HEADER, *pixel_rows()]]))
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n1,0\n")
    rows = [PIXEL_HEADER, *pixel_rows()]
    assert loaded(tmp_path, rows, "train.csv") == expected(GREY, LABELS, "012")
    assert "test.csv: it has 16 pixels in a row, and no label, so it is left out" in caplog.text


def changed(rows, line, cell, value):
    rows[line - 1][cell] = value
    return rows


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (b"", "it is empty"),
        (b"PK\3\4", "it is an archive or a workbook"),
        (b"1," * (1 << 23) + b"1", "line 1 has over 16,777,216 characters"),
        (changed(listing(), 5, 1, ""), "line 5 has no label"),
        (changed(listing(), 4, 1, "Cat"), "line 4 has the label 'Cat' and an earlier one 'cat'"),
        (changed(listing(), 4, 1, "cat."), "line 4 has the label 'cat.' and an earlier one"),
        (changed(listing(), 4, 1, "#N/A"), "line 4 has no label, only '#N/A'"),
        (
            [PIXEL_HEADER, *changed(pixel_rows(), 2, 0, "two")],
            "line 3 has the label 'two', and all others numbers",
        ),
        (changed(listing(), 6, 1, "cat,tabby"), "line 6 has 3 cells and the others 2"),
        (changed(listing(), 2, 0, "né 0.png"), "lines 1 and 2 give né 0.png two labels"),
        ([["file", "kind", "mood"], *([*r, "calm"] for r in listing())], "any of kind, mood"),
        (listing("elsewhere {}.png"), "there is no file 'elsewhere 0.png', nor any other"),
        ([["name", "age"], ["Ann", 3]], "no column names image files"),
        (changed(pixel_rows(), 3, 5, "n/a"), "line 3, cell 6 has 'n/a'"),
        ([*pixel_rows(), [1, 2, 3]], "line 13, cell 4 is empty"),
        ([[*row, 0] for row in pixel_rows()], "a row has 17 pixel values"),
        ([[*row[:-1], row[0]] for row in pixel_rows()], "the first column or the last"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_or_unclear_is_named(folder, rows, message):
    with pytest.raises(plait.DataError, match=rf"labels\.csv: .*{message}"):
        loaded(folder, rows)


def test_pixels_from_0_to_1_are_noted_as_such(tmp_path):
    loaded(tmp_path, pixel_rows(GREY / np.float32(255)))
    assert plait.data.load(tmp_path).preprocessing.white == 1


def test_an_index_column_is_not_taken_for_the_files(tmp_path):
    for n, image in enumerate(IMAGES):
        save(tmp_path / f"images/{n}.png", image)
    rows = [[n, 11 - n, CLASSES[LABELS[11 - n]]] for n in range(12)]
    assert loaded(tmp_path, [["", "image_id", "label"], *rows]) == expected(IMAGES, LABELS)


@pytest.mark.parametrize("name", ["train/{}.png", "{}.png"])
def test_a_missing_file_is_not_made_up_for_by_its_namesake(tmp_path, name):
    for n, image in enumerate(IMAGES):
        save(tmp_path / f"test/{n}.png", image * 0)
        save(tmp_path / f"train/{n}.png", image)
    (tmp_path / "train/0.png").unlink()
    assert loaded(tmp_path, listing(name), "train.csv") == expected(IMAGES[1:], LABELS[1:])


def test_a_list_of_images_and_masks(folder):
    for n, label in enumerate(LABELS):
        save(folder / f"outlines/{n}.png", np.full((4, 4), label, np.uint8))
    rows = [[f"outlines/{n}.png", file] for n, (file, _) in enumerate(listing())]
    (folder / "x.csv").write_text(text([["mask", "image"], *rows]))
    data = plait.data.load(folder / "x.csv", hold_out=0)
    np.testing.assert_array_equal(data.train.labels[:, 0, 0], LABELS)
