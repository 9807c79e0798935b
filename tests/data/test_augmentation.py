import math

import numpy as np
import pytest
import torch
from PIL import Image

import plait
from plait.data import Augmentation, Dataset, Preprocessing, Split
from plait.data.augmentation import changes_for, draws_for
from plait.data.changes import Changes, Following, MixedTargets
from plait.data.feeding.splits import DatasetSupply
from plait.data.feeding.supply import Feeding
from plait.data.tiles import Tiler
from tests.data.files import pictures, save, squares
from tests.support import assert_close, laid_out

MOVES = Augmentation(shrink=0.2, crop=0.1, flip=True, vertical_flip=True, rotate=40, scale=0.2)


def portions(data, how, size=4, seed=0, number=1, done=0):
    if isinstance(data, Split):
        channels = data.images.shape[1]
        data = Dataset(data, preprocessing=Preprocessing([0] * channels, [1] * channels))
    return list(DatasetSupply(data, Feeding(size, how, seed)).epoch(number, done))


def epoch(*arguments, **options):
    every = portions(*arguments, **options)
    return [np.concatenate([own[n] for own in every]) for n in range(3)]


def unprepared(data, x):
    return data.preprocessing.restored(x) * 255


def test_augmentation_depends_on_seed_epoch_and_sample_alone():
    x, y = pictures()
    split = Split(x.transpose(0, 3, 1, 2), y)
    how = Augmentation(crop=0.25, flip=True, colour=0.3, rotate=20, resized_crop=0.5, erase=0.5)
    whole = epoch(split, how)[0]
    np.testing.assert_array_equal(epoch(split, how, size=3, done=2)[0], whole[6:])
    for other in epoch(split, how, seed=1), epoch(split, how, number=2), epoch(split, None):
        assert not np.array_equal(np.sort(other[0], None), np.sort(whole, None))


@pytest.mark.parametrize(
    ("how", "least"),
    [
        (Augmentation(crop=0.2, flip=True, vertical_flip=True), 1),
        (Augmentation(cutmix=1), 1),
        (MOVES, 0.98),
        (Augmentation(resized_crop=0.2, rotate=180), 0.98),
    ],
)
def test_a_mask_moves_with_its_image(how, least):
    _, masks = squares(40, 32)
    x, y, samples = epoch(Split(masks[:, None], masks // 255), how)
    assert np.mean((x[:, 0] > 127) == y) >= least
    assert (y != masks[samples] // 255).any((1, 2)).sum() > 20


def test_maps_of_floats_move_too_and_other_targets_stay():
    images, _ = squares(8)
    maps, numbers = images[:, None].astype(np.float32), np.arange(8)
    for x, (first, second, third), samples, *_ in portions(
        Split(images[:, None], (maps, maps[:, 0], numbers)), MOVES
    ):
        np.testing.assert_array_equal(first, x)
        np.testing.assert_array_equal(second, x[:, 0])
        np.testing.assert_array_equal(third, samples)
    with pytest.raises(plait.InvalidArgument, match="cannot move with the image"):
        portions(Split(images[:, None], maps[..., ::2, ::2]), Augmentation(flip=True))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_shrinking_keeps_the_edges_in_view_and_the_mask_on_its_image(dtype):
    masks = np.zeros((40, 32, 48), int)
    masks[:, 1:4, 1:4], masks[:, -4:-1, -4:-1] = 1, 2
    x, y, _ = epoch(Split((masks[:, None] * 100).astype(dtype), masks), Augmentation(shrink=0.125))
    assert all(set(np.unique(mask)) == {0, 1, 2} for mask in y)
    assert (x.max((1, 2, 3)) > 190).all()
    assert np.mean(np.rint(x[:, 0] / 100) == y) > 0.99
    assert len({mask.tobytes() for mask in y}) > 20


def test_no_thin_line_falls_between_the_samples():
    x = np.zeros((200, 1, 4, 64), np.float32)
    x[..., 31] = 1
    made = epoch(Split(x, np.zeros(200, int)), Augmentation(shrink=0.5), 100)[0]
    assert made.sum(3).min() > 0.4


@pytest.mark.parametrize(("name", "axis"), [("flip", 3), ("vertical_flip", 2)])
def test_a_flip_mirrors_about_half(name, axis):
    x = np.tile(np.arange(9).reshape(3, 3), (200, 1, 1, 1))
    made = epoch(Split(x, np.zeros(200, int)), Augmentation(**{name: True}), 50)[0]
    is_flipped = (made == np.flip(x, axis)).all((1, 2, 3))
    assert (is_flipped | (made == x).all((1, 2, 3))).all()
    assert 70 < is_flipped.sum() < 130


def test_tints_follow_their_formula():
    x = pictures(2)[0].transpose(0, 3, 1, 2)
    tints = np.array([[1.2, 0.5, 0.9], [0.8, 1.1, 1.3]], np.float32)
    brightness, saturation, contrast = tints.T.reshape(3, 2, 1, 1, 1)
    grey = x.mean(1, keepdims=True)
    exact = ((grey + (x - grey) * saturation) * brightness - 100) / 50 * contrast
    assert_close(Preprocessing([100] * 3, [50] * 3).prepared(x, Changes(tints=tints)), exact)


def sampled_by_pytorch(x, matrices, mode):
    height, width = x.shape[2:]
    grid = np.stack([*np.mgrid[:height, :width], np.ones((height, width))])
    sources = np.einsum("nab,bhw->nhwa", matrices.astype(float), grid)
    places = torch.tensor(((2 * sources + 1) / (height, width) - 1)[..., ::-1].copy())
    own = torch.tensor(x.astype(float))
    return torch.nn.functional.grid_sample(own, places, mode, "border", False).numpy()


@pytest.mark.parametrize(
    ("how", "shape", "dtype", "order"),
    [
        (Augmentation(shrink=0.125, rotate=30, scale=0.1), (5, 3, 33, 47), "u1", "channels_last"),
        (Augmentation(rotate=180, crop=0.3, flip=True), (9, 2, 21, 3), "u2", "channels_first"),
        (Augmentation(shrink=0.25), (3, 1, 1, 7), "f8", "channels_first"),
        (Augmentation(crop=0.5, flip=True), (6, 3, 9, 20), "f2", "channels_last"),
    ],
)
def test_moves_agree_with_pytorchs_sampling(how, shape, dtype, order):
    random = np.random.default_rng(0)
    x = laid_out(random.integers(0, 256, shape).astype(dtype), order)
    changes, masks = changes_for(how, draws_for(len(x), random), shape, random), x[:, 0].astype(int)
    images = Preprocessing([0] * shape[1], [1] * shape[1]).prepared(x, changes)
    np.testing.assert_allclose(
        images, sampled_by_pytorch(x, changes.matrices, "bilinear"), atol=0.01
    )
    nearest = sampled_by_pytorch(masks[:, None], changes.matrices, "nearest")[:, 0]
    assert np.mean(Following()(masks, changes, shape) == nearest) > 0.95


def test_turns_and_zooms_keep_to_their_ranges_and_to_the_middle():
    random, how = np.random.default_rng(0), Augmentation(rotate=30, scale=0.2)
    matrices = changes_for(how, draws_for(500, random), (500, 1, 21, 41), random).matrices
    angles = np.degrees(np.arctan2(matrices[:, 1, 0], matrices[:, 0, 0]))
    zooms = np.linalg.det(matrices[..., :2]) ** -0.5
    np.testing.assert_allclose([angles.min(), angles.max()], [-30, 30], atol=1)
    np.testing.assert_allclose([zooms.min(), zooms.max()], [0.8, 1.2], atol=0.01)
    np.testing.assert_allclose(matrices @ [10, 20, 1], np.tile([10, 20], (500, 1)), atol=1e-4)


def test_erasing_makes_one_hole_in_a_share_of_the_images():
    x = epoch(Split(np.ones((200, 2, 20, 30)), np.zeros(200, int)), Augmentation(erase=0.3), 100)[0]
    holes = (x == 0).all(1)
    np.testing.assert_array_equal(holes, holes.any(2, keepdims=True) & holes.any(1, keepdims=True))
    assert 40 < holes.any((1, 2)).sum() < 80
    assert 0.25 < holes.mean((1, 2)).max() < 0.4


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_mixed_images_have_the_shares_that_their_targets_say(name):
    labels = np.arange(40)
    split = Split(labels.reshape(-1, 1, 1, 1) * np.ones((1, 1, 9, 13), np.float32), labels)
    every = portions(split, Augmentation(**{name: 1}), 5)
    for x, target, *_ in every:
        assert isinstance(target, MixedTargets)
        wanted = target.shares * target.first + (1 - target.shares) * target.second
        np.testing.assert_allclose(x.mean((1, 2, 3)), wanted, 1e-5, 1e-5)
        assert (x == x.round()).all() == (name == "cutmix")
    assert len({own.target.shares[0] for own in every}) > 4


def striped(folder, sizes, with_masks=False):
    """Lines one pixel apart, which shrinking turns to an even grey."""
    for n, (height, width) in enumerate(sizes):
        pixels = np.zeros((height, width), np.uint8)
        pixels[:, ::2], pixels[0, 1] = 200, n + 1
        save(folder / ("images" if with_masks else "ab"[n % 2]) / f"{n}.png", pixels)
    return folder


def test_crops_come_from_the_original_resolution(tmp_path):
    data = plait.data.load(striped(tmp_path, [(64, 64), (60, 70)] * 20), size=16, hold_out=0)
    assert data.train.images[:][..., 4:, 4:-4].std() < 10

    def corner(image, target, rng):
        return image[-16:, :16], target

    cut = unprepared(data, epoch(data, Augmentation(function=corner))[0])
    np.testing.assert_allclose(cut[:, 0], np.tile([200, 0], (40, 16, 8)), atol=1e-2)
    crops = [epoch(data, Augmentation(resized_crop=0.02), number=n)[0] for n in range(3)]
    assert unprepared(data, np.concatenate(crops)).std((1, 2, 3)).max() > 40


def test_a_crop_of_a_large_photo_is_the_one_that_pillow_cuts(tmp_path):
    rows, columns = np.mgrid[:300, :400]
    for n in range(16):
        pixels = np.dstack([rows * 255 / 299, columns * 255 / 399, np.full_like(rows, n)])
        save(tmp_path / f"{'ab'[n % 2]}/{n}.png", pixels.round().astype(np.uint8))
    data = plait.data.load(tmp_path, size=24, hold_out=0)
    x = unprepared(data, epoch(data, Augmentation(resized_crop=0.1))[0]) / 255
    heights, widths = (np.ptp(x[:, n], (1, 2)) * 24 / 23 for n in (0, 1))
    assert 0.09 < (heights * widths).min() < 0.4 < 0.7 < (heights * widths).max() < 1.03
    assert 0.72 < (heights / widths).min() < (heights / widths).max() < 1.38
    assert abs(np.diff(x[:, 0, 1:-1, 5], 2)).max() < 0.012  # Ramps stay ramps.


def lines(folder, sizes):
    random, wanted = np.random.default_rng(0), []
    for n, size in enumerate(sizes):
        mask = np.zeros(size, np.uint8)
        mask[random.integers(size[0]), 5:25] = 255
        save(folder / f"images/{n}.png", mask // 2 + random.integers(0, 100, size, np.uint8))
        wanted.append(save(folder / f"masks/{n}.png", mask))
    return folder


def test_patches_are_exact_pieces_and_often_have_the_rare_class(tmp_path):
    data = plait.data.load(lines(tmp_path, [(300, 320)] * 3 + [(20, 40)]), patch=32, hold_out=0)
    x, y, owners = epoch(data, None, 16)
    assert np.bincount(owners).tolist() == [round(300 * 320 / 32**2 / 4)] * 3 + [1]
    pixels = unprepared(data, x)[:, 0].round()
    np.testing.assert_array_equal(pixels > 110, y)
    assert 0.3 < y.any((1, 2)).mean() < 0.7
    for patch, owner in zip(pixels[owners < 3][:5], owners[owners < 3], strict=False):
        with Image.open(data.train.files[owner]) as image:
            assert patch[7].astype(np.uint8).tobytes() in image.tobytes()


def test_patches_are_chosen_only_where_shrinking_would_spoil_the_masks(tmp_path):
    assert plait.data.load(
        lines(tmp_path / "a", [(400, 400)] * 6), patch="auto"
    ).preprocessing.tiled
    assert not plait.data.load(tmp_path / "a").preprocessing.tiled
    for n, (image, mask) in enumerate(zip(*squares(6, 400), strict=True)):
        save(tmp_path / f"b/images/{n}.png", image), save(tmp_path / f"b/masks/{n}.png", mask)
    assert not plait.data.load(tmp_path / "b", patch="auto").preprocessing.tiled
    with pytest.raises(plait.InvalidArgument, match="patches need masks"):
        plait.data.load(striped(tmp_path / "c", [(8, 8)] * 4), patch=4)


@pytest.mark.parametrize("takes_any_size", [False, True])
def test_tiles_cover_each_pixel_once_and_keep_it_from_their_borders(takes_any_size):
    random = np.random.default_rng(0)
    for size in [(1, 1), (64, 96), (65, 97), *random.integers(1, 1500, (20, 2))]:
        image = np.arange(math.prod(size)).reshape(size)
        made = np.zeros_like(image)
        for tile in Tiler((64, 96), takes_any_size).tiles(size):
            assert tile.of(image).shape == tile.shape
            made[tile.place] += tile.of(image)[tile.kept]
            for kept, place, side, length in zip(
                tile.kept, tile.place, tile.shape, size, strict=True
            ):
                assert place.start == 0 or kept.start >= 7
                assert place.stop == length or side - kept.stop >= 7
        np.testing.assert_array_equal(made, image)
