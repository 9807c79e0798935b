"""How `format-1-runs.tar.xz` was made, by the release affe012: `python format_1_runs.py FOLDER`.

Each case has its `set`; a `command` run and a `fit` run, both interrupted in their second epoch;
and in `unbroken.json` the logs of the same runs left alone, with what the first then predicted.
"""

import contextlib
import io
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import plait
from plait import nn, optim
from plait.cli.app import app


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)


def jpeg_folders(random):
    for n in range(30):
        pixels = random.integers(0, 120, (7, 14 + n % 5, 3), np.uint8)
        pixels[..., n % 3] += 120
        save(f"set/{'abc'[n % 3]}/{n}.jpg", pixels)


def sixteen_bits(random):
    for n in range(30):
        pixels = random.integers(0, 2000, (6, 6), np.uint16) + np.uint16(n % 2 * 2000)
        save(f"set/{'ab'[n % 2]}/{n}.{('png', 'tif')[n % 3 == 0]}", pixels)


def masks_with_255(random):
    for n in range(30):
        ids = np.zeros((9, 9), np.uint8)
        ids[1:8, 1:8], ids[2:7, 2:7] = 255, 1 + n % 2
        save(f"set/images/{n}.png", ids * 60 + random.integers(0, 40, ids.shape, np.uint8))
        save(f"set/masks/{n}.png", ids)
    for name, members in ("train", range(20)), ("val", range(20, 30)):
        Path(f"set/{name}.txt").write_text("\n".join(map(str, members)))


def windows_1252(random):
    for n in range(30):
        save(f"set/images/{n}.png", random.integers(0, 99 + n % 2 * 150, (6, 6), np.uint8))
    rows = [f"{n}.png;{('café', 'thé')[n % 2]}" for n in reversed(range(30))]
    Path("set/labels.csv").write_text("\r\n".join(["file;label", *rows]), "cp1252")


def fit(data, out, classes=None):
    """A user's own program."""
    plait.seed(0)
    channels, count = data.train.images.shape[1], classes or len(data.classes)
    pooled = [nn.GlobalAvgPool(), nn.Flatten()] if data.train.labels.ndim == 1 else []
    model = nn.Sequential(nn.Conv(channels, count, 3, padding=1), *pooled)
    augmentation = plait.data.Augmentation(crop=0.2, flip=True, colour=0.2)
    net = plait.Network(model, optimizer=optim.Adam(0.05))
    options = {"epochs": 3, "batch_size": 8, "resume": True, "progress": False}
    return plait.fit(net, data, augmentation=augmentation, out=out, **options)


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        app(list(map(str, words)), standalone_mode=False)
    return printed.getvalue()


def train(out):
    """Frozen weights with few values keep the archive small."""
    options = "--weights", "start.safetensors", "--freeze", "*", "--lr", 0.02
    command("train", "set", *options, "--epochs", 3, "--batch-size", 8, "--out", out)


def first_weights():
    model = ["--model", "autoencoder"] if Path("set/masks").exists() else []
    command("train", "set", *model, "--epochs", 1, "--out", "first")
    saved = plait.load_checkpoint("first")
    for name, array in saved.state.items():
        if array.ndim > 1:
            saved.state[name] = np.sign(array) * array.std()
    saved.save("start.safetensors")
    shutil.rmtree("first")


def make(build):
    step, unbroken = plait.Network.step, {}

    def interrupted(*given):
        if next(steps) == 5:
            signal.raise_signal(signal.SIGINT)
        return step(*given)

    build(np.random.default_rng(0))
    first_weights()
    for name, run in {"command": train, "fit": lambda to: fit(plait.data.load("set"), to)}.items():
        run("whole")
        unbroken[name] = list(map(json.loads, Path("whole/log.jsonl").read_text().splitlines()))
        shutil.rmtree("whole")
        steps = itertools.count()
        with mock.patch("plait.Network.step", interrupted), contextlib.suppress(KeyboardInterrupt):
            run(name)
        Path(name, "events.jsonl").unlink()
    images = "set/images" if Path("set/images").exists() else "set"
    lines = command("predict", "command", images, "--json").splitlines()
    unbroken["predictions"] = list(map(json.loads, lines))
    Path("unbroken.json").write_text(json.dumps(unbroken))
    Path("start.safetensors").unlink()


CASES = jpeg_folders, sixteen_bits, masks_with_255, windows_1252

if __name__ == "__main__":
    home = Path(sys.argv[1]).absolute()
    for case in CASES:
        (home / case.__name__).mkdir(parents=True)
        os.chdir(home / case.__name__)
        make(case)
