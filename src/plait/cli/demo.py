"""`plait demo`."""

from pathlib import Path

from plait.cli.picture import write_predictions
from plait.cli.train import LEARNING_RATE, PrecisionOption, RunOption, train_and_test
from plait.data import fashion_mnist_sample
from plait.train.run_folder import unused_folder

_EPOCHS, _BATCH_SIZE, _SHOWN = 12, 100, 40


def demo(out: RunOption = None, precision: PrecisionOption = "float32") -> None:
    """Train on the bundled Fashion-MNIST images, and draw some predictions."""
    data, folder = fashion_mnist_sample(), out or unused_folder(Path("runs", "demo"))
    net = train_and_test(data, "small", folder, _EPOCHS, _BATCH_SIZE, LEARNING_RATE, 0, precision)
    assert data.test is not None
    shown, picture = data.test.take(slice(_SHOWN)), folder / "predictions.png"
    guesses = net.predict(data.preprocessing(shown.images)).argmax(1)
    write_predictions(picture, shown, guesses, data.classes)
    print(f"predictions drawn in {picture}")
