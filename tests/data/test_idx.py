import gzip

import numpy as np
import pytest

import plait
from plait.data import Dataset, Preprocessing, Split
from tests.data.files import CODES, idx
from tests.support import assert_close

IMAGES = np.random.default_rng(0).integers(0, 128, (40, 5, 6), np.uint8)
LABELS = np.arange(40, dtype=np.uint8) % 4
TRAIN = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def pair(names=TRAIN, images=IMAGES, labels=LABELS, pack=bytes):
    return {names[0]: pack(idx(images)), names[1]: pack(idx(labels))}


@pytest.mark.parametrize(
    "files",
    [
        pair(),
        pair([name + ".gz" for name in TRAIN], pack=gzip.compress),
        pair([name + ".gz" for name in TRAIN]),
        pair(pack=gzip.compress),
        pair() | pair([name + ".gz" for name in TRAIN], pack=gzip.compress),
        pair(["train-images.idx3-ubyte", "TRAIN_LABELS.IDX1-UBYTE"]),
        pair([f"emnist-digits-{name}" for name in TRAIN]),
        pair([f"Fashion MNIST é/raw/{name}" for name in TRAIN]),
        pair() | pair([f"copy/{name}" for name in TRAIN]),
        pair() | {f"._{TRAIN[0]}": b"junk", ".DS_Store": b"", "notes.txt": b"hello"},
        pair(images=IMAGES[..., None], labels=LABELS[:, None]),
        *(pair(images=IMAGES.astype(kind), labels=LABELS.astype(kind)) for kind in CODES),
    ],
)
def test_every_way_to_store_one_data_set_gives_that_data_set(tmp_path, files):
    data = plait.data.load(write(tmp_path, files), hold_out=0)
    np.testing.assert_array_equal(data.train.images, IMAGES[:, None])
    np.testing.assert_array_equal(data.train.labels, LABELS)
    assert (data.classes, data.validation, data.test) == (("0", "1", "2", "3"), None, None)


def test_colour_images_and_a_test_split(tmp_path):
    colour = np.stack([IMAGES, IMAGES + 1, IMAGES + 2], -1)
    test = pair(["t10k-images-idx4-ubyte", "t10k-labels-idx1-ubyte"], colour[:8] + 1, LABELS[:8])
    data = plait.data.load(write(tmp_path, pair(images=colour) | test))
    np.testing.assert_array_equal(data.test.images, colour[:8].transpose(0, 3, 1, 2) + 1)


def test_the_validation_split_has_each_class_is_disjoint_and_always_the_same(tmp_path):
    data, again = (plait.data.load(write(tmp_path, pair()), hold_out=0.2) for _ in range(2))
    assert set(data.validation.labels) == {0, 1, 2, 3}
    both = [image.tobytes() for split in (data.train, data.validation) for image in split.images]
    assert sorted(both) == sorted(image.tobytes() for image in IMAGES)
    np.testing.assert_array_equal(data.validation.images, again.validation.images)


TEST = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "there is no data set here"),
        (pair(TEST), "there are no training images"),
        ({TRAIN[0]: idx(IMAGES)}, "idx3-ubyte: there is no train labels file"),
        (pair() | {TRAIN[0]: b""}, "idx3-ubyte: not an IDX file .* is empty"),
        (pair() | {TRAIN[0]: b"<html>404</html>"}, "starts with bytes 3c 68 74 6d"),
        (pair() | {TRAIN[0]: idx(IMAGES)[:10]}, "ends inside its header"),
        (pair() | {TRAIN[0]: idx(IMAGES)[:-1]}, "1200 bytes; the file has only 1199"),
        (pair() | {TRAIN[0]: idx(IMAGES) + b"\n"}, "the file has more"),
        (pair() | {TRAIN[0]: b"\0\0\x08\x03" + b"\xff" * 12}, "of memory is available"),
        (pair() | {TRAIN[0]: gzip.compress(idx(IMAGES))[:-30]}, "gzip data is damaged"),
        (pair() | {TRAIN[0]: gzip.compress(idx(IMAGES))[:-8] + bytes(8)}, "gzip data is damaged"),
        (pair(images=IMAGES[:0], labels=LABELS[:0]), "holds no values"),
        (pair(images=LABELS, labels=IMAGES), r"images must be \(N, H, W\)"),
        (pair(labels=LABELS[:30]), "one label for each of the 40 images"),
        (pair(labels=LABELS.astype("i1") - 1), "sample 0 has label -1"),
        (pair(labels=LABELS / 2), "sample 1 has label 0.5"),
        (pair(images=np.where(IMAGES > 126, np.nan, IMAGES)), "has a NaN or infinite pixel"),
        (pair() | pair(TEST, IMAGES[:, :4]), r"test: the images are \(1, 4, 6\)"),
        (pair() | pair(TEST, labels=LABELS + 1), "the test split has the class '4'"),
        (pair() | pair([f"b-{name}" for name in TRAIN], IMAGES + 1), "differ, and each could be"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, files, message):
    with pytest.raises(plait.DataError, match=f"^{tmp_path}.*{message}"):
        plait.data.load(write(tmp_path, files))


def test_a_missing_folder_and_a_file(tmp_path):
    with pytest.raises(plait.DataError, match="there is no such folder or file"):
        plait.data.load(tmp_path / "nothing")
    with pytest.raises(plait.DataError, match="this is a file"):
        plait.data.load(write(tmp_path, pair()) / TRAIN[0])


def test_preprocessing_standardises_each_channel():
    images = np.stack([IMAGES, np.full_like(IMAGES, 9)], 1)
    prepared = Preprocessing.measure(images)(images)
    assert_close(prepared[:, 0], (IMAGES - IMAGES.mean()) / IMAGES.std())
    assert not prepared[:, 1].any()


def test_the_bundled_sample():
    data = plait.data.fashion_mnist_sample()
    assert (data.train.images.shape, len(data.test)) == ((5000, 1, 28, 28), 1000)
    assert data.classes[data.train.labels[0]] == "Ankle boot"


def test_bad_arrays_are_refused():
    with pytest.raises(plait.InvalidArgument, match="one for each of the 40 images"):
        Split(IMAGES, LABELS[:3])
    with pytest.raises(plait.InvalidArgument, match="sample 2 has label 2; with 2 classes"):
        Dataset(Split(IMAGES, LABELS), classes=["a", "b"])
