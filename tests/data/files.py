"""Small data sets on disk."""

import struct

import numpy as np
from PIL import Image

CLASSES = "cat", "dog", "émeu bleu"
CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def pictures(count=12, side=8, seed=0):
    """Colour images of (N, H, W, 3), in each of which the channel of its class is the brightest."""
    labels = np.arange(count) % 3
    images = np.random.default_rng(seed).integers(0, 100, (count, side, side, 3), np.uint8)
    images[np.arange(count), :, :, labels] += 150
    return images, labels


def idx(array):
    header = struct.pack(f">2xBB{array.ndim}I", CODES[array.dtype.name], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def class_folders(folder, count=12, side=8, seed=0, suffix=".png"):
    for n, (image, label) in enumerate(zip(*pictures(count, side, seed), strict=True)):
        save(folder / CLASSES[label] / f"{n:03}{suffix}", image)
    return folder


def squares(count=8, side=16):
    """Grey images with a bright square, and masks of 0 and 255 that show it."""
    random, masks = np.random.default_rng(0), np.zeros((count, side, side), np.uint8)
    for mask, (top, left) in zip(masks, random.integers(0, side // 2, (count, 2)), strict=True):
        mask[top : top + side // 2, left : left + side // 2] = 255
    return masks // 2 + random.integers(0, 60, masks.shape, np.uint8), masks


def contents(split, classes):
    """The samples as a sorted list of (class name, pixels in the order of a file)."""
    pixels = split.images[:].transpose(0, 2, 3, 1)
    return sorted((classes[n], x.tobytes()) for n, x in zip(split.labels, pixels, strict=True))


def expected(images, labels, classes=CLASSES):
    return sorted((classes[n], x.tobytes()) for n, x in zip(labels, images, strict=True))
