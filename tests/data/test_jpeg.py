import io
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

import plait
from plait.data import Preprocessing, decode_jpeg, read_image
from plait.data.jpeg import nvjpeg

END, FRAME, TABLES, SCAN = b"\xff\xd9", b"\xff\xc0", b"\xff\xc4", b"\xff\xda"
on_both = pytest.mark.parametrize("device", ["cpu", "cuda"])


def picture(height=75, width=101, seed=0):
    """No turn leaves it alike. Only its brightness has edges, so upsampling matters little."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    colours = np.sin(np.stack([x / 23, y / 19, (x - y) / 31], -1) + random.uniform(0, 6, 3))
    tiles = random.uniform(-40, 40, (height // 5 + 1, width // 5 + 1, 1))[y // 5, x // 5]
    return Image.fromarray((128 + 50 * colours + tiles).astype(np.uint8))


def jpeg(image=None, mode="RGB", format="JPEG", **options):
    (image or picture()).convert(mode).save(file := io.BytesIO(), format, quality=90, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def patched(blob, marker, offset, new):
    at = blob.index(marker) + offset
    return blob[:at] + new + blob[at + len(new) :]


def claiming(blob, height, width, marker=FRAME):
    return patched(blob, marker, 5, struct.pack(">HH", height, width))


def assert_close(images, expected, device, is_exact=False):
    """`expected` has an image by name for each of `images`."""
    most, mean = (0, 0) if is_exact or device == "cpu" else (20, 2.5)
    report, is_right = [], True
    for image, (name, wanted) in zip(images, expected.items(), strict=True):
        assert isinstance(image, np.ndarray if device == "cpu" else plait.DeviceArray), name
        assert (image.shape, image.dtype) == (wanted.shape, np.uint8), name
        assert np.asarray(image).flags.c_contiguous, f"{name}: strides {image.strides}"
        gaps = np.asarray(image, int) - wanted
        report.append(
            f"{name}: max {abs(gaps).max()}, mean {abs(gaps).mean():.2f}, "
            f"bias {gaps.mean((1, 2)).round(2)}"
        )
        is_right &= abs(gaps).max() <= most and abs(gaps).mean() <= mean
    assert is_right, "\n".join([f"allowed: max {most}, mean {mean}", *report])


@pytest.fixture
def from_files(tmp_path):
    def read(blobs, channels=3):
        expected = {}
        for name, blob in blobs.items():
            (path := tmp_path / "x.jpg").write_bytes(blob)
            size = plait.data.pixels.pictures.size_of(path)
            plain = Preprocessing([0] * channels, [1] * channels, size=size)
            expected[name] = read_image(path, plain)[0]
        return expected

    return read


@pytest.fixture
def sent(monkeypatch, caplog):
    """The files that reach nvJPEG. It must decline none."""
    seen, run = [], nvjpeg._run

    def watched(gpu, files, mode):
        seen.extend(file.numpy().tobytes() for file in files)
        return run(gpu, files, mode)

    monkeypatch.setattr(nvjpeg, "_run", watched)
    yield seen
    assert [record.getMessage() for record in caplog.get_records("call")] == []


GOOD = jpeg()
PROGRESSIVE, RESTARTING = jpeg(progressive=True), jpeg(restart_marker_blocks=2)
COMMON = {
    "4:2:0": GOOD,
    "4:2:2": jpeg(subsampling=1),
    "4:4:4": jpeg(subsampling=0),
    "grey": jpeg(mode="L"),
    "16x16": jpeg(picture(16, 16)),
    "17x33": jpeg(picture(17, 33)),
    "375x500": jpeg(picture(375, 500)),
    "own tables": jpeg(optimize=True),
    "restart markers": RESTARTING,
    "a thumbnail": jpeg(comment=jpeg(picture(8, 8))),
    "bytes after the end": GOOD + b"\0\xff\xda more",
    "fill bytes": GOOD[:-2] + b"\xff\xff" + END,
    "two pictures": jpeg(format="MPO", save_all=True, append_images=[picture(seed=1)]),
}
RARE = {
    "progressive": PROGRESSIVE,
    "progressive grey": jpeg(mode="L", progressive=True),
    "progressive with restarts": jpeg(progressive=True, restart_marker_rows=1),
    "progressive on its side": jpeg(progressive=True, exif=exif(6)),
    "CMYK": jpeg(mode="CMYK"),
    "RGB": jpeg(keep_rgb=True),
    "extended": patched(GOOD, FRAME, 1, b"\xc1"),
    "no Huffman tables": GOOD[: GOOD.index(TABLES)] + GOOD[GOOD.index(SCAN) :],
    "no range of coefficients": patched(GOOD, SCAN, 12, b"\0"),
    "a spare restart marker": jpeg(restart_marker_rows=1)[:-2] + b"\xff\xd4" + END,
    "1x1": jpeg(picture(1, 1)),
    "1x40": jpeg(picture(1, 40)),
}


@on_both
@pytest.mark.parametrize("channels", [3, 1])
def test_common_files_look_as_they_do_to_the_file_reader(device, channels, from_files, sent):
    images = decode_jpeg(list(COMMON.values()), device=device, channels=channels)
    assert_close(images, from_files(COMMON, channels), device)
    assert len(sent) == (len(COMMON) if device == "cuda" else 0)


@on_both
@pytest.mark.parametrize("channels", [3, 1])
def test_rare_files_are_left_to_pillow(device, channels, from_files, sent):
    images = decode_jpeg(list(RARE.values()), device=device, channels=channels)
    assert_close(images, from_files(RARE, channels), device, is_exact=True)
    assert not sent


@on_both
def test_a_mixed_batch_keeps_its_order(device, from_files, sent):
    blobs = {n: jpeg(picture(seed=n), progressive=n % 3 == 1) for n in range(12)}
    assert_close(decode_jpeg(blobs.values(), device=device), from_files(blobs), device)
    assert decode_jpeg([], device=device) == []


@on_both
def test_each_orientation_is_undone(device, from_files, sent):
    blobs = {n: jpeg(exif=exif(n)) for n in range(10)}
    images = decode_jpeg(list(blobs.values()), device=device)
    assert [image.shape[1] for image in images] == [75] * 5 + [101] * 4 + [75]
    assert_close(images, from_files(blobs), device)


@on_both
def test_damaged_metadata_is_ignored_and_never_reaches_nvjpeg(device, sent):
    blob = jpeg(exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff" + b"\x12\x01\x03\0" * 5)
    assert_close(decode_jpeg([blob], device=device), {0: decode_jpeg([GOOD])[0]}, device)
    assert sent == ([GOOD] if device == "cuda" else [])


@on_both
def test_any_kind_of_bytes_will_do(device):
    array = np.frombuffer(GOOD, np.uint8)
    blobs = (bytearray(GOOD), memoryview(GOOD), array, array.repeat(2)[::2])
    expected = dict(enumerate(decode_jpeg([GOOD] * 4)))
    assert_close(decode_jpeg(blobs, device=device), expected, device)


MIDDLE = (GOOD.index(SCAN) + len(GOOD)) // 2
LAST_SCAN = PROGRESSIVE[PROGRESSIVE.rindex(TABLES) : -2]
BAD = {
    "empty": (b"", "it is empty"),
    "text": (b"<html>", "it is not a JPEG file"),
    "PNG": (jpeg(format="PNG"), "it is not a JPEG file"),
    "cut in the header": (GOOD[:100], "truncated"),
    "cut": (GOOD[:MIDDLE], "truncated"),
    "cut and closed": (GOOD[:MIDDLE] + END, "truncated"),
    "cut and zeroed": (GOOD[:MIDDLE] + bytes(9999), "truncated"),
    "a piece lost": (GOOD[:MIDDLE] + GOOD[MIDDLE + 500 :], "truncated"),
    "a stray marker": (GOOD[:MIDDLE] + b"\xff\xfe\0\2" + GOOD[MIDDLE:], "truncated"),
    "a stray restart": (GOOD[:MIDDLE] + b"\xff\xd0" + GOOD[MIDDLE:], "a restart marker"),
    "a lost restart": (RESTARTING.replace(b"\xff\xd3", b"", 1), "a restart marker"),
    "restarting, cut and closed": (RESTARTING[:MIDDLE] + END, "truncated"),
    "progressive, cut": (PROGRESSIVE[:-40], "truncated"),
    "progressive, cut and closed": (PROGRESSIVE[: len(PROGRESSIVE) // 2] + END, "truncated"),
    "no picture": (b"\xff\xd8" + END, "truncated"),
    "a bad table": (patched(GOOD, TABLES, 5, b"\xff" * 16), "broken data stream"),
    "12 bits": (patched(GOOD, FRAME, 4, b"\x0c"), "8 bits"),
    "no height": (claiming(GOOD, 0, 101), "its header is damaged"),
    "taller than its data": (claiming(GOOD, 150, 101), "truncated"),
    "far larger than its data": (claiming(PROGRESSIVE, 8000, 8000, b"\xff\xc2"), "truncated"),
    "over the limit": (claiming(GOOD, 9000, 9000), "more than 80,000,000 pixels"),
    "far over the limit": (claiming(GOOD, 65535, 65535), "more than 80,000,000 pixels"),
    "endless scans": (PROGRESSIVE[:-2] + LAST_SCAN * 100 + END, "more than 100 scans"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named_alike_on_the_cpu_and_the_gpu(kind, sent):
    (blob, cause), messages = BAD[kind], set()
    for device in "cpu", "cuda":
        with pytest.raises(plait.DataError, match=rf"^decode_jpeg: blobs\[2\]: .*{cause}") as error:
            decode_jpeg([GOOD, PROGRESSIVE, blob, b""], device=device)
        messages.add(str(error.value))
    assert len(messages) == 1, messages
    assert not sent


@on_both
def test_a_short_file_is_refused_even_if_pillow_is_told_to_fill_it_in(device, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(plait.DataError, match="truncated"):
        decode_jpeg([GOOD[:MIDDLE] + END], device=device)


@on_both
def test_wrong_arguments_are_named(device):
    for blobs in GOOD, bytearray(GOOD), "a.jpg", None, {GOOD}, {"a": GOOD}:
        with pytest.raises(plait.InvalidArgument, match=r"blobs is of type \w+; it must be a list"):
            decode_jpeg(blobs, device=device)
    for blob in "a.jpg", None, 7, np.uint8(7), np.ones(9), np.ones((3, 3), np.uint8):
        with pytest.raises(plait.InvalidArgument, match=r"blobs\[1\] is of type"):
            decode_jpeg([GOOD, blob], device=device)
    with pytest.raises(plait.InvalidArgument, match="channels is 2; it must be 1 or 3"):
        decode_jpeg([GOOD], device=device, channels=2)
    for name in "tpu", "cuda:99":
        with pytest.raises(plait.DeviceError, match=name):
            decode_jpeg([GOOD], device=name)


def test_the_cpu_needs_no_torch():
    code = "import sys, plait; (x,) = plait.data.decode_jpeg([sys.stdin.buffer.read()]); "
    code += "print(x.shape, x.flags.writeable, 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], input=GOOD)
    assert printed == b"(3, 75, 101) True False\n"


def test_a_batch_that_the_gpu_declines_is_decoded_by_pillow(monkeypatch, caplog, from_files):
    def decline(*_):
        raise RuntimeError("Failed to decode batch: 4")

    monkeypatch.setattr(nvjpeg, "_run", decline)
    blobs = {"progressive": PROGRESSIVE, "on its side": jpeg(exif=exif(8))}
    assert_close(decode_jpeg(blobs.values(), device="cuda"), from_files(blobs), "cuda", True)
    assert "nvJPEG failed: Failed to decode batch: 4" in caplog.text


def test_a_full_gpu_is_a_device_error(monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(nvjpeg, "_run", exhaust)
    with pytest.raises(plait.DeviceError, match="out of memory"):
        decode_jpeg([GOOD], device="cuda")


def test_images_on_the_gpu_go_to_plait_and_to_pytorch(sent):
    prepare = Preprocessing([128], [64])
    (image,) = decode_jpeg([jpeg(picture(16, 24), exif=exif(6))], device="cuda:0", channels=1)
    assert image.device == "cuda:0"
    batch = torch.from_dlpack(image)[None]
    prepared, copy = prepare(plait.to_device(batch)), batch.cpu().numpy()
    np.testing.assert_array_equal(copy[0], image.numpy())
    np.testing.assert_array_equal(np.asarray(prepared), (copy - 128.0) / 64)


def test_threads_share_the_gpu(sent):
    def decoded(seed, device):
        return decode_jpeg([jpeg(picture(seed=seed), exif=exif(seed % 9))], device=device)[0]

    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(decoded, range(24), ["cuda"] * 24))
    assert_close(images, {seed: decoded(seed, "cpu") for seed in range(24)}, "cuda")


@pytest.mark.real_gpu
@pytest.mark.parametrize("is_on_the_side", [False, True])
def test_decoding_on_the_gpu_spares_memory_that_queued_kernels_still_read(is_on_the_side, sent):
    old, new = ([jpeg(picture(256, 256, seed))] * 8 for seed in (1, 2))
    stream = torch.cuda.Stream() if is_on_the_side else torch.cuda.current_stream()
    expected = {n: image.numpy() for n, image in enumerate(decode_jpeg(old, device="cuda"))}
    for _ in range(3):
        images = decode_jpeg(old, device="cuda")
        with torch.cuda.stream(stream):
            tensors = [torch.from_dlpack(image) for image in images]
            torch.cuda._sleep(200_000_000)  # The copies wait for about a tenth of a second.
            copies = [tensor.clone() for tensor in tensors]
        del images, tensors
        decode_jpeg(new, device="cuda")
        torch.cuda.synchronize()
        assert_close([copy.cpu().numpy() for copy in copies], expected, "cpu")
