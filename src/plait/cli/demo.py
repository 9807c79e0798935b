"""`plait demo`."""

from pathlib import Path

from plait import models
from plait.cli.choices import Choices, completed
from plait.cli.picture import write_predictions
from plait.cli.train import DeviceOption, PrecisionOption, RunOption, train_and_test
from plait.core import seeding
from plait.data import fashion_mnist_sample
from plait.train.recipe import SAVE_EVERY
from plait.train.run_folder import RunFolder, numbered_folder

_SHOWN = 40


def demo(
    out: RunOption = None, precision: PrecisionOption = "float32", device: DeviceOption = "cpu"
) -> None:
    """Train on the bundled Fashion-MNIST images, and draw some predictions."""
    data, path = fashion_mnist_sample(), out or numbered_folder(Path("runs", "demo"))
    chosen = completed(Choices("small", epochs=12, batch_size=100, precision=precision), data)
    seeding.seed(chosen.seed)
    with RunFolder(path, resume=False, overwrite=False) as folder:
        net = train_and_test(models.create("small"), data, chosen, folder, SAVE_EVERY, device)
    assert data.test is not None
    shown, picture = data.test.take(slice(_SHOWN)), path / "predictions.png"
    guesses = net.predict(data.preprocessing(shown.images)).argmax(1)
    write_predictions(picture, shown, guesses, data.classes)
    print(f"predictions drawn in {picture}")
