"""Files with more bits or bands than 8-bit RGB has, and how pictures are framed."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile

import plait
from plait.data import Preprocessing, read_image
from tests.data.files import save
from tests.data.public import Files
from tests.support import assert_close


def ramp(bands, top, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, top + 1, (16, 20, bands)).astype(dtype)


def written(folder, write, images, suffix=".tif"):
    for n, image in enumerate(images):
        (folder / "ab"[2 * n // len(images)]).mkdir(parents=True, exist_ok=True)
        write(folder / "ab"[2 * n // len(images)] / f"{n}{suffix}", image)
    return folder


def assert_read(folder, images, **options):
    """In training, and in prediction."""
    data = plait.data.load(folder, hold_out=0, **options)
    np.testing.assert_allclose(data.train.images[:].transpose(0, 2, 3, 1), images, 1e-6)
    for n, path in enumerate(sorted(folder.glob("*/*"))):
        wanted = data.preprocessing(data.train.images[n : n + 1])
        np.testing.assert_allclose(read_image(path, data.preprocessing), wanted, 0, 1e-5)
    return data


def by_pillow(**options):
    return lambda path, x: save(path, x[..., 0] if x.shape[2] == 1 else x, **options)


def by_tifffile(arrange=np.squeeze, **options):
    return lambda path, x: tifffile.imwrite(path, arrange(x), **options)


def bands_first(x):
    return x.transpose(2, 0, 1)


def deep_png(path, x):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(
        ">IIBBBBB", x.shape[1], x.shape[0], 16, {2: 4, 3: 2, 4: 6}[x.shape[2]], 0, 0, 0
    )
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in x))
    chunks = map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"])
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def deep_ppm(path, x):
    path.write_bytes(b"P6 %d %d 65535\n" % x.shape[1::-1] + x.astype(">u2").tobytes())


@pytest.mark.parametrize(
    ("bands", "top", "dtype", "write", "suffix"),
    [
        (1, 1023, "u2", by_pillow(), ".png"),
        (1, 4095, "u2", by_pillow(compression="tiff_lzw"), ".tif"),
        (1, 65535, "u2", by_pillow(), ".pgm"),
        (1, 4095, "i4", by_pillow(), ".tif"),
        (1, 255, "f4", by_pillow(), ".tif"),
        (1, 1023, "u2", by_tifffile(byteorder=">", tile=(16, 16)), ".tif"),
        (1, 1023, "f8", by_tifffile(), ".tif"),
        (3, 65535, "u2", deep_png, ".png"),
        (3, 65535, "u2", deep_ppm, ".ppm"),
        (3, 16383, "u2", by_tifffile(photometric="rgb", compression="zlib"), ".tif"),
        (2, 255, "u1", by_tifffile(photometric="minisblack", planarconfig="contig"), ".tif"),
        (2, 255, "u1", by_pillow(), ".tif"),
        (4, 255, "u1", by_pillow(), ".tif"),
        (4, 255, "u1", by_tifffile(photometric="rgb", extrasamples=[0]), ".tif"),
        (4, 4095, "u2", by_tifffile(photometric="rgb", compression="lzw"), ".tif"),
        (5, 255, "u1", by_tifffile(), ".tif"),
        (6, 255, "f4", by_tifffile(bands_first, imagej=True), ".tif"),
        (
            13,
            16383,
            "u2",
            by_tifffile(bands_first, photometric="minisblack", planarconfig=2),
            ".tif",
        ),
    ],
)
def test_every_level_and_band_reaches_the_model(tmp_path, bands, top, dtype, write, suffix):
    images = [ramp(bands, top, dtype, seed) for seed in range(4)]
    for _ in "cold", "warm":
        assert (
            assert_read(written(tmp_path, write, images, suffix), images).preprocessing.white == top
        )
    resized = plait.data.load(tmp_path, size=(8, 10), hold_out=0).train.images[:]
    np.testing.assert_allclose(resized.mean((2, 3)), np.mean(images, (1, 2)), 0.03)


def test_one_scale_serves_all_floats(tmp_path):
    images = np.full((8, 4, 4, 1), 0.4, np.float32)
    images[:, 0, 0, 0] = [0.99, 1.01, 0.5, 3, 0.98, 1.02, 0.6, 0.7]
    assert assert_read(written(tmp_path, by_pillow(), images), images).preprocessing.white == 1


def test_counts_are_on_one_scale_as_integers_and_as_floats(tmp_path):
    images = [ramp(1, (900, 4000)[n % 2], ("u2", "f4")[n % 2], n) for n in range(4)]
    assert_read(written(tmp_path, by_pillow(), images), images)


def test_signed_values_stay_as_they_are(tmp_path):
    images = [ramp(1, 3000, "i2", seed) - 1000 for seed in range(4)]
    assert assert_read(written(tmp_path, by_tifffile(), images), images).preprocessing.white is None


def test_a_picture_is_as_bright_in_any_type(tmp_path):
    x = ramp(1, 255, "u1")
    images = [x, x.astype("u2") * 257, x / np.float32(255), x]
    assert_read(written(tmp_path, by_pillow(), images), [images[1]] * 4)


def test_dim_files_fill_the_range_of_published_weights_and_a_run_keeps_its_scale(tmp_path):
    images = [ramp(1, 1023, "u2", seed) for seed in range(4)]
    published = Preprocessing([0.5], [0.25], size=(16, 20), white=1)
    data = plait.data.load(written(tmp_path / "x", by_pillow(), images), preprocessing=published)
    assert (data.preprocessing.mean, data.preprocessing.integer_white) == ((511.5,), 1023)
    darker = written(tmp_path / "y", by_pillow(), [x // 8 for x in images])
    assert (
        plait.data.load(darker, preprocessing=data.preprocessing).preprocessing
        == data.preprocessing
    )
    white = save(tmp_path / "white.png", np.full((16, 20), 255, np.uint8))
    assert_close(read_image(white, data.preprocessing), np.full((1, 1, 16, 20), 2.0))
    with pytest.raises(plait.DataError, match="takes them from 0 to 1"):
        read_image(save(tmp_path / "f.tif", np.full((2, 2), 200, np.float32)), data.preprocessing)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_white_is_zero_shows_as_in_a_viewer(tmp_path, dtype, compression):
    images = [ramp(1, np.iinfo(dtype).max, dtype, seed) for seed in range(4)]
    write = by_tifffile(lambda x: ~x[..., 0], photometric="miniswhite", compression=compression)
    assert_read(written(tmp_path, write, images), images)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_a_shallow_one_is(tmp_path, orientation):
    x, tags = ramp(3, 255, "u1"), [(274, "H", 1, orientation, True)]
    tifffile.imwrite(tmp_path / "8.tif", x, photometric="rgb", extratags=tags)
    tifffile.imwrite(tmp_path / "16.tif", x.astype("u2") * 257, photometric="rgb", extratags=tags)
    plain = Preprocessing([0] * 3, [1] * 3, size=(16, 20) if orientation < 5 else (20, 16))
    assert_close(*(read_image(tmp_path / name, plain) for name in ("16.tif", "8.tif")))


def test_without_the_package_of_codecs(tmp_path):
    for name, bands in ("one", 1), ("four", 4):
        images = [ramp(bands, 4095, "u2", seed) for seed in range(4)]
        written(tmp_path / name, by_tifffile(compression="lzw"), images)
    code = (
        "import sys; sys.modules['imagecodecs'] = None; import plait; "
        "print(plait.data.load('one', hold_out=0).train.images[3, 0, -1, -1]); "
        "plait.data.load('four')"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path
    )
    assert int(done.stdout) == ramp(1, 4095, "u2", 3)[-1, -1, 0]
    assert "pip install '.[tiff]'" in done.stderr


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif"])
def test_transparency_stays_transparency(tmp_path, suffix):
    images = np.array([ramp(4, 255, "u1", seed) for seed in range(4)])
    images[..., 3] = 255 * (np.arange(20) > 5)
    written(tmp_path, by_pillow(lossless=True, exact=True), images, suffix)
    assert_read(tmp_path, np.where(images[..., 3:], images[..., :3], 255))
    assert_read(tmp_path, images[..., :3], alpha="drop")
    assert_read(tmp_path, images, alpha="band")


@pytest.mark.parametrize("bands", [2, 4])
def test_transparency_in_16_bits(tmp_path, bands):
    images = np.array([ramp(bands, 65535, "u2", seed) for seed in range(4)])
    images[..., -1] = 65535 * (np.arange(20) > 5)
    written(tmp_path, deep_png, images, ".png")
    assert_read(tmp_path, np.where(images[..., -1:], images[..., :-1], 65535))


def test_an_infrared_band_is_never_blended(tmp_path):
    images = np.array([np.full((16, 16, 4), (20, 40, 90, x), np.uint8) for x in (0, 10, 11, 255)])
    assert_read(written(tmp_path, by_pillow(), images), images)
    images[:, 1:, :, 3], images[:, 0, :, 3] = 0, 9  # Such as water, which is dark in infrared.
    assert_read(written(tmp_path, by_pillow(), images), images)
    assert_read(tmp_path, images[..., :3], alpha="drop")
    assert plait.data.load(tmp_path, alpha="blend").train.images[:].min() > 19


def test_more_bands_than_the_model_takes(tmp_path):
    write = by_tifffile(photometric="minisblack", planarconfig="contig")
    written(tmp_path, write, [ramp(4, 255, "u1", seed) for seed in range(4)])
    assert Files(tmp_path).refused("4 bands, not 3", channels=3) == [
        {"alpha": "drop"},
        {"channels": 4},
    ]


def test_files_that_no_model_can_use_are_skipped(tmp_path):
    images = [ramp(1, 9, "f4", seed) for seed in range(6)]
    images[1][0], images[4] = np.nan, ramp(5, 9, "f4")
    skipped = plait.data.load(written(tmp_path, by_tifffile(), images)).skipped
    assert [line.split(": ")[1] for line in skipped] == [
        "it has pixels without a value, such as NaN",
        "it has 5 bands, not 1",
    ]


def test_the_whole_frame_is_seen_unless_a_crop_is_asked_for(tmp_path):
    images = np.zeros((4, 200, 600, 1), np.uint8)
    images[:, :, :10], images[:, :4, 300] = 255, np.arange(4)[:, None, None]
    written(tmp_path, by_pillow(), images, ".png")
    published = Preprocessing(
        [0], [1], size=96, crop=0.875, interpolation="bicubic", may_change="size"
    )
    fixed = Preprocessing([0], [1], size=96, crop=0.875, may_change="crop")
    for options, size, crop in [
        ({}, (72, 224), None),
        ({"size": (30, 50)}, (30, 50), None),
        ({"preprocessing": published}, (55, 166), None),
        ({"preprocessing": fixed}, (96, 96), None),
        ({"preprocessing": published, "crop": True}, (96, 96), 0.875),
        ({"preprocessing": Preprocessing([0], [1], size=96, crop=0.9)}, (96, 96), 0.9),
        ({"size": 64, "crop": True}, (64, 64), 1),
    ]:
        data = plait.data.load(tmp_path, **options)
        assert (data.train.images.shape[2:], data.preprocessing.crop) == (size, crop)
        assert (data.train.images[:].max() > 100) == (crop is None)


def test_a_file_past_the_limit_of_bands_is_not_decoded(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", np.zeros((2, 2, 600), "u1"), photometric=1, planarconfig=1)
    with pytest.raises(plait.DataError, match="512 bands"):
        read_image(tmp_path / "x.tif", Preprocessing([0], [1], size=2))
