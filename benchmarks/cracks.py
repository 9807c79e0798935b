"""Finds thin cracks with `plait train`, and with a plain segmentation_models_pytorch script.

    python -m benchmarks.cracks

Both get the same 200 generated images of 512x512: 144 to train on, 16 to pick the best epoch by,
and 40 to test. Each is timed as a whole process, and Plait starts with empty caches.
"""

import copy
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

WEIGHTS = "timm/resnet18.a1_in1k"
SPLITS, SIDE, CRACKED_SHARE = {"train": 144, "val": 16, "test": 40}, 512, 0.01
EPOCHS, CROP, BATCH_SIZE = 10, 256, 8


def clouds(random: np.random.Generator, cells: int) -> np.ndarray:
    coarse = Image.fromarray(random.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def wall(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Stained concrete, and the mask of its cracks. Its pores and straight joints are dark too."""
    mask, others = Image.new("L", (SIDE, SIDE)), Image.new("L", (SIDE, SIDE))
    while np.mean(mask) < 255 * CRACKED_SHARE * 0.93:
        angles = (
            random.uniform(0, 7) + random.normal(0, 0.2, 40).cumsum() + random.normal(0, 0.4, 40)
        )
        points = random.uniform(0, SIDE, 2) + 6 * np.c_[np.cos(angles), np.sin(angles)].cumsum(0)
        ImageDraw.Draw(mask).line(points.ravel().tolist(), 255, int(random.integers(1, 4)))
    for _ in range(2):
        ImageDraw.Draw(others).line(random.uniform(-99, SIDE + 99, 4).tolist(), 255, 2)
    for x, y, size in random.uniform((0, 0, 1), (SIDE, SIDE, 5), (120, 3)):
        ImageDraw.Draw(others).ellipse((x, y, x + size, y + size), 255)
    marks = Image.fromarray(np.maximum(mask, others)).filter(ImageFilter.GaussianBlur(0.7))
    depth = np.asarray(marks) / 255 * (0.4 + 0.1 * clouds(random, 8))
    stains = sum(size * clouds(random, n) for n, size in [(4, 18), (24, 9), (128, 6), (SIDE, 7)])
    grey = (random.uniform(110, 190) + stains) * (1 - depth)
    pixels = grey[..., None] * random.uniform(0.92, 1.08, 3)
    return pixels.clip(0, 255).astype(np.uint8), np.asarray(mask)


def write_walls(folder: Path) -> None:
    random = np.random.default_rng(0)
    for split, count in SPLITS.items():
        for kind in "images", "masks":
            (folder / split / kind).mkdir(parents=True)
        for n in range(count):
            pixels, mask = wall(random)
            Image.fromarray(pixels).save(folder / split / f"images/{split}{n}.jpg", quality=90)
            Image.fromarray(mask).save(folder / split / f"masks/{split}{n}.png")


def script(folder: Path) -> None:
    """A pretrained U-Net, Dice with cross-entropy, and random crops at full resolution."""
    import segmentation_models_pytorch as smp
    import timm
    import torch

    def read(split, n):
        image = np.array(Image.open(folder / split / f"images/{split}{n}.jpg"), np.float32) / 255
        mask = np.array(Image.open(folder / split / f"masks/{split}{n}.png"), np.float32) / 255
        image = (image - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
        return torch.from_numpy(np.dstack([image, mask])).permute(2, 0, 1)

    def cropped(numbers):
        corners = torch.randint(SIDE - CROP + 1, (len(numbers), 2))
        pieces = zip(numbers, corners, strict=True)
        return torch.stack(
            [read("train", n)[:, y : y + CROP, x : x + CROP] for n, (y, x) in pieces]
        )

    @torch.no_grad()
    def iou(split):
        both = either = 0
        for n in range(SPLITS[split]):
            image, mask = read(split, n)[None].split(3, 1)
            found = model.eval()(image) > 0
            both, either = both + (found & (mask > 0)).sum(), either + (found | (mask > 0)).sum()
        return float(both / either)

    torch.manual_seed(0)
    model = smp.Unet("resnet18", encoder_weights=None, classes=1)
    model.encoder.load_state_dict(timm.create_model(f"hf-hub:{WEIGHTS}", True).state_dict())
    model.to(memory_format=torch.channels_last)
    loader = torch.utils.data.DataLoader(
        range(SPLITS["train"]), BATCH_SIZE, True, collate_fn=cropped
    )
    optimizer, dice = torch.optim.Adam(model.parameters()), smp.losses.DiceLoss("binary")
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, EPOCHS * len(loader))
    best = -1, None
    for _ in range(EPOCHS):
        for batch in loader:
            logits, masks = model.train()(batch[:, :3]), batch[:, 3:].contiguous()
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, masks)
            optimizer.zero_grad()
            (loss + dice(logits, masks)).backward()
            optimizer.step()
            schedule.step()
        if (score := iou("val")) >= best[0]:
            best = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best[1])
    print(f"test mean IoU {iou('test'):.2%}")


def main() -> None:
    plait = "-m", "plait", "train", "walls"
    contestants = {
        "the script": ("-m", "benchmarks.cracks", "walls"),
        "`plait train walls`": plait,
    }
    print("| | IoU of the cracks | seconds |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_walls(Path(folder, "walls"))
        for n, (name, words) in enumerate(contestants.items()):
            own = {"PLAIT_CACHE_DIR": f"{folder}/{n}", "PYTHONPATH": str(Path(__file__).parents[1])}
            start, command = time.time(), [sys.executable, *words]
            said = subprocess.check_output(command, cwd=folder, text=True, env=os.environ | own)
            figure = re.search(r"test mean IoU (\S+)", said)[1]
            print(f"| {name} | {figure} | {time.time() - start:.0f} |", flush=True)


if __name__ == "__main__":
    script(Path(sys.argv[1])) if sys.argv[1:] else main()
