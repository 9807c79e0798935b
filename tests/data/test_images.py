import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import plait
from plait.data import Preprocessing, read_image
from plait.data.pixels import masks
from plait.data.pixels.frame import Frame
from tests.data.files import pictures, save

COLOURS = np.array([[[255, 0, 0], [0, 200, 0]], [[0, 0, 255], [250, 250, 10]]], np.uint8)
BLOCKS = COLOURS.repeat(16, 0).repeat(24, 1)


def pixels(path, size, channels=3, **options):
    plain = Preprocessing([0] * channels, [1] * channels, size=size, **options)
    return read_image(path, plain)[0].transpose(1, 2, 0)


def corners(image):
    return image[4::23, 4::39]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, BLOCKS[:, ::-1]),
        (3, BLOCKS[::-1, ::-1]),
        (4, BLOCKS[::-1]),
        (5, BLOCKS.transpose(1, 0, 2)),
        (6, np.rot90(BLOCKS)),
        (7, BLOCKS[::-1, ::-1].transpose(1, 0, 2)),
        (8, np.rot90(BLOCKS, -1)),
    ],
)
def test_an_orientation_is_undone_in_training_and_in_prediction(
    tmp_path, suffix, orientation, stored
):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in "ab":
        path = save(tmp_path / name / f"x{suffix}", np.ascontiguousarray(stored), exif=exif)
    np.testing.assert_allclose(corners(pixels(path, (32, 48))), COLOURS, atol=8)
    trained_on = plait.data.load(tmp_path).train.images[0].transpose(1, 2, 0)
    np.testing.assert_array_equal(trained_on, pixels(path, (32, 48)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_plain_grey_tiff_on_its_side(tmp_path, dtype):
    upright, exif = np.arange(6, dtype=dtype).reshape(2, 3) * 40, Image.Exif()
    exif[0x0112] = 6
    stored = np.rot90(upright).copy() * (np.iinfo(dtype).max // 255)
    path = save(tmp_path / "x.tif", stored, exif=exif)
    np.testing.assert_array_equal(pixels(path, (2, 3), 1)[..., 0], upright)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_16_bit_grey_is_scaled_not_clipped(tmp_path, suffix):
    path = save(tmp_path / f"x{suffix}", np.array([[0, 257, 32896, 65535]], np.uint16))
    assert pixels(path, (1, 4), 1).ravel().tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("CMYK", ".jpg"), ("P", ".png"), ("P", ".gif"), ("RGBA", ".png"), ("RGB", ".bmp")],
)
def test_each_mode_gives_the_colours_that_a_viewer_shows(tmp_path, mode, suffix):
    image = Image.fromarray(BLOCKS)
    path = save(tmp_path / f"x{suffix}", image.quantize(4) if mode == "P" else image.convert(mode))
    np.testing.assert_allclose(corners(pixels(path, (32, 48))), COLOURS, atol=3)


def test_transparent_parts_are_white(tmp_path):
    path = save(tmp_path / "x.png", np.array([[[9, 9, 9, 0], [0, 0, 0, 255]]], np.uint8))
    assert pixels(path, (1, 2)).tolist() == [[[255] * 3, [0] * 3]]


def test_an_image_is_cropped_to_the_proportions_or_stretched(tmp_path):
    stripes = np.array([[0, 100, 200]], np.uint8).repeat(30, 1).repeat(30, 0)
    path = save(tmp_path / "x.png", stripes)
    assert (pixels(path, 3, 1, interpolation="nearest") == 100).all()
    assert pixels(path, 3, 1, crop=None, interpolation="nearest")[0].ravel().tolist() == [
        0,
        100,
        200,
    ]


def test_files_are_put_on_the_scale_that_the_model_knows(tmp_path):
    path = save(tmp_path / "x.png", np.full((2, 2), 51, np.uint8))
    np.testing.assert_allclose(pixels(path, 2, 1, white=1), 0.2, 1e-6)
    with pytest.raises(plait.InvalidArgument, match="the model's no known range"):
        pixels(path, 2, 1, white=None)


def png(side, pixels=None, bits=8):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, bits, 2, 0, 0, 0)
    body = chunk(b"IDAT" + (pixels or zlib.compress(bytes(99))))
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + body + chunk(b"IEND")


def test_a_mask_is_not_cut_to_the_high_bytes_of_its_colours(tmp_path):
    (tmp_path / "x.png").write_bytes(png(1, zlib.compress(bytes([0, 0, 1, 0, 2, 0, 3])), bits=16))
    with pytest.raises(plait.DataError, match="several channels of 16 bits"):
        masks.decode(tmp_path / "x.png", Frame((1, 1)))


def test_unreadable_files_are_named_with_the_cause(tmp_path):
    whole = save(tmp_path / "x.jpg", pictures(1, 64)[0][0]).read_bytes()
    for content, message in [
        (b"", "it is empty"),
        (b"<html>", "it is not an image in JPEG, PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "it is not an image"),
        (whole[: len(whole) // 2], "image file is truncated"),
        (png(4, zlib.compress(bytes(26) + b"\x09" * 26)), "data stream"),
        (png(9000), "more than 80,000,000 pixels"),
        (png(100_000), "more than 80,000,000 pixels"),
    ]:
        (tmp_path / "x.jpg").write_bytes(content)
        with pytest.raises(plait.DataError, match=rf"x\.jpg: .*{message}"):
            pixels(tmp_path / "x.jpg", 8)
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(plait.DataError, match="it is not a file"):
        pixels(tmp_path / "pipe.png", 8)


@pytest.mark.parametrize("crop", [None, 0.8])
@pytest.mark.parametrize("white", [255, 1])
def test_arrays_open_files_and_pillow_images_are_framed_as_files_are(tmp_path, crop, white):
    how = plait.data.Preprocessing((0.4,) * 3, (0.2,) * 3, size=(6, 8), crop=crop, white=white)
    pixels, exif = pictures(1, 20)[0][0, :15], Image.Exif()
    exif[0x0112] = 6
    for n, own in enumerate([pixels, pixels[..., 0]]):
        wanted = plait.data.read_image(path := save(tmp_path / f"{n}.png", own), how)
        batch = np.atleast_3d(own).transpose(2, 0, 1)[None]
        np.testing.assert_array_equal(how(batch), wanted)
        np.testing.assert_array_equal(how([batch[0], batch[0, :, :9]])[:1], wanted)
        turned = save(tmp_path / "turned.png", np.rot90(own), exif=exif)
        with path.open("rb") as file, Image.open(turned) as image:
            for source in file, file, image, Image.fromarray(own):
                np.testing.assert_array_equal(plait.data.read_image(source, how), wanted)
    with path.open() as text, pytest.raises(plait.DataError, match=r"1\.png"):
        plait.data.read_image(text, how)


def test_a_data_set_s_preprocessing_gives_what_it_is_trained_on():
    how = plait.data.Preprocessing((0.4,) * 3, (0.2,) * 3, size=(224, 224), crop=0.9, white=1)
    images, labels = pictures()
    split = plait.data.Split(images.transpose(0, 3, 1, 2), labels)
    data = plait.data.Dataset(split, preprocessing=how)
    for x in data.preprocessing(split.images), next(split.batches(12, data.preprocessing))[0]:
        np.testing.assert_allclose(x, (split.images / 255 - 0.4) / 0.2, atol=1e-5)


def test_arrays_on_another_scale_are_converted_or_refused():
    how = plait.data.Preprocessing((100,), (50,), size=(2, 2))
    pixels = np.arange(0, 200, 50, np.uint8).reshape(1, 1, 2, 2)
    np.testing.assert_allclose(how(pixels.astype(np.uint16) * 257), how(pixels), atol=1e-5)
    for small in pixels / 255, pixels > 0:
        with pytest.raises(plait.InvalidArgument, match="run from 0 to 1"):
            how(small)


@pytest.mark.parametrize(("stored", "edited"), [(6, 1), (1, 6), (6, 6)])
def test_an_image_of_pillow_s_is_turned_as_its_exif_says_now(tmp_path, stored, edited):
    pixels = np.random.default_rng(0).integers(256, size=(4, 4), dtype=np.uint8)
    (exif := Image.Exif())[274] = stored
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        image.getexif()[274] = edited
        read = plait.data.read_image(image, plait.data.Preprocessing([0], [1], size=(4, 4)))
        np.testing.assert_array_equal(image, pixels)
    np.testing.assert_array_equal(read[0, 0], np.rot90(pixels, -1) if edited == 6 else pixels)
