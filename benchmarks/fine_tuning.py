"""Fine-tunes models of transformers with `plait train`, and with a plain PyTorch script.

    python -m benchmarks.fine_tuning [ID ...] [--size PIXELS]

Both get 1,000 Fashion-MNIST images as PNG folders, hold out the same ones for validation, train as
many epochs, and test their best epoch on 1,000 more. Plait's time is that of its whole process,
from an empty cache. The script's leaves out starting Python and importing PyTorch.
"""

import argparse
import copy
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import plait
from benchmarks.photos import write_folders

# The script's peak rates, for the body and the last layer.
RATES = {"microsoft/resnet-50": (1e-3, 1e-3), "facebook/dinov2-small": (2e-5, 1e-3)}


def with_pytorch(name: str, folder: Path, size: int, epochs: int, batch_size: int) -> float:
    """AdamW and a one-cycle rate, as in most tutorials. Plait only reads the files."""
    torch.manual_seed(0)
    data = plait.data.load(
        folder, size=size, preprocessing=plait.load_pretrained(name).preprocessing
    )
    train, validation, test = (
        (
            torch.from_numpy(data.preprocessing(np.asarray(own.images))),
            torch.tensor(own.labels).long(),
        )
        for own in (data.train, data.validation, data.test)
    )
    model = transformers.AutoModelForImageClassification.from_pretrained(
        name, num_labels=len(data.classes), ignore_mismatched_sizes=True
    ).to(memory_format=torch.channels_last)
    groups = [{"params": part.parameters()} for part in (model.base_model, model.classifier)]
    optimizer = torch.optim.AdamW(groups)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*train), batch_size, True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, list(RATES[name]), epochs * len(loader)
    )

    @torch.no_grad()
    def accuracy(images, labels):
        guesses = torch.cat([model.eval()(x).logits.argmax(1) for x in images.split(50)])
        return (guesses == labels).double().mean().item()

    best = -1, None
    for _ in range(epochs):
        for x, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model.train()(x).logits, labels).backward()
            optimizer.step()
            schedule.step()
        if (score := accuracy(*validation)) >= best[0]:
            best = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best[1])
    return accuracy(*test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(RATES))
    parser.add_argument("--size", type=int, default=112)
    arguments, data = parser.parse_args(), plait.data.fashion_mnist_sample()
    print("| weights | `plait train` | seconds | PyTorch script | seconds |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_folders(Path(folder, "set/train"), data.train.take(slice(1000)), ".png")
        write_folders(Path(folder, "set/test"), data.test, ".png")
        for name in arguments.models:
            options = "train", "set", "--weights", name, "--size", str(arguments.size)
            plait.load_pretrained(name)  # The download is not timed.
            cold = os.environ | {"PLAIT_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
            start, command = time.time(), [sys.executable, "-m", "plait", *options]
            said = subprocess.check_output(
                command, cwd=folder, env=cold, text=True, stderr=subprocess.STDOUT
            )
            ours, middle = re.search(r"test accuracy (\S+)", said)[1], time.time()
            length = map(int, re.search(r"--epochs (\d+) --batch-size (\d+)", said).groups())
            theirs = with_pytorch(name, Path(folder, "set"), arguments.size, *length)
            cells = ours, f"{middle - start:.0f}", f"{theirs:.2%}", f"{time.time() - middle:.0f}"
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
