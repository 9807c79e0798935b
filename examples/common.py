"""What the examples share: their command line, the bundled images, and sheets of pictures."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import plait

DATA = plait.data.fashion_mnist_sample()
STEPS = 100  # In an epoch.


def arguments(name: str, epochs: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--out", type=Path, default=Path(f"{name}.png"), help="the picture")
    parser.add_argument("--run", type=Path, default=Path("runs", name), help="for plait monitor")
    return parser.parse_args()


def pixels(split: plait.data.Split) -> np.ndarray:
    """The images as float32 from 0 to 1, in the shape (N, 1, 28, 28)."""
    return split.images.astype(np.float32) / 255


def batches(epoch: int):
    """The training images and their labels, in a new order for each epoch."""
    order = np.random.default_rng(epoch).permutation(len(DATA.train))
    for chosen in np.split(order, STEPS):
        part = DATA.train.take(chosen)
        yield pixels(part), part.labels


def write_sheet(path: Path, rows: list[np.ndarray], captions: list[str] | None = None) -> None:
    """Each row is a batch of 28x28 images from 0 to 1. Captions go under the columns."""
    side, cell = 84, 90
    height = len(rows) * cell + (32 if captions else 0)
    sheet = Image.new("L", (len(rows[0]) * cell + 6, height + 6), 255)
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            grey = Image.fromarray((image.reshape(28, 28).clip(0, 1) * 255).astype(np.uint8))
            enlarged = grey.resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(enlarged, (6 + x * cell, 6 + y * cell))
    for x, caption in enumerate(captions or []):
        ImageDraw.Draw(sheet).text((6 + x * cell, len(rows) * cell + 3), caption, font_size=12)
    sheet.save(path)
    print(f"drawn in {path}")
