"""A file of several pictures is refused. Previews do not count."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import plait
from plait.data import Preprocessing, read_image
from plait.data.pixels import masks
from plait.train.storage.migration import FirstPreprocessing
from tests.data.files import save

PAGES = np.random.default_rng(0).integers(0, 256, (6, 16, 20), np.uint8)
PLAIN = Preprocessing([0], [1], size=(16, 20))


def by_pillow(path, pages=PAGES, **options):
    first, *others = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=others, **options)
    return path


def stereo(path):
    content = by_pillow(path, PAGES[:2], format="MPO").read_bytes()
    primary, disparity = b"\0\0\3\0", b"\2\0\2\0"
    header = content[: content.index(b"\xff\xdb")]
    path.write_bytes(disparity.join(header.rsplit(primary, 1)) + content[len(header) :])


def imagej(axes, pages=PAGES, **options):
    return lambda path: tifffile.imwrite(
        path, pages, imagej=True, metadata={"axes": axes}, **options
    )


def with_a_page(page, **options):
    def write(path):
        tifffile.imwrite(path, PAGES[0])
        tifffile.imwrite(path, page, append=True, **options)

    return write


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        *((suffix, by_pillow) for suffix in ("tif", "gif", "png", "webp")),
        ("tif", imagej("ZYX")),
        ("tif", imagej("TYX", truncate=True)),
        ("tif", imagej("TCYX", PAGES.reshape(2, 3, 16, 20))),
        ("tif", with_a_page(PAGES[1, :14])),
        ("jpg", stereo),
    ],
)
def test_several_pictures_are_refused(tmp_path, suffix, write):
    write(path := tmp_path / f"x.{suffix}")
    with pytest.raises(plait.DataError, match="several pages or frames"):
        read_image(path, PLAIN)


@pytest.mark.parametrize(
    "write",
    [
        with_a_page(PAGES[0, :14], subfiletype=1),
        lambda path: by_pillow(path, [PAGES[0, ::n, ::n] for n in (1, 2, 4)], format="TIFF"),
        lambda path: by_pillow(path, PAGES[:2], format="MPO", quality=100),
    ],
)
def test_previews_are_passed_over(tmp_path, write):
    write(tmp_path / "x")
    np.testing.assert_allclose(read_image(tmp_path / "x", PLAIN)[0, 0], PAGES[0], atol=2)


def test_a_set_lists_them_and_an_older_run_takes_the_first_page(tmp_path):
    for n, page in enumerate(PAGES):
        save(tmp_path / "ab"[n % 2] / f"{n}.tif", page)
    path = by_pillow(tmp_path / "a/several.tif", PAGES // 128)
    (skipped,) = plait.data.load(tmp_path).skipped
    assert "several.tif: it has several pages" in skipped
    with pytest.raises(plait.DataError, match="several pages"):
        masks.decode(path, PLAIN.frame(path))
    older = FirstPreprocessing([0], [1], size=(16, 20))
    np.testing.assert_array_equal(read_image(path, older)[0, 0], PAGES[0] // 128)
    np.testing.assert_array_equal(masks.decode(path, older.frame(path))[0][..., 0], PAGES[0] // 128)
