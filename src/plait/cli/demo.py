"""`plait demo`."""

from pathlib import Path

from plait import models
from plait.cli.choices import Choices, completed
from plait.cli.train import DeviceOption, PrecisionOption, ReplaceOption, RunOption
from plait.cli.training import train_and_test
from plait.core import seeding
from plait.core.files import as_path, numbered
from plait.core.notices import printable
from plait.core.outputs import OutputFile, png
from plait.data import fashion_mnist_sample, sheets
from plait.train.storage.run_folder import RunFolder
from plait.train.tasks.classification import Classification

_SHOWN = 40


def demo(
    out: RunOption = None,
    overwrite: ReplaceOption = False,
    precision: PrecisionOption = "float32",
    device: DeviceOption = "cpu",
) -> None:
    """Train on the bundled Fashion-MNIST images, and draw some predictions."""
    data = fashion_mnist_sample()
    path = as_path("demo", out) if out else numbered(Path("runs", "demo"))
    picture = OutputFile(path / "predictions.png", "demo", overwrite=overwrite)
    given = Choices("small", epochs=12, batch_size=100, precision=precision)
    chosen = completed(given, data, Classification)
    seeding.seed(chosen.seed)
    with RunFolder(path, overwrite=overwrite) as folder:
        best = train_and_test(models.create("small"), data, chosen, folder, device)
    assert best is not None
    assert data.test is not None
    shown = data.test.take(slice(_SHOWN))
    guesses = best.outputs(data.preprocessing(shown.images)).argmax(1)
    picture.write(sheets.of_guesses(shown, guesses, data.classes), png)
    print(f"predictions drawn in {printable(picture.path)}")
