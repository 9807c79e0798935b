"""Writing data sets in the shapes that public ones have, and checking how they are read."""

import ast
import re
import zlib

import numpy as np
import pytest
from PIL import Image

import plait
from tests.data.files import save

SIDE = 16


def photo(name, side=SIDE):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (side, side, 3), "u1")


def blob(name, values=(0, 255)):
    """A mask with a square of each value after the first, placed by the name."""
    random, mask = (
        np.random.default_rng(zlib.crc32(name.encode())),
        np.full((SIDE, SIDE), values[0]),
    )
    for n, value in enumerate(values[1:]):
        top, left = n // 2 * 8 + random.integers(3), n % 2 * 8 + random.integers(3)
        mask[top : top + 5, left : left + 5] = value
    return mask.astype(np.uint8)


class Files:
    """Notes what each image that it writes should be read as: its split, and its label or mask."""

    def __init__(self, root):
        self.root, self.wanted = root, []

    def image(self, name, label=None, split="train"):
        path = save(self.root / name, photo(name))
        if label is not None:
            with Image.open(path) as image:
                self.wanted.append((split, label, np.asarray(image).tobytes()))

    def mask(self, name, values=(0, 255), **options):
        save(self.root / name, blob(name, values), **options)

    def pair(self, image, mask, split="train", values=(0, 255), **options):
        self.mask(mask, values, **options)
        labels = np.searchsorted(sorted(values), blob(mask, values))
        self.image(image, labels.astype(np.int64).tobytes(), split)

    def text(self, name, *lines, encoding="utf-8"):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{line}\n" for line in lines), encoding)

    def loaded(self, **options):
        return plait.data.load(self.root, **{"hold_out": 0} | options)

    def check(self, **options):
        data, found = self.loaded(**options), []
        for name in "train", "validation", "test":
            if split := getattr(data, name):
                for x, y in zip(split.images[:], split.labels[:], strict=True):
                    label = y.tobytes() if y.ndim else data.classes[y]
                    found.append((name, label, x.transpose(1, 2, 0).tobytes()))
        assert [own[:2] for own in sorted(found)] == [own[:2] for own in sorted(self.wanted)]
        assert sorted(found) == sorted(self.wanted)
        return data

    def refused(self, cause, **options):
        """Returns the options that the error names, having checked that each loads the set."""
        with pytest.raises(plait.DataError, match=cause) as caught:
            self.loaded(**options)
        named = named_in(caught.value)
        assert named, caught.value
        for more in named:
            self.loaded(**options | more)
        return named


def named_in(error):
    calls = (ast.parse(f"f({x})").body[0].value for x in re.findall(r"pass (.*?) \(--", str(error)))
    return [{word.arg: ast.literal_eval(word.value) for word in call.keywords} for call in calls]
