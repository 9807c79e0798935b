"""Training from image files: what loading and streaming cost, and what fine-tuning gains.

python -m benchmarks.photos [loading] [streaming] [augmenting] [fine_tuning]
"""

import functools
import os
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
from plait.data import Augmentation, Dataset, Split

WEIGHTS = "timm/resnet18.a1_in1k"


def write_folders(
    folder: Path, split: Split, suffix: str, size: tuple[int, int] = (28, 28), mode: str = "L"
) -> None:
    for n, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(image[0]).resize(size).convert(mode)
        picture.save(folder / str(label) / f"{n}{suffix}")


def write_layout(folder: Path, layout: str, count: int) -> None:
    """`count` PNG files of 8x8. The classes have the same file names, which is the harder case."""
    random, rows = np.random.default_rng(0), ["file,label"]
    for n in range(count):
        pixels = random.integers(0, 256, (8, 8, 3), np.uint8)
        name = (
            f"{chr(97 + n % 20)}/{n // 20}.png" if layout == "class folders" else f"images/{n}.png"
        )
        if layout == "masks" and n % 2:
            name, pixels = f"masks/{n - 1}_mask.png", pixels[:, :1, 0].repeat(8, 1) // 128
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
        rows.append(f"{n},{n % 20}")
    if layout == "a table":
        (folder / "labels.csv").write_text("\n".join(rows))


def loading() -> None:
    """`plait.data.load` in a new process, with an empty cache and then with a full one."""
    code = "import time, plait; t = time.time(); plait.data.load('set'); print(time.time() - t)"
    print("| layout | cache | 10,000 files, s | 100,000 files, s | ratio |\n|---|---|---|---|---|")
    for layout in "class folders", "a table", "masks":
        seconds = {"empty": [], "full": []}
        for count in 10_000, 100_000:
            with tempfile.TemporaryDirectory() as folder:
                write_layout(Path(folder, "set"), layout, count)
                runs = []
                for cache in [n // 2 for n in range(6)]:
                    settings = os.environ | {"PLAIT_CACHE_DIR": f"{folder}/{cache}"}
                    words = [sys.executable, "-c", code]
                    runs.append(float(subprocess.check_output(words, cwd=folder, env=settings)))
                seconds["empty"].append(np.median(runs[::2]))
                seconds["full"].append(np.median(runs[1::2]))
        for cache, (few, many) in seconds.items():
            print(f"| {layout} | {cache} | {few:.2f} | {many:.1f} | {many / few:.1f} |", flush=True)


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
            write_folders(Path(folder), train.take(slice(count)), ".jpg", (side, side), mode)
            print(epoch_ratio(name, Path(folder), size, batch_size), flush=True)


def augmenting() -> None:
    """An epoch of resnet18 from JPEG files with all augmentations, beside a plain one in memory."""
    every = Augmentation(
        shrink=0.125, crop=0.125, flip=True, vertical_flip=True, rotate=15, scale=0.15, colour=0.2,
        resized_crop=0.08, erase=0.25, mixup=0.2, cutmix=1,
    )  # fmt: skip
    print("| files | from memory, s | from files, s | ratio |\n|---|---|---|---|")
    net = plait.Network(plait.models.create("resnet18", classes=10), optimizer=plait.optim.Adam())
    for size in (500, 375), (2000, 1500):
        with tempfile.TemporaryDirectory() as folder:
            write_folders(
                Path(folder),
                plait.data.fashion_mnist_sample().train.take(slice(256)),
                ".jpg",
                size,
                "RGB",
            )
            files = plait.data.load(folder, size=224, hold_out=0)
            memory = Dataset(Split(np.asarray(files.train.images), files.train.labels))
            epoch = functools.partial(plait.fit, net, epochs=1, batch_size=32, progress=False)
            calls = {
                "files": functools.partial(epoch, files, augmentation=every),
                "memory": functools.partial(epoch, memory),
            }
            t = race(calls, rounds=5, repeats=1)
        figures = f"{t['memory']:.2f} | {t['files']:.2f} | {t['files'] / t['memory']:.2f}"
        print(f"| {size[0]}x{size[1]} | {figures} |", flush=True)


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
    print_tables([loading, streaming, augmenting, fine_tuning], __doc__)
