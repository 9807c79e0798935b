"""Training from image files: what streaming costs, and what fine-tuning gains.

python -m benchmarks.photos [streaming] [fine_tuning]
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import plait
from benchmarks.timing import print_tables, race
from plait.data import Dataset, Split

WEIGHTS = "timm/resnet18.a1_in1k"


def write_folders(folder: Path, split: Split, suffix: str, side: int = 28, mode: str = "L") -> None:
    for n, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(image[0]).resize((side, side)).convert(mode)
        picture.save(folder / str(label) / f"{n}{suffix}")


def epoch_ratio(name: str, folder: Path, size: int, batch_size: int) -> str:
    plait.data.load(folder, size=size)  # Fills the cache.
    files = plait.data.load(folder, size=size, hold_out=0)
    memory = Dataset(Split(np.asarray(files.train.images), files.train.labels))
    model = plait.models.create(name, classes=10, channels=files.train.images.shape[1], size=size)
    net = plait.Network(model, optimizer=plait.optim.Adam())

    def epoch(data: Dataset):
        return lambda: plait.fit(net, data, epochs=1, batch_size=batch_size, progress=False)

    t = race({"files": epoch(files), "memory": epoch(memory)}, rounds=7, repeats=1)
    figures = f"{t['memory']:.2f} | {t['files']:.2f} | {t['files'] / t['memory']:.2f}"
    return f"| {name} | {'x'.join(map(str, files.train.images.shape))} | {figures} |"


def streaming() -> None:
    """An epoch from folders of JPEG files, with the cache warm, beside one from memory."""
    train = plait.data.fashion_mnist_sample().train
    print("| network | images | from memory, s | from files, s | ratio |\n|---|---|---|---|---|")
    for name, count, side, mode, size, batch_size in [
        ("small", 4992, 28, "L", 28, 128),
        ("resnet18", 128, 500, "RGB", 128, 32),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            write_folders(Path(folder), train.take(slice(count)), ".jpg", side, mode)
            print(epoch_ratio(name, Path(folder), size, batch_size), flush=True)


def fine_tuning() -> None:
    """`plait train` on 1,000 Fashion-MNIST images as PNG folders, tested on 1,000 more."""
    data = plait.data.fashion_mnist_sample()
    print("| options | test accuracy | seconds |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_folders(Path(folder, "set/train"), data.train.take(slice(1000)), ".png")
        write_folders(Path(folder, "set/test"), data.test, ".png")
        for options in (
            f"--weights {WEIGHTS} --size 112 --epochs 8",
            "--model resnet18 --size 112 --epochs 8",
            "--model small",
        ):
            words = [sys.executable, "-m", "plait", "train", "set", *options.split()]
            start, printed = time.time(), subprocess.check_output(words, cwd=folder, text=True)
            accuracy = re.search(r"test accuracy (\S+)", printed)[1]
            print(f"| `{options}` | {accuracy} | {time.time() - start:.0f} |", flush=True)


if __name__ == "__main__":
    print_tables([streaming, fine_tuning], __doc__)
