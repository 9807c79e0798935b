import threading
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import plait
from plait.backends.cpu.jit.cache import DiskCache
from plait.data import Augmentation, Preprocessing, Split
from plait.data.augmentation import Changes, changes_for, draws_for, moved_labels
from plait.data.lazy import LazyArray
from plait.data.pixels import cache
from plait.data.pixels.frame import Frame
from plait.data.split import epoch_batches
from tests.data.files import CLASSES, class_folders, contents, expected, pictures, save, squares
from tests.support import assert_close, configured, laid_out


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    """The files that are decoded, with a cache of the test's own."""
    seen, decode = [], Frame.decode
    monkeypatch.setattr(Frame, "decode", lambda *x, **y: seen.append(x[1]) or decode(*x, **y))
    class_folders(tmp_path / "set")
    with configured(cache=DiskCache(tmp_path / "cache")):
        yield seen


def read_twice(folder):
    data = plait.data.load(folder / "set", hold_out=0)
    assert contents(data.train, CLASSES) == contents(data.train, CLASSES) == expected(*pictures())
    return data


def test_each_file_is_decoded_once_across_epochs_and_runs(tmp_path, decoded):
    read_twice(tmp_path), read_twice(tmp_path)
    assert len(decoded) == len(set(decoded)) == 12


def test_a_changed_file_is_noticed(tmp_path, decoded):
    read_twice(tmp_path)
    save(tmp_path / "set/cat/000.png", np.zeros((8, 8, 3), np.uint8))
    assert not plait.data.load(tmp_path / "set", hold_out=0).train.images[0].any()


@pytest.mark.parametrize("place", [100, -40, -3])
def test_a_damaged_cache_only_costs_time(tmp_path, decoded, place):
    read_twice(tmp_path)
    (pack,) = (tmp_path / "cache/images").iterdir()
    content = bytearray(pack.read_bytes())
    content[place] ^= 255
    pack.write_bytes(content)
    read_twice(tmp_path)
    assert len(decoded) > 12


def test_an_unwritable_cache_only_costs_time(tmp_path, decoded):
    (tmp_path / "cache").touch()
    read_twice(tmp_path)


def test_what_the_cache_has_no_room_for_is_decoded_again(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 5 * 8 * 8 * 3)
    data = read_twice(tmp_path)
    assert sum(decoded.count(path) == 1 for path in set(decoded)) == 5
    save(decoded[-1], np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(plait.DataError, match="it has changed since the data set was loaded"):
        data.train.images[:]


def test_a_set_is_never_in_memory_as_a_whole(tmp_path):
    class_folders(tmp_path, 600)
    plain = Preprocessing([0] * 3, [1] * 3, size=200)
    tracemalloc.start()
    try:
        data = plait.data.load(tmp_path, preprocessing=plain, hold_out=0)
        count = sum(len(x) for x, _ in data.train.batches(4, plain))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 600
    assert peak < 600 * 200 * 200 * 3 / 4


def test_the_next_batches_are_read_while_one_is_in_use():
    third_is_read, x = threading.Event(), np.zeros((8, 1, 2, 2), np.uint8)

    def read(rows):
        if 4 in rows:
            third_is_read.set()
        return x[rows]

    split = Split(LazyArray(read, np.arange(8), x.shape[1:], x.dtype), np.zeros(8, int))
    batches = split.batches(2, Preprocessing([0], [1]))
    next(batches)
    assert third_is_read.wait(30)


def epoch(split, how, size=4, **where):
    plain = Preprocessing([0] * split.images.shape[1], [1] * split.images.shape[1])
    batches = epoch_batches(split, size, plain, how, **{"seed": 0, "epoch": 1} | where)
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def test_augmentation_depends_on_seed_epoch_and_sample_alone():
    x, y = pictures()
    split, how = Split(x.transpose(0, 3, 1, 2), y), Augmentation(crop=0.25, flip=True, colour=0.3)
    whole = epoch(split, how)[0]
    np.testing.assert_array_equal(epoch(split, how, size=3, start=6)[0], whole[6:])
    for other in epoch(split, how, seed=1), epoch(split, how, epoch=2), epoch(split, None):
        assert not np.array_equal(np.sort(other[0], None), np.sort(whole, None))


def test_a_mask_moves_with_its_image():
    images, masks = squares(40)
    x, y = epoch(Split(images[:, None], masks // 255), Augmentation(crop=0.2, flip=True))
    np.testing.assert_array_equal(x[:, 0] > 100, y)
    assert sum(mask.tobytes() not in (masks // 255).astype(int).tobytes() for mask in y) > 5


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_shrinking_keeps_the_edges_in_view_and_the_mask_on_its_image(dtype):
    masks = np.zeros((40, 32, 48), int)
    masks[:, 1:4, 1:4], masks[:, -4:-1, -4:-1] = 1, 2
    x, y = epoch(Split((masks[:, None] * 100).astype(dtype), masks), Augmentation(shrink=0.125))
    assert all(set(np.unique(mask)) == {0, 1, 2} for mask in y)
    assert (x.max((1, 2, 3)) > 190).all()
    assert np.mean(np.rint(x[:, 0] / 100) == y) > 0.99
    assert len({mask.tobytes() for mask in y}) > 20


def test_flip_mirrors_about_half():
    x, _ = epoch(
        Split(np.tile(np.arange(3), (200, 1, 1, 1)), np.zeros(200, int)),
        Augmentation(flip=True),
        50,
    )
    assert {tuple(row) for row in x[:, 0, 0]} == {(0, 1, 2), (2, 1, 0)}
    assert 70 < np.sum(x[:, 0, 0, 0] == 2) < 130


def test_tints_follow_their_formula():
    x = pictures(2)[0].transpose(0, 3, 1, 2)
    tints = np.array([[1.2, 0.5, 0.9], [0.8, 1.1, 1.3]], np.float32)
    brightness, saturation, contrast = tints.T.reshape(3, 2, 1, 1, 1)
    grey = x.mean(1, keepdims=True)
    exact = ((grey + (x - grey) * saturation) * brightness - 100) / 50 * contrast
    assert_close(Preprocessing([100] * 3, [50] * 3).prepared(x, Changes(tints=tints)), exact)


def moved_by_pillow(how, draws, plane, method):
    """Shrinks, crops and flips one after the other."""
    sides = np.array(plane.shape)
    spare = np.minimum((draws[6:8] * (np.rint(how.shrink * sides) + 1)).astype(int), sides - 1)
    before = (draws[8:10] * (spare + 1)).astype(int)
    small = Image.fromarray(plane.astype(np.float32)).resize(tuple((sides - spare)[::-1]), method)
    margins = np.rint(how.crop * sides).astype(int)
    whole = np.pad(small, np.stack([before + margins, spare - before + margins], 1), "edge")
    top, left = (draws[:2] * (2 * margins + 1)).astype(int)
    piece = whole[top : top + sides[0], left : left + sides[1]]
    return piece[:, ::-1] if how.flip and draws[2] < 0.5 else piece


@pytest.mark.parametrize(
    ("how", "shape", "dtype", "order"),
    [
        (Augmentation(shrink=0.125), (5, 3, 33, 47), np.uint8, "channels_last"),
        (Augmentation(shrink=0.5, crop=0.3, flip=True), (9, 2, 21, 3), np.uint16, "channels_first"),
        (Augmentation(shrink=0.5), (3, 1, 1, 7), np.float64, "channels_first"),
        (Augmentation(crop=0.5, flip=True), (6, 3, 9, 20), np.float16, "channels_last"),
        (Augmentation(shrink=0.2), (0, 3, 9, 20), np.uint8, "channels_last"),
    ],
)
def test_moves_agree_with_pillows_resizing(how, shape, dtype, order):
    random = np.random.default_rng(0)
    x, draws = (
        laid_out(random.integers(0, 256, shape).astype(dtype), order),
        draws_for(shape[0], random),
    )
    changes, masks = changes_for(how, draws, shape), x[:, 0].astype(int)
    images = Preprocessing([0] * shape[1], [1] * shape[1]).prepared(x, changes)
    moved = moved_labels(masks, changes)
    assert (images.shape, moved.shape) == (shape, masks.shape)
    for n, own in enumerate(draws):
        expected = [moved_by_pillow(how, own, plane, Image.BILINEAR) for plane in x[n]]
        assert_close(images[n], np.array(expected))
        np.testing.assert_array_equal(moved[n], moved_by_pillow(how, own, masks[n], Image.NEAREST))


def test_an_infinite_pixel_spoils_none_that_is_not_made_from_it():
    x = np.ones((1, 1, 8, 8), np.float32)
    x[..., 4, 4] = np.inf
    unmoved = changes_for(Augmentation(shrink=0.5), np.zeros((1, 10), np.float32), x.shape)
    moved = Preprocessing([0], [1]).prepared(x, unmoved)
    np.testing.assert_array_equal(np.isfinite(moved), np.isfinite(x))
