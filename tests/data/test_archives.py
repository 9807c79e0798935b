import io
import pickle
import zipfile

import numpy as np
import pytest

import plait
from plait.data import scoring
from plait.data.framing import Wishes
from plait.data.options import Options
from tests.data.files import CLASSES, class_folders, contents, expected, pictures, squares
from tests.data.public import Files

X, Y = pictures()
NAMES = np.array(CLASSES)


@pytest.mark.parametrize(
    ("arrays", "classes"),
    [
        ({"images": X, "labels": Y}, "012"),
        ({"arr_0": X.transpose(0, 3, 1, 2), "arr_1": Y[:, None].astype(">f4")}, "012"),
        ({"X": X.reshape(12, -1), "y": np.eye(3)[Y], "notes": np.array([{}])}, "012"),
        ({"data": X, "target": NAMES[Y]}, CLASSES),
        ({"train_images": X, "train_labels": Y, "class_names": NAMES}, CLASSES),
    ],
)
def test_each_way_to_fill_an_npz_file(tmp_path, arrays, classes):
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    for path in tmp_path, tmp_path / "set.npz":
        data = plait.data.load(path, hold_out=0)
        assert contents(data.train, data.classes) == expected(X, Y, classes)


def test_splits_and_masks_in_an_npz_file(tmp_path):
    x, y = squares()
    np.savez(tmp_path / "s.npz", x_train=x, y_train=y, x_val=x[:2] + 1, y_val=y[:2])
    data = plait.data.load(tmp_path, size=32)
    assert (data.classes, data.validation.images.shape) == (("0", "255"), (2, 1, 32, 32))
    np.testing.assert_array_equal(data.train.labels[:, ::2, ::2], y // 255)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.savez(tmp_path / "set.npz", x=X, y=np.array([trap] * 12))
    (tmp_path / "cifar").mkdir()
    (tmp_path / "cifar/data_batch_1").write_bytes(pickle.dumps(trap))
    for read, path in [
        (plait.data.load, "set.npz"),
        (plait.data.load, "cifar"),
        (plait.load_pretrained, "cifar/data_batch_1"),
    ]:
        with pytest.raises(plait.DataError, match="could run code"):
            read(tmp_path / path)
    assert not trap.path.exists()


def test_bad_npz_files_are_named(tmp_path):
    path, header = tmp_path / "set.npz", io.BytesIO()
    for arrays, message in [
        ({"a": X, "b": Y}, "it has the arrays a, b; expected names such as"),
        ({"x": X}, "no labels to go with x"),
        ({"x": X, "y": Y[:5]}, "one label for each of the 12 images"),
        ({"x": X, "y": Y, "classes": NAMES[:2]}, "label 2, but 2 classes are named"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(plait.DataError, match=rf"set\.npz: .*{message}"):
            plait.data.load(path)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(plait.DataError, match="it is damaged"):
        plait.data.load(path)
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (10**6, 10**4, 10**4)}
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(plait.DataError, match="of memory is available"):
        plait.data.load(path)


def records(images, *labels):
    return np.column_stack([*labels, images.transpose(0, 3, 1, 2).reshape(len(images), -1)]).astype(
        "u1"
    )


def test_cifar_10(tmp_path):
    (x, y), folder = pictures(12, 32), tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for name, part in (
        ("data_batch_1", slice(6)),
        ("data_batch_2", slice(6, 12)),
        ("test_batch", slice(3)),
    ):
        records(x[part] + ("test" in name), y[part]).tofile(folder / f"{name}.bin")
    (folder / "batches.meta.txt").write_text("\r\n".join(CLASSES) + "\n\n", "utf-8")
    data = plait.data.load(tmp_path, hold_out=0)
    assert (contents(data.train, data.classes), len(data.test)) == (expected(x, y), 3)
    (folder / "test_batch.bin").write_bytes(bytes(5000))
    with pytest.raises(plait.DataError, match=r"test_batch\.bin: it has 5,000 bytes"):
        plait.data.load(tmp_path)


def test_cifar_100_uses_the_fine_labels(tmp_path):
    x, y = pictures(12, 32)
    records(x, y * 0, y).tofile(tmp_path / "train.bin")
    data = plait.data.load(tmp_path, hold_out=0)
    assert contents(data.train, data.classes) == expected(x, y, "012")


@pytest.mark.parametrize("stray", [1.001, -0.001, 3])
def test_scoring_prepares_the_pixels_as_training_did(tmp_path, stray):
    test = X / 255
    test[0, 0, 0] = stray
    np.savez(tmp_path / "s.npz", x_train=X / 255, y_train=Y, x_test=test, y_test=Y)
    data = plait.data.load(tmp_path)
    wishes = Wishes(preprocessing=data.preprocessing)
    scored = scoring.load(
        tmp_path, scoring.Model("classification", data.classes, wishes, None), Options(), {}
    )
    assert scored.pools.preprocessing == data.preprocessing


@pytest.mark.parametrize("suffix", [".npz", ".csv"])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["planes", "interleaved"])
def test_rows_of_colours_in_either_order(tmp_path, axes, suffix):
    y, x = np.mgrid[:32, :32]
    ramps = np.array([[200 + x - n, 20 + y + n, 90 + 0 * x] for n in range(20)], np.uint8)
    real = (
        plait.data.fashion_mnist_sample().train.images[:20]
        // np.array([1, 2, 3], "u1")[:, None, None]
    )
    for images in ramps, real:
        rows, labels = images.transpose(axes).reshape(20, -1), np.arange(20) % 2
        np.savez(tmp_path / "s.npz", data=rows, labels=labels)
        header = ",".join(["label", *(f"p{n}" for n in range(rows.shape[1]))])
        np.savetxt(tmp_path / "s.csv", np.c_[labels, rows], "%d", ",", header=header, comments="")
        data = plait.data.load(tmp_path / f"s{suffix}", hold_out=0)
        np.testing.assert_array_equal(data.train.images, images)


@pytest.mark.parametrize(
    ("labels", "kind"),
    [(Y / 7, "regression"), (np.eye(3)[Y] + np.eye(3)[Y * 0] > 0, "multi-label")],
)
def test_tags_and_measurements_in_arrays(tmp_path, labels, kind):
    np.savez(tmp_path / "s.npz", x=X, y=labels)
    data = plait.data.load(tmp_path, hold_out=0)
    assert data.task == kind.replace("-", "")
    np.testing.assert_array_equal(data.train.labels, labels.reshape(len(labels), -1))


def test_rows_of_noise_do_not_tell_their_order(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (12, 3, 8, 8), np.uint8)
    np.savez(tmp_path / "s.npz", x=images.reshape(12, -1), y=Y)
    data = Files(tmp_path).loaded(**Files(tmp_path).refused("order of the colours")[1])
    np.testing.assert_array_equal(data.train.images, images)


def test_of_several_sources_each_can_be_picked(tmp_path):
    files = Files(tmp_path)
    for n, name in enumerate(["a.npz", "b.npz"]):
        np.savez(tmp_path / name, x=X[n:], y=Y[n:], patient=np.arange(n, 12) // 2)
    sizes = [len(files.loaded(**x).train) for x in files.refused("any of a.npz, b.npz")]
    assert sizes == [12, 11]
    assert (
        len(files.loaded(labels="a.npz", group_column="patient", hold_out=0.3).validation) % 2 == 0
    )
    (tmp_path / "a.npz").rename(tmp_path / "train.npz")
    class_folders(tmp_path / "photos", 6)
    assert [len(files.loaded(**x).train) for x in files.refused("it has both")] == [6, 12]
