import threading
import tracemalloc

import numpy as np
import pytest

import plait
from plait.backends.cpu.jit.cache import DiskCache
from plait.data import Preprocessing, Split
from plait.data.lazy import LazyArray
from plait.data.pixels import cache
from plait.data.pixels.frame import Frame
from tests.data.files import CLASSES, class_folders, contents, expected, pictures, save
from tests.support import configured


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
