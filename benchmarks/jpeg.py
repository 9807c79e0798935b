"""Decoding a batch of JPEG files, on the CPU and on the first GPU.

python -m benchmarks.jpeg [decoding] [checking]
"""

import dataclasses
import io

import numpy as np
from PIL import Image

import plait
from benchmarks.timing import print_tables, race
from plait.backends.cpu import settings
from plait.data.jpeg import nvjpeg
from plait.data.jpeg.markers import structure_of

BATCH_SIZE, DIFFERENT = 128, 16


def photo(seed: int) -> Image.Image:
    """About 500x375, with detail at every scale, so that it compresses as a photograph does."""
    random = np.random.default_rng(seed)
    width, height = random.integers([480, 360], [521, 391]).tolist()
    pixels = np.full((height, width, 3), 128.0)
    for cell, bands, strength in (64, 3, 35), (16, 3, 15), (4, 1, 15), (1, 1, 5):
        for band in np.split(pixels, bands, -1):
            noise = random.normal(0, strength, (height // cell, width // cell)).astype(np.float32)
            band += np.asarray(Image.fromarray(noise).resize((width, height)))[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encoded(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def decoding() -> None:
    """`decode_jpeg` on baseline files of about 500x375, at quality 90 and 4:2:0."""
    blobs = [encoded(photo(seed)) for seed in range(DIFFERENT)] * (BATCH_SIZE // DIFFERENT)
    devices = plait.devices()[:2]

    def batch(name: str):
        return lambda: np.asarray(plait.data.decode_jpeg(blobs, device=name)[-1])

    seconds = race({device.name: batch(device.name) for device in devices}, rounds=3, repeats=2)
    print("| device | CPU threads | batch | kB a file | images/s |\n|---|---|---|---|---|")
    for device in devices:
        setting = f"{devices[0].threads} | {len(blobs)} | {np.mean([*map(len, blobs)]) / 1e3:.0f}"
        print(f"| {device.description} | {setting} | {len(blobs) / seconds[device.name]:,.0f} |")


def checking() -> None:
    """What the CPU does to those files before nvJPEG gets them, beside decoding. On one thread."""
    blobs = [encoded(photo(seed)) for seed in range(DIFFERENT)]

    def check() -> None:
        for structure in map(structure_of, blobs):
            nvjpeg.job(structure, Image.open(structure.for_pillow()))

    with settings.using(dataclasses.replace(settings.current(), threads=1)):
        seconds = race({"check": check, "decode": lambda: plait.data.decode_jpeg(blobs)})
    print(f"The check takes {seconds['check'] / seconds['decode']:.0%} as long as decoding.")


if __name__ == "__main__":
    print_tables([decoding, checking], __doc__)
