import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"
# Each example's epochs here, and figures that it must end beyond.
CASES = {
    "classifier": (1, {"test accuracy": (0.7, 1)}),
    "autoencoder": (2, {"test error": (0, 0.02)}),
    "two_decoders": (2, {"image error": (0, 0.04), "right numerals": (0.5, 1)}),
    "gan": (2, {"gap to real images": (0, 0.15)}),
    "custom_parts": (1, {"test error": (0, 0.02)}),
}


def test_every_example_has_a_case():
    """That of the experts is among the tests of ranks."""
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*CASES, "common", "experts"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.full] * (x in ("two_decoders", "gan"))) for x in CASES],
)
def test_it_learns_and_draws(name, tmp_path):
    epochs, bounds = CASES[name]
    words = [sys.executable, EXAMPLES / f"{name}.py", "--epochs", str(epochs)]
    done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for figure, (low, high) in bounds.items():
        assert low <= float(re.findall(rf"{figure} ([\d.]+)", done.stdout)[-1]) <= high
    with Image.open(tmp_path / f"{name}.png") as picture:
        assert len(picture.getcolors()) > 100
