"""Damages good files at random and reads them: `python -m tests.stress.fuzz READER FIRST LAST`.

Reading must succeed or raise `plait.Error`, within the caps. It prints how often each happened.
"""

import faulthandler
import gzip
import json
import logging
import random
import resource
import shutil
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import psutil
import safetensors.numpy
import tifffile

import plait
from plait import nn
from plait.monitor import page
from plait.monitor.folders import RunFolders
from plait.train.storage import checkpoint
from plait.train.storage.tensor_files import read_tensors
from tests.data import files

MEMORY, SECONDS = 2 << 30, 20
INTEGERS = [0, 1, -1, 2, 3, 7, 255, 65536, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1]
VALUES = [*INTEGERS, 10**30, 0.5, -1e308, float("nan"), None, True, "", "a", "\0", "\ud800", [], {}]
TOKENS = [*(str(n).encode() for n in INTEGERS), *rb""", ; " ' - . / \ .. nan inf 1e999""".split()]
TOKENS += [b"\n", b"\r", b"\t", b"\0", b"\xff\xfe", b"\xef\xbb\xbf", b"9" * 5000, "²٣".encode()]


def damaged_bytes(r, content):
    content = bytearray(content)
    for _ in range(r.choice([1, 1, 2, 6])):
        # Headers come first, and matter most.
        at = r.randrange(min(len(content), r.choice([16, 128, 1 << 30])) + 1)
        new = r.choice(
            [
                r.randbytes(1),
                r.choice(TOKENS),
                (r.choice(INTEGERS) % 2**32).to_bytes(4, r.choice(["big", "little"])),
                content[r.randrange(len(content) + 1) :][: r.choice([0, 8, 200])],
            ]
        )
        content[at : at + r.choice([len(new)] * 5 + [0, 1, 30, 1 << 30])] = new
    return bytes(content)


def damaged_json(r, value):
    if not (isinstance(value, dict | list) and value) or r.random() < 0.1:
        return r.choice([*VALUES, [value], [r.choice(VALUES)] * 2])
    key, value = (
        r.choice(list(value) if isinstance(value, dict) else range(len(value))),
        value.copy(),
    )
    value[key] = damaged_json(r, value[key])
    if r.random() < 0.1:
        del value[key]
    return value


def damaged_message(r, message):
    """Changes one field, somewhere inside a protobuf message."""
    if not (fields := message.ListFields()):
        return
    field, value = r.choice(fields)
    if field.is_repeated and r.random() < 0.15:
        del value[r.randrange(len(value))]
    elif field.message_type:
        damaged_message(r, r.choice(value) if field.is_repeated else value)
    else:
        old = value[0] if field.is_repeated else value
        new = {
            int: lambda: r.choice(INTEGERS),
            float: lambda: r.choice([0.0, -1.0, 1e38, float("nan")]),
            str: lambda: r.choice(["", "input", "Conv", "MaxPool", "Reshape", "Pad", "Expand"]),
            bytes: lambda: damaged_bytes(r, old),
        }[type(old)]()
        try:
            if field.is_repeated:
                value[r.randrange(len(value))] = new
            else:
                setattr(message, field.name, new)
        except ValueError:  # It is out of the field's range.
            message.ClearField(field.name)


def any_file(r, folder, pattern="*"):
    path = r.choice(sorted(path for path in folder.rglob(pattern) if path.is_file()))
    path.write_bytes(damaged_bytes(r, path.read_bytes()))
    return path


def save_with_checksum(path, arrays, about):
    about = about | {"checksum": checkpoint._checksum(about, arrays)}
    safetensors.numpy.save_file(arrays, path, {"plait": json.dumps(about)})


def load(path):
    data = plait.data.load(path)
    data.preprocessing(data.train.images[:])


def a_run(folder):
    model = plait.models.create("small", classes=3, channels=3, size=8)
    images, labels = files.pictures()
    split = plait.data.Split(images.transpose(0, 3, 1, 2), labels)
    net = plait.Network(model, optimizer=plait.optim.Adam())
    data = plait.data.Dataset(split, validation=split)

    def fit(folder, **options):
        plait.fit(net, data, batch_size=6, out=folder, progress=False, **options)

    fit(folder, epochs=1)
    return fit


# Each of these writes good files, and returns a function that damages a copy and reads that.


def idx(good):
    images, labels = files.pictures()
    for name, array in ("images", images), ("labels", labels.astype(np.uint8)):
        (good / f"train-{name}-idx-ubyte").write_bytes(files.idx(array))

    def attempt(r, folder):
        path = any_file(r, folder)
        if r.random() < 0.4:
            packed = gzip.compress(path.read_bytes(), mtime=0)
            path.write_bytes(r.choice([packed, damaged_bytes(r, packed)]))
        load(folder)

    return attempt


def npz(good):
    images, labels = files.pictures()
    np.savez(good / "set.npz", x_train=images, y_train=labels, classes=files.CLASSES)

    def attempt(r, folder):
        if r.random() < 0.3:
            return load(any_file(r, folder))
        with (
            zipfile.ZipFile(good / "set.npz") as old,
            zipfile.ZipFile(folder / "set.npz", "w") as new,
        ):
            chosen = r.choice(old.namelist())
            for name in old.namelist():
                new.writestr(
                    name, damaged_bytes(r, old.read(name)) if name == chosen else old.read(name)
                )
        return load(folder / "set.npz")

    return attempt


def cifar(good):
    images, labels = files.pictures(6, 32)
    records = np.column_stack([labels, images.reshape(6, -1)]).astype(np.uint8)
    for name in "data_batch_1.bin", "test_batch.bin":
        records.tofile(good / name)
    (good / "batches.meta.txt").write_text("\n".join(files.CLASSES))
    return lambda r, folder: load(any_file(r, folder).parent)


def pixel_rows(good):
    rows = np.column_stack([np.arange(9) % 3, np.arange(9 * 16).reshape(9, 16)])
    header = ",".join(["label", *(f"pixel{n}" for n in range(16))])
    np.savetxt(good / "train.csv", rows, "%d", ",", header=header, comments="")
    return lambda r, folder: load(any_file(r, folder))


def file_lists(good):
    paths = sorted(files.class_folders(good / "images", 6).rglob("*.png"))
    rows = [f"{path.relative_to(good)},{path.parent.name},train" for path in paths]
    (good / "labels.csv").write_text("\n".join(["file,label,split", *rows]))
    return lambda r, folder: load(any_file(r, folder, "*.csv"))


def images(good):
    pixels = files.pictures()[0][0]
    for suffix in "png", "jpg", "bmp", "tif", "gif", "webp":
        files.save(good / f"a.{suffix}", pixels)
    preprocessing = plait.data.Preprocessing([0] * 3, [1] * 3, size=(4, 4))
    return lambda r, folder: plait.data.read_image(any_file(r, folder), preprocessing)


def deep_images(good):
    bands = np.random.default_rng(0).integers(0, 1024, (8, 8, 5), np.uint16)
    tifffile.imwrite(good / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(good / "b.tif", bands.T.astype("f4"), imagej=True, compression="zlib")
    tifffile.imwrite(good / "c.tif", bands, compression="lzw")
    preprocessing = plait.data.Preprocessing([0] * 5, [1] * 5, size=(4, 4))
    return lambda r, folder: plait.data.read_image(any_file(r, folder), preprocessing)


def masks(good):
    for n, (image, mask) in enumerate(zip(*files.squares(5), strict=True)):
        files.save(good / f"images/{n}.png", image)
        files.save(good / f"drawn/{n}.{['png', 'gif', 'jpg', 'tif', 'bmp'][n]}", mask)

    def attempt(r, folder):
        any_file(r, folder / "drawn")
        plait.data.load(folder).train.labels[:]

    return attempt


def other_tables(good):
    paths = sorted(files.class_folders(good / "images", 6).rglob("*.png"))
    records = [{"file_name": path.name, "label": path.parent.name} for path in paths]
    (good / "metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    (good / "val.txt").write_text(
        "".join(f"{path.stem} {n}\n" for n, path in enumerate(paths[::2]))
    )
    (good / "runs.csv").write_text("image,rle\n" + "".join(f"{x.name},1 3 9 2\n" for x in paths))

    def attempt(r, folder):
        name = any_file(r, folder, r.choice(["*.jsonl", "*.txt", "*.csv"])).name
        options = {"pixel_order": "rows"} if name == "runs.csv" else {"exclude": "runs.csv"}
        plait.data.load(
            folder, labels=name if name == "runs.csv" else None, **options
        ).train.labels[:]

    return attempt


def jpeg_blobs(good):
    pixels = files.pictures(1, 32)[0][0]
    for n, options in enumerate([{}, {"progressive": True}, {"restart_marker_blocks": 1}]):
        files.save(good / f"{n}.jpg", pixels, **options)
    return lambda r, folder: plait.data.decode_jpeg([any_file(r, folder).read_bytes()])


def checkpoints(good):
    """The checksum is made to fit, so that what lies behind it is reached."""
    fit = a_run(good)
    (good / "best.safetensors").unlink()

    def attempt(r, folder):
        path = folder / "last.safetensors"
        arrays, metadata = read_tensors(path)
        about = json.loads(metadata["plait"])
        del about["checksum"]
        if r.random() < 0.3:
            name = r.choice(sorted(n for n in arrays if arrays[n].size < 3 or r.random() < 0.1))
            arrays[name] = r.choice(
                [np.ones(0), -np.ones(2, int), np.full(arrays[name].shape, 1e30)]
            )
        else:
            key = r.choice(sorted(about))
            about[key] = damaged_json(r, about[key])
        save_with_checksum(path, arrays, about)
        if r.random() < 0.2:
            any_file(r, folder, "l*")
        plait.load_checkpoint(folder).model()
        fit(folder, epochs=2, resume=True)

    return attempt


def graphs(good):
    """A stored graph with one step changed is loaded, and run."""

    def mixed(x):
        y = plait.ops.resize(plait.ops.pad(x, 1, mode="reflect"), x.shape[2:])[:, ::-1, 1:]
        return plait.ops.take(y.reshape(x.shape[0], 4, -1), [0, 2], axis=2).swapaxes(1, 2)

    layers = nn.Conv(3, 4, 3), nn.BatchNorm(4), nn.Dropout(keep=0.5), mixed, nn.LayerNorm(4)
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 2)), np.ones((2, 3, 6, 6), "f")
    data = plait.data.Dataset(plait.data.Split(x, np.arange(2)))
    plait.fit(
        plait.Network(model, optimizer=plait.optim.SGD(0.1)),
        data,
        epochs=1,
        out=good,
        progress=False,
    )

    def attempt(r, folder):
        arrays, metadata = read_tensors(path := folder / "best.safetensors")
        about = json.loads(metadata["plait"])
        del about["checksum"]
        graph = about["graph"]
        entries = r.choice(
            [graph["training"][0], graph["inference"][0]] * 4 + [graph["parts"], graph["inputs"]]
        )
        place = r.randrange(len(entries))
        entries[place] = damaged_json(r, entries[place])
        save_with_checksum(path, arrays, about)
        plait.load_checkpoint(path).model()(x)

    return attempt


def hub_configs(good):
    model = plait.models.create("resnet18", classes=2)
    shapes = {
        name: np.zeros([min(n, 3) for n in x.shape]) for name, x in model.state_dict().items()
    }
    safetensors.numpy.save_file(shapes, good / "model.safetensors")
    details = {"mean": [0.5] * 3, "std": [0.2] * 3, "input_size": [3, 8, 8], "crop_pct": 0.9}
    details |= {"interpolation": "bicubic", "crop_mode": "center"}

    def attempt(r, folder):
        config = damaged_json(r, {"architecture": "resnet18", "pretrained_cfg": details})
        (folder / "config.json").write_text(json.dumps(config))
        if r.random() < 0.3:
            any_file(r, folder)
        plait.load_pretrained(folder)

    return attempt


def onnx_models(good):
    layers = nn.Conv(2, 4, 3, padding=1), nn.BatchNorm(4), nn.ReLU(), nn.MaxPool(2), nn.Pad(1)
    last = nn.Resize(4), nn.AvgPool(2), nn.Flatten(), nn.Linear(16, 3), nn.Softmax()
    plait.onnx.save(nn.Sequential(*layers, *last), good / "model.onnx", (2, 6, 6))

    def attempt(r, folder):
        model = onnx.load(path := folder / "model.onnx")
        attributes = [a for node in model.graph.node for a in node.attribute]
        damaged_message(
            r, r.choice(r.choice([[model], model.graph.node, attributes, model.graph.initializer]))
        )
        path.write_bytes(model.SerializeToString())
        if r.random() < 0.2:
            any_file(r, folder)
        plait.onnx.load(path)(np.ones((1, 2, 6, 6), np.float32))

    return attempt


def events(good):
    a_run(good)

    def attempt(r, folder):
        path = folder / "events.jsonl"
        if r.random() < 0.2:
            path.unlink()
            path = folder / "log.jsonl"
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        path.write_text(
            "".join(json.dumps(r.choice([x, x, damaged_json(r, x)])) + "\n" for x in lines)
        )
        if r.random() < 0.3:
            any_file(r, folder, path.name)
        for listing in folder.glob("monitor-*.json"):
            listing.write_text(json.dumps(damaged_json(r, json.loads(listing.read_text()))))
        (runs := RunFolders([folder])).refresh()
        page.report(runs)

    return attempt


READERS = {
    reader.__name__: reader
    for reader in (
        *(idx, npz, cifar, pixel_rows, file_lists, other_tables),
        *(images, deep_images, masks, jpeg_blobs),
        *(checkpoints, graphs, hub_configs, onnx_models, events),
    )
}


def main(reader, first, last, scratch):
    good, copy, outcomes = scratch / "good", scratch / "copy", Counter()
    good.mkdir()
    attempt = READERS[reader](good)
    logging.disable()
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY, -1))
    for seed in range(first, last):
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(good, copy)
        print("seed", seed, file=sys.stderr)
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            attempt(random.Random(seed), copy)
            outcomes["read"] += 1
        except plait.Error:
            outcomes["refused"] += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            outcomes[f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"] += 1
            traceback.print_exc()
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(name))
